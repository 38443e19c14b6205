"""A call table loaded into this process, which runs with no Python between its layers."""

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from quantkit.engine.kernels.call_table import CallTable, Copy
from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.kernel import argument_names
from quantkit.engine.kernels.code.runner import FIRST_MEMORY, run_phases
from quantkit.engine.kernels.loader import addresses
from quantkit.engine.kernels.plans.calls import Machine
from quantkit.engine.kernels.steps import Step, address_of, allocate, view_at
from quantkit.engine.kernels.threads import offer
from quantkit.errors import OptionError
from quantkit.numerics.affine import Array

_ARRAY_BYTES = 320  # What numpy and the allocator add to an aligned array.


class _ThisThread(threading.local):
    """Working space, which all programs share."""

    scratch: Array = np.empty(0, np.uint8)
    address = 0


_this_thread = _ThisThread()


class Program:
    """Immutable once built, so several threads may run it at once, each on memories of its own.

    `sizes` has the bytes that each memory needs, and `kernels` says for each step how it is computed. `nbytes`
    is the memory that it holds, without the weights and tables that all programs of a layer share.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        threads: int = 1,
        cpu: str | None = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
    ) -> None:
        if threads < 1:
            raise OptionError(f"threads must be 1 or more, not {threads}.")
        table = CallTable(steps, Machine(select_cpu(cpu), threads), before, after)
        self.cpu, self.kernels, self.sizes, self._written = table.cpu.name, table.labels, table.sizes, table.written
        self._threads, self._counter_bytes, self._scratch_size = table.threads, table.counter_bytes, table.scratch_size
        entries = addresses([table.runner, *table.kernels])
        self._runner = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(entries[table.runner])
        # Programs share their weights, so constants stay where they are, and count from address 0.
        words = table.words(list(map(address_of, table.constants)))
        tables = [table.phases, table.tasks, words, np.array([entries[kernel] for kernel in table.kernels], np.int64)]
        self._kept_alive = [*tables, *table.constants]
        phases, *others = map(address_of, tables)
        pack = struct.Struct(f"{len(argument_names(run_phases)) + FIRST_MEMORY + len(self.sizes)}q").pack
        self._arguments = partial(pack, phases, len(table.phases) - 1, *others, self._threads, _yield_function())
        self.nbytes = sum(array.nbytes + _ARRAY_BYTES for array in (*tables, *table.own_constants))

    def run(self, memories: Sequence[Array]) -> None:
        """Run every step. Each memory is a contiguous array, of any type, with at least its `sizes` in bytes.

        If this is interrupted, helpers may go on writing to the memories, so those must not be used again.
        """
        bases = []
        for index, size in enumerate(self.sizes):
            memory = memories[index]
            try:
                # This refuses an array that is strided, read-only or too short, and is quick about it.
                bases.append(ctypes.addressof(view_at(memory, size)) - size)
            except (TypeError, ValueError):
                bases.append(self._read_only_address(index, memory))
        if self._threads > 1:
            counters = bytearray(self._counter_bytes)
            work = partial(self._work, bases, ctypes.addressof(view_at(counters)), kept_alive=(*memories, counters))
            offer(*(partial(work, thread) for thread in range(1, self._threads)))
            # Every task is done when this returns. A helper that starts later finds none, and touches only counters.
            work(0)
        else:
            self._work(bases, 0, 0)

    def _read_only_address(self, index: int, memory: Array) -> int:
        if index in self._written or not memory.flags.c_contiguous or memory.nbytes < self.sizes[index]:
            raise OptionError(f"Memory {index} must be contiguous, writable and {self.sizes[index]} bytes long.")
        return int(memory.ctypes.data)

    def _work(self, memories: list[int], counters: int, thread: int, kept_alive: object = None) -> None:
        own = _this_thread
        if own.scratch.size < self._scratch_size:
            scratch = allocate(self._scratch_size)
            own.scratch, own.address = scratch, address_of(scratch)
        self._runner(self._arguments(counters, thread, 0, 0, own.address, *memories))


@cache
def _yield_function() -> int:
    """The address of the system's call that gives up the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
