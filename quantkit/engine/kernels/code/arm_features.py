"""Arm's optional instructions. LLVM does not report them, so the operating system is asked."""

import ctypes
import sys
from typing import NamedTuple


class ArmFeature(NamedTuple):
    """Linux has a bit in an entry of getauxval, Apple a name for sysctl, and Windows a number."""

    entry: int
    bit: int
    sysctl: str
    windows: int

    def is_present(self) -> bool:
        """On this machine, which must be an Arm one."""
        if sys.platform == "win32":
            return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(self.windows))
        libc = ctypes.CDLL(None)
        if sys.platform == "darwin":
            answer, size = ctypes.c_int(0), ctypes.c_size_t(4)
            libc.sysctlbyname(self.sysctl.encode(), ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
            return bool(answer.value)
        return bool(libc.getauxval(ctypes.c_ulong(self.entry)) >> self.bit & 1)


_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_FEATURES = {
    "dotprod": ArmFeature(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ArmFeature(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM", 66),
}
