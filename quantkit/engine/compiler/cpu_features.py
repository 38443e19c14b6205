"""How an object asks whether the CPU has its instructions."""

from collections import defaultdict
from typing import NamedTuple

from quantkit.engine.kernels.code.arm_features import ARM_FEATURES, ArmFeature
from quantkit.engine.kernels.code.cpus import Cpu


class CpuidBits(NamedTuple):
    """Bits of one result of x86's CPUID. The register is 0 for EAX, 1 for EBX or 2 for ECX."""

    leaf: int
    subleaf: int
    register: int
    mask: int


_CPUID = {
    (1, 0, 2): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"osxsave": 27, "avx": 28, "f16c": 29},
    (7, 0, 1): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, 2): {"avx512vbmi": 1, "avx512vnni": 11},
    (7, 1, 0): {"avxvnni": 4},
    (0x80000001, 0, 2): {"lzcnt": 5},
}
_X86_FEATURES = {name: (place, bit) for place, bits in _CPUID.items() for name, bit in bits.items()}
# LLVM may use all that a model implies, whatever the kernels ask for.
_V3 = (*_CPUID[1, 0, 2], "lzcnt")
_IMPLIED = {"x86-64-v3": _V3, "x86-64-v4": (*_V3, "avx512cd")}


def cpuid_bits(cpu: Cpu) -> list[CpuidBits]:
    """All that must be set."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for name in (*_IMPLIED[cpu.model], *cpu.features) if cpu.family == "x86" else ():
        place, bit = _X86_FEATURES[name]
        masks[place] |= 1 << bit
    return [CpuidBits(*place, mask) for place, mask in masks.items()]


def saved_registers(cpu: Cpu, system: str) -> int:
    """The bits of x86's XCR0 that say that the system saves the vectors. macOS sets AVX-512's only on first use."""
    return 0b11100110 if cpu.width == 64 and system != "apple" else 0b110


def arm_features(cpu: Cpu) -> list[ArmFeature]:
    """Every arm64 CPU has Neon."""
    return [ARM_FEATURES[name] for name in cpu.features if cpu.family == "arm" and name != "neon"]
