"""What an object file is compiled for."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

PlatformName = Literal[
    "linux-arm64",
    "linux-x86_64",
    "android-arm64",
    "android-x86_64",
    "macos-arm64",
    "macos-x86_64",
    "ios-arm64",
    "ios-simulator-arm64",
    "ios-simulator-x86_64",
    "windows-arm64",
    "windows-x86_64",
]


@dataclass(frozen=True)
class CompilationOptions:
    """Beside these, `compile` takes the engine's `rounding`."""

    platform: PlatformName | None = option(
        None,
        "Where the object runs: linux, android, macos, ios-simulator or windows, then -arm64 or -x86_64; or ios-arm64. "
        "This machine unless given.",
        metavar="NAME",
    )
    cpu: str | None = option(
        None,
        "The instruction set, such as neon-dot or avx2. "
        "Unless given: this machine's best, or with --platform one that next to all of its devices have.",
    )
    threads: int = option(1, "How many of the caller's threads can share one call.", minimum=1, maximum=1024)
    check_program: bool = option(False, "Also write NAME_check.c, which checks and times the object on the device.")
