"""Steps as a program that runs with no Python between its layers."""

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np

from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.kernel import Kernel, argument_names
from quantkit.engine.kernels.code.runner import BASE_BITS, COUNTER_SIZE, run_phases
from quantkit.engine.kernels.loader import addresses
from quantkit.engine.kernels.plans.calls import Machine, Task
from quantkit.engine.kernels.plans.schedule import schedule
from quantkit.engine.kernels.plans.spans import ABSOLUTE, FIRST_MEMORY, SCRATCH, SHARED, Span, adopted, readable
from quantkit.engine.kernels.steps import Step, address_of, allocate, view_at
from quantkit.engine.kernels.threads import offer
from quantkit.engine.ops.operator import require
from quantkit.errors import OptionError
from quantkit.numerics.affine import Array

_ARRAY_BYTES = 320  # What numpy and the allocator add to an aligned array.


class _ThisThread(threading.local):
    scratch = Span(SHARED, 0, 0)  # Working space, which all programs share.


_this_thread = _ThisThread()


class Program:
    """Immutable once built, so several threads may run it at once, each on memories of its own.

    `sizes` has the bytes that each memory needs, and `kernels` says for each step how it is computed. `nbytes`
    is the memory that it holds, without the weights and tables that all programs of a layer share.
    """

    def __init__(self, steps: Sequence[Step], threads: int = 1, cpu: str | None = None) -> None:
        if threads < 1:
            raise OptionError(f"threads must be 1 or more, not {threads}.")
        machine = Machine(select_cpu(cpu), threads)
        plans = list(schedule(steps, machine))
        self.cpu, self.kernels, self.sizes = machine.cpu.name, [plan.label for plan in plans], _memory_sizes(steps)
        self._written = {step.output.memory for step in steps}
        phases = [phase for plan in plans for phase in plan.phases]
        self._threads = min(threads, max(map(len, phases), default=0))
        tasks = [task for phase in phases for task in phase]
        runner = Kernel(run_phases, machine.cpu)
        entries = addresses([runner, *(call.kernel for task in tasks for call in task)])
        self._runner = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(entries[runner])
        self._code = code = _Code(tasks, entries)
        self._tables: list[Array] = [np.array([0, *accumulate(map(len, phases))], np.int32), code.starts, code.words]
        first_tasks, first_words, words = map(address_of, self._tables)
        pack = struct.Struct(f"{len(argument_names(run_phases)) + FIRST_MEMORY + len(self.sizes)}q").pack
        self._arguments = partial(pack, first_tasks, len(phases), first_words, words, self._threads, _yield_function())
        self._counter_bytes = COUNTER_SIZE * len(tasks)
        self.nbytes = sum(table.nbytes + _ARRAY_BYTES for table in (*self._tables, *code.own.values()))
        require(FIRST_MEMORY + len(self.sizes) <= 2**BASE_BITS, "The model has thousands of inputs and outputs.")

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
        elif self._code.words.size:
            self._work(bases, 0, 0)

    def _read_only_address(self, index: int, memory: Array) -> int:
        if index in self._written or not memory.flags.c_contiguous or memory.nbytes < self.sizes[index]:
            raise OptionError(f"Memory {index} must be contiguous, writable and {self.sizes[index]} bytes long.")
        return int(memory.ctypes.data)

    def _work(self, memories: list[int], counters: int, thread: int, kept_alive: object = None) -> None:
        scratch = _this_thread.scratch
        if scratch.size < self._code.scratch_size:
            scratch = _this_thread.scratch = adopted(allocate(self._code.scratch_size))
        self._runner(self._arguments(counters, thread, 0, 0, scratch.offset, *memories))


class _Code:
    """The calls in the form that the runner reads, where each task starts among them, and all that they point to."""

    def __init__(self, tasks: Sequence[Task], entries: dict[Kernel, int]) -> None:
        self.own: dict[int, Array] = {}
        self._shared: dict[int, Array] = {}
        starts, words, scratch_size = [0], [], 0
        for task in tasks:
            for kernel, arguments in task:
                words += [entries[kernel], len(arguments)]
                for argument in arguments:
                    if not isinstance(argument, Span):
                        words.append(int(argument) << BASE_BITS | ABSOLUTE)
                        continue
                    base, offset, size, owner = argument
                    words.append(int(offset) << BASE_BITS | base)
                    if owner is not None:
                        (self._shared if base == SHARED else self.own)[id(owner)] = owner
                    elif base == SCRATCH:
                        scratch_size = max(scratch_size, offset + size)
            starts.append(len(words))
        self.starts, self.words, self.scratch_size = np.array(starts, np.int32), np.array(words, np.int64), scratch_size


def _memory_sizes(steps: Sequence[Step]) -> list[int]:
    tensors = [tensor for step in steps for tensor in (*step.inputs, step.output)]
    sizes = [0] * (1 + max((tensor.memory for tensor in tensors), default=0))
    for tensor in tensors:
        sizes[tensor.memory] = max(sizes[tensor.memory], tensor.offset + readable(tensor).size)
    return sizes


@cache
def _yield_function() -> int:
    """The address of the system's call that gives up the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
