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
    """The rest are the engine's own options."""

    platform: PlatformName | None = option(
        None,
        "Where the object runs: linux, android, macos, ios-simulator or windows, then -arm64 or -x86_64; or ios-arm64. "
        "This machine unless given.",
        metavar="NAME",
    )
    check_program: bool = option(False, "Also write NAME_check.c, which checks and times the object on the device.")
