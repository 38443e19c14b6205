"""Objects for other machines: run under emulation where that is possible, and otherwise linked."""

import os
import re
from typing import get_args

import pytest

import quantkit
from quantkit.engine.compiler.cpu_features import arm_features, cpuid_bits
from quantkit.engine.compiler.platforms import PLATFORMS, select_platform
from quantkit.engine.kernels.code.cpus import CPUS, available_cpus
from quantkit.options.compilation import PlatformName
from tests.engine.compiler.toolchain import UNTIMED, output_of
from tests.engine.models import qdq_model, residual_block, weights

SHAPES = {"x": (1, 3, 20, 18)}
# For each instruction set, a core that has it and one that does not.
CORES = {
    "neon-i8mm": ("max", "cortex-a76"),
    "neon-dot": ("cortex-a76", "cortex-a72"),
    "neon": ("cortex-a53", None),
    "portable": ("cortex-a53", None),
}
SYSTEM_CALLS = {
    "linux": {"getauxval", "memset", "sched_yield"},
    "apple": {"___bzero", "_bzero", "_memset", "_sched_yield", "_sysctlbyname"},
    "windows": {"IsProcessorFeaturePresent", "SwitchToThread", "memset"},
}
# Stands in for net_run in the check program.
SHARED_RUN = """
#include <pthread.h>
#include "net.h"
int shared_run(void *arena, const NET_INPUT_0_TYPE *x, NET_OUTPUT_0_TYPE *y) {
    pthread_t threads[NET_THREADS];
    int status = net_begin(arena, x, y);
    for (int i = 0; i < NET_THREADS; i++) pthread_create(&threads[i], 0, net_work, arena);
    for (int i = 0; i < NET_THREADS; i++) pthread_join(threads[i], 0);
    return status;
}
"""


def small_model():
    return qdq_model(
        """(float[1, 3, 20, 18] x) => (float[1, 8, 20, 18] y) {
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = QDQ<3, 128>(b)  y = Softmax<axis=1>(c)
        }""",
        w=weights(8, 3, 1, 1),
    )


def check_program(model, folder, compiler, **options):
    compiled = quantkit.compile(model, folder / "net.o", shapes=SHAPES, check_program=True, **options)
    output_of(compiler, "-static", UNTIMED, compiled.check_program, compiled.object_file, "-o", folder / "check.exe")
    return folder / "check.exe"


def test_the_option_offers_every_platform():
    assert list(get_args(PlatformName)) == list(PLATFORMS)


def test_only_this_machine_gets_its_own_best_instructions():
    assert select_platform(None, None)[1] is available_cpus()[0]
    for name in ("linux-arm64", "android-arm64", "ios-arm64"):
        assert "dotprod" not in select_platform(name, None)[1].features
    assert select_platform("linux-x86_64", None)[1].name == "avx2"


@pytest.mark.parametrize("cpu", CPUS, ids=repr)
def test_every_feature_of_an_instruction_set_is_asked_for(cpu):
    asked = sum(bits.mask.bit_count() for bits in cpuid_bits(cpu)) + len(arm_features(cpu))
    assert asked >= len(set(cpu.features) - {"neon"})
    # A named Arm core would let LLVM use instructions that are not among the features.
    assert cpu.family == "x86" or cpu.model == "generic"


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [cpu.name for cpu in PLATFORMS["linux-arm64"].cpus])
def test_arm64_equals_the_engine_and_an_older_core_gets_an_error(cpu, tmp_path):
    program = check_program(residual_block(), tmp_path, "aarch64-linux-gnu-gcc", platform="linux-arm64", cpu=cpu)
    newer, older = CORES[cpu]
    assert "equal the engine's" in output_of("qemu-aarch64", "-cpu", newer, program)
    if older:
        assert "lacks the instruction set" in output_of("qemu-aarch64", "-cpu", older, program, status=1)


@pytest.mark.slow
def test_arm64_runs_from_a_shared_library_on_several_threads(tmp_path):
    options = {"platform": "linux-arm64", "shapes": {"x": (1, 3, 64, 64)}, "threads": 4, "check_program": True}
    assert quantkit.compile(residual_block(), tmp_path / "net.o", **options).threads == 4
    (tmp_path / "shared.c").write_text(SHARED_RUN)
    for arguments in (
        "-shared -Wl,-z,text,-z,defs shared.c net.o -o libnet.so",
        f"{UNTIMED} -Dnet_run=shared_run net_check.c ./libnet.so -o check",
    ):
        output_of("aarch64-linux-gnu-gcc", *arguments.split(), cwd=tmp_path)
    assert "equal the engine's" in output_of("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "check", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "newer", "older"),
    [
        ("avx2", ["Haswell"], ["qemu64", "Nehalem", "SandyBridge", "Haswell,-fma", "Haswell,-xsave", "Haswell,-movbe"]),
        ("avx-vnni", [], ["Haswell"]),
        ("avx512-vnni", [], ["Haswell"]),
        ("portable", ["qemu64"], []),
    ],
)
def test_x86_64_equals_the_engine_and_an_older_core_gets_an_error(cpu, newer, older, tmp_path):
    program = check_program(small_model(), tmp_path, "x86_64-linux-gnu-gcc", platform="linux-x86_64", cpu=cpu)
    for core in newer:
        assert "equal the engine's" in output_of("qemu-x86_64", "-cpu", core, program)
    for core in older:
        assert "lacks the instruction set" in output_of("qemu-x86_64", "-cpu", core, program, status=1)


@pytest.mark.slow
def test_windows_equals_the_engine_under_wine(tmp_path):
    program = check_program(residual_block(), tmp_path, "x86_64-w64-mingw32-gcc", platform="windows-x86_64")
    environment = os.environ | {"WINEPREFIX": os.environ.get("WINEPREFIX", str(tmp_path / "wine")), "WINEDEBUG": "-all"}
    assert "equal the engine's" in output_of("wine", program, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PLATFORMS if not name.startswith("linux")])
def test_an_object_links_and_needs_only_the_systems_library(name, tmp_path):
    platform, arm = PLATFORMS[name], name.endswith("arm64")
    path = quantkit.compile(small_model(), tmp_path / "net.o", platform=name, cpu=platform.cpus[0].name).object_file
    assert set(output_of("llvm-nm", "--undefined-only", "-j", path).split()) <= SYSTEM_CALLS[platform.system]
    if arm:  # These systems keep x18 for themselves.
        assert not re.search(r"\b[xw]18\b", output_of("llvm-objdump", "-d", path))
    system, _, architecture = name.rpartition("-")
    apple = ("-arch", architecture, "-platform_version", system, "14.0", "14.0", "-undefined", "dynamic_lookup")
    flags = {
        "linux": ("gnu", "-shared", "-z", "text", "-z", "max-page-size=16384", "--fatal-warnings", "-o", "net.so"),
        "apple": ("darwin", "-dylib", *apple, "-fatal_warnings", "-o", "net.so"),
        "windows": ("link", "-dll", "-noentry", "-export:net_run", "-force:unresolved", "-out:net.so"),
    }
    output_of("lld", "-flavor", *flags[platform.system], path.name, cwd=tmp_path)
    assert b"net_run" in (tmp_path / "net.so").read_bytes()
