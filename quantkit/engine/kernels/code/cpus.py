"""The instruction sets that kernels are generated for."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

from quantkit.engine.kernels.code import dots, tuning
from quantkit.engine.kernels.code.arm_features import ARM_FEATURES
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.tuning import Tuning
from quantkit.errors import OptionError, suggestion


@dataclass(frozen=True, eq=False)
class Cpu:
    """An instruction set. Its name alone identifies it."""

    name: str
    family: Literal["x86", "arm", "any"] = field(repr=False)
    model: str = field(repr=False)
    features: tuple[str, ...] = field(repr=False)
    width: int = field(repr=False)  # Bytes in a vector.
    dots: tuple[Dot, ...] = field(repr=False)  # Fastest first; the last takes any weights.
    tuning: Tuning = field(repr=False)

    @property
    def lanes(self) -> int:
        """int32 values in a vector."""
        return self.width // 4

    @property
    def has_masks(self) -> bool:
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return self.family != "any"

    @property
    def has_lookup(self) -> bool:
        return self.family != "any"

    @property
    def float_dot(self) -> Dot:
        return {"x86": dots.FMA, "arm": dots.FMLA, "any": dots.FMA_IN_DOUBLE}[self.family]

    @property
    def single_dots(self) -> tuple[Dot, ...]:
        """The instructions that can take one step of one row at a time."""
        return tuple(dot for dot in self.dots if dot.rows == 1)

    @property
    def lanewise_dots(self) -> tuple[Dot, ...]:
        """The instructions in which a lane's sum comes from that lane's bytes alone."""
        if self.family != "arm":
            return self.dots
        return *(dot for dot in self.dots if dot.layout is dots.by_element), dots.INT16_PAIRS


_AVX2 = ("avx2", "fma", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_DOT = ("neon", "dotprod")
_VNNI = (dots.VPDPBUSD, dots.VPDPWSSD)

# Fastest first.
CPUS = (
    Cpu("avx512-vbmi", "x86", "x86-64-v4", (*_AVX512, "avx512vbmi"), 64, _VNNI, tuning.AVX512),
    Cpu("avx512-vnni", "x86", "x86-64-v4", _AVX512, 64, _VNNI, tuning.AVX512),
    Cpu("avx-vnni", "x86", "x86-64-v3", (*_AVX2, "avxvnni"), 32, _VNNI, tuning.AVX2),
    Cpu("avx2", "x86", "x86-64-v3", _AVX2, 32, (dots.VPMADDUBSW, dots.VPMADDWD), tuning.AVX2),
    Cpu("neon-i8mm", "arm", "generic", (*_DOT, "i8mm"), 16, (dots.USMMLA, dots.USDOT, dots.SMLAL), tuning.NEON_I8MM),
    Cpu("neon-dot", "arm", "generic", _DOT, 16, (dots.SDOT, dots.SMLAL), tuning.NEON_DOT),
    Cpu("neon", "arm", "generic", ("neon",), 16, (dots.SMULL, dots.SMLAL), tuning.NEON),
    Cpu("portable", "any", "generic", (), 16, (dots.INT16_PAIRS,), tuning.PORTABLE),
)


@cache
def available_cpus() -> tuple[Cpu, ...]:
    """The instruction sets that this machine can run, fastest first."""
    present = set()
    if llvm.get_process_triple().startswith("x86_64"):
        present = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    elif llvm.get_process_triple().startswith(("aarch64", "arm64")):
        present = {"neon", *(name for name, feature in ARM_FEATURES.items() if feature.is_present())}
    return tuple(cpu for cpu in CPUS if present.issuperset(cpu.features))


def select_cpu(name: str | None = None) -> Cpu:
    """The named instruction set, or the fastest that this machine has."""
    usable = {cpu.name: cpu for cpu in available_cpus()}
    if name is not None and name not in usable:
        raise OptionError(f"This machine can run {', '.join(usable)}, but not {name!r}.{suggestion(name, usable)}")
    return usable[name] if name else available_cpus()[0]
