"""Kernels as addresses in this process, compiled once and then kept on disk."""

import hashlib
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from quantkit.engine.kernels import code
from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.kernel import Kernel, target_machine
from quantkit.engine.kernels.threads import exclusively
from quantkit.errors import OptionError
from quantkit.files import atomic_write

logger = logging.getLogger(__name__)

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_addresses: dict[Kernel, int] = {}


def addresses(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The entry point of each kernel. They stay valid until the process ends."""
    wanted = set(kernels)
    if not wanted <= _addresses.keys():
        exclusively(lambda: _load(wanted))
    return {kernel: _addresses[kernel] for kernel in wanted}


def _load(kernels: set[Kernel]) -> None:
    stored = {kernel: _read(kernel) for kernel in kernels if kernel not in _addresses}
    if None in stored.values():
        logger.info("Compiling kernels for this CPU. They are kept in %s for later runs.", cache_folder())
    for kernel, machine_code in stored.items():
        _linker().add_object_file(llvm.ObjectFileRef.from_data(machine_code or _compile(kernel)))
        _linker().finalize_object()
        _addresses[kernel] = _linker().get_function_address(_symbol(kernel))


def cache_folder() -> Path:
    """QUANTKIT_CACHE if it is set, and otherwise the user's cache folder."""
    return Path(os.environ.get("QUANTKIT_CACHE") or user_cache_path("quantkit"))


@cache
def _linker() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(select_cpu("portable")))


@cache
def _toolchain() -> bytes:
    """A digest of everything, other than a kernel's settings, that decides its machine code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for source in sorted(files(code).iterdir(), key=lambda source: source.name):
        if source.is_file():
            digest.update(source.read_bytes())
    return digest.digest()


def _symbol(kernel: Kernel) -> str:
    return f"{kernel.generator.__name__}_{hashlib.sha256(_toolchain() + kernel.identity.encode()).hexdigest()[:24]}"


def _read(kernel: Kernel) -> bytes | None:
    """The stored machine code, unless it is missing or damaged."""
    with suppress(OSError):
        content = (cache_folder() / _symbol(kernel)).read_bytes()
        machine_code = content[_CHECKSUM_SIZE:]
        if content[:_CHECKSUM_SIZE] == _checksum(kernel, machine_code):
            return machine_code
    return None


def _compile(kernel: Kernel) -> bytes:
    machine_code = kernel.machine_code(_symbol(kernel))
    # Without a writable cache, each process compiles for itself.
    with suppress(OSError, OptionError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(cache_folder() / _symbol(kernel)) as file:
            file.write(_checksum(kernel, machine_code) + machine_code)
    return machine_code


def _checksum(kernel: Kernel, machine_code: bytes) -> bytes:
    return hashlib.sha256(_symbol(kernel).encode() + machine_code).digest()
