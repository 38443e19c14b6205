"""Steps as a program that runs with no Python between its layers."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.kernel import Kernel
from quantkit.engine.kernels.code.runner import COUNTER_SIZE, run_phases
from quantkit.engine.kernels.loader import addresses
from quantkit.engine.kernels.plans.calls import ABSOLUTE, SCRATCH, Machine, Span, Task, readable
from quantkit.engine.kernels.plans.schedule import schedule
from quantkit.engine.kernels.steps import Step, allocate
from quantkit.errors import OptionError
from quantkit.numerics.affine import Array

_this_thread = threading.local()


class Program:
    """Immutable once built, so several threads may run it at once, each on memories of its own.

    `sizes` has the bytes that each memory needs, and `kernels` says for each step how it is computed.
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
        # The tasks also keep alive the constants whose addresses are in the tables.
        self._tasks = [task for phase in phases for task in phase]
        calls = [call for task in self._tasks for call in task]
        spans = (span for call in calls for span in call.arguments if isinstance(span, Span))
        self._scratch_size = max((span.offset + span.size for span in spans if span.base == SCRATCH), default=0)
        runner = Kernel(run_phases, machine.cpu)
        entries = addresses([runner, *(call.kernel for call in calls)])
        self._runner = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entries[runner])
        self._tables = np.cumsum([0, *map(len, phases)], dtype=np.int32), *_encoded(self._tasks, entries)
        starts, tasks, words = (table.ctypes.data for table in self._tables)
        self._header = starts, len(phases), tasks, words

    def run(self, memories: Sequence[Array]) -> None:
        """Run every step. Each memory is a contiguous array, of any type, with at least its `sizes` in bytes."""
        bases = [self._address(index, memories[index]) for index in range(len(self.sizes))]
        if not self._tasks:
            return
        counters = ctypes.create_string_buffer(COUNTER_SIZE * len(self._tasks))
        for thread in range(1, self._threads):
            # Should Ctrl-C stop this thread here, a helper would go on alone, so it keeps the memories alive.
            _helpers().submit(self._work, bases, counters, thread).add_done_callback(lambda _: memories)
        # Every task is done when this returns. A helper that starts later finds none, and touches only the counters.
        self._work(bases, counters, 0)

    def _address(self, index: int, memory: Array) -> int:
        usable = memory.flags.c_contiguous and (memory.flags.writeable or index not in self._written)
        if not usable or memory.nbytes < self.sizes[index]:
            raise OptionError(f"Memory {index} must be contiguous, writable and {self.sizes[index]} bytes long.")
        return int(memory.ctypes.data)

    def _work(self, memories: list[int], counters: ctypes.Array[ctypes.c_char], thread: int) -> None:
        bases = array("q", [0, _scratch(self._scratch_size), *memories])
        own = bases.buffer_info()[0], ctypes.addressof(counters), thread, self._threads, _yield_function()
        arguments = array("q", self._header + own)
        self._runner(arguments.buffer_info()[0])


def _memory_sizes(steps: Sequence[Step]) -> list[int]:
    tensors = [tensor for step in steps for tensor in (*step.inputs, step.output)]
    sizes = [0] * (1 + max((tensor.memory for tensor in tensors), default=0))
    for tensor in tensors:
        sizes[tensor.memory] = max(sizes[tensor.memory], tensor.offset + readable(tensor).size)
    return sizes


def _encoded(tasks: Sequence[Task], entries: dict[Kernel, int]) -> tuple[Array, Array]:
    """Where each task starts, and the calls, in the form that the runner reads."""
    starts = [0]
    words: list[int] = []
    for task in tasks:
        for kernel, arguments in task:
            words += (entries[kernel], len(arguments))
            for argument in arguments:
                words += argument[:2] if isinstance(argument, Span) else (ABSOLUTE, argument)
        starts.append(len(words))
    return np.array(starts, np.int32), np.array(words, np.int64)


def _scratch(size: int) -> int:
    """The address of this thread's working space, which all programs share."""
    if getattr(_this_thread, "size", -1) < size:
        _this_thread.scratch = allocate(size)
        _this_thread.size, _this_thread.address = size, _this_thread.scratch.ctypes.data
    return int(_this_thread.address)


@cache
def _yield_function() -> int:
    """The address of the system's call that gives up the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "quantkit")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_helpers.cache_clear)
