"""The systems that objects are written for."""

import platform
from typing import Literal, NamedTuple

from quantkit.engine.kernels.code.cpus import CPUS, Cpu, available_cpus
from quantkit.errors import OptionError, suggestion


class Platform(NamedTuple):
    """`usual_cpu` is an instruction set that next to all of its devices have."""

    name: str
    triple: str
    system: Literal["linux", "apple", "windows"]
    usual_cpu: str

    @property
    def family(self) -> str:
        return "arm" if self.name.endswith("arm64") else "x86"

    @property
    def function_attributes(self) -> list[str]:
        """What LLVM must be told of every function, so that debuggers and profilers can walk the stack."""
        attributes = ["uwtable"]
        if self.family == "arm" and self.system != "linux":
            attributes.append('"frame-pointer"="non-leaf"')
        if self.system == "windows":
            # Each toolchain has its own name for the routine that probes the stack, so the entry points do it instead.
            attributes.append('"no-stack-arg-probe"')
        return attributes

    @property
    def cpus(self) -> list[Cpu]:
        """The instruction sets of its architecture, fastest first."""
        return [cpu for cpu in CPUS if cpu.family in (self.family, "any")]

    def cpu_named(self, name: str) -> Cpu:
        """One of `cpus`."""
        usable = {cpu.name: cpu for cpu in self.cpus}
        if name not in usable:
            other = any(cpu.name == name for cpu in CPUS)
            hint = " Choose another with --platform." if other else suggestion(name, usable)
            raise OptionError(f"The platform {self.name} has {', '.join(usable)}, but not {name!r}.{hint}")
        return usable[name]


# Objects for Windows' GNU environment also suit Microsoft's linker, and refer to nothing in either's C library.
PLATFORMS = {
    each.name: each
    for each in (
        Platform("linux-arm64", "aarch64-unknown-linux-gnu", "linux", "neon"),
        Platform("linux-x86_64", "x86_64-unknown-linux-gnu", "linux", "avx2"),
        Platform("android-arm64", "aarch64-unknown-linux-android21", "linux", "neon"),
        Platform("android-x86_64", "x86_64-unknown-linux-android21", "linux", "portable"),
        Platform("macos-arm64", "arm64-apple-macosx11.0", "apple", "neon-dot"),
        Platform("macos-x86_64", "x86_64-apple-macosx10.13", "apple", "avx2"),
        Platform("ios-arm64", "arm64-apple-ios12.0", "apple", "neon"),
        Platform("ios-simulator-arm64", "arm64-apple-ios14.0-simulator", "apple", "neon-dot"),
        Platform("ios-simulator-x86_64", "x86_64-apple-ios12.0-simulator", "apple", "avx2"),
        Platform("windows-arm64", "aarch64-pc-windows-gnu", "windows", "neon"),
        Platform("windows-x86_64", "x86_64-pc-windows-gnu", "windows", "avx2"),
    )
}
_SPELLINGS = {"darwin": "macos", "aarch64": "arm64", "amd64": "x86_64"}


def this_platform() -> str:
    """The name for this machine, which need not be among `PLATFORMS`."""
    return "-".join(_SPELLINGS.get(part, part) for part in (platform.system().lower(), platform.machine().lower()))


def select_platform(name: str | None, cpu: str | None) -> tuple[Platform, Cpu]:
    """This machine gets its fastest instruction set. A platform that is named means other machines, too."""
    chosen = PLATFORMS.get(name or this_platform())
    if chosen is None:
        raise OptionError(f"This machine is {this_platform()}. Give --platform one of {', '.join(PLATFORMS)}.")
    return chosen, chosen.cpu_named(cpu or (chosen.usual_cpu if name else available_cpus()[0].name))
