"""Steps as a program that runs with no Python between its layers."""

import ctypes
import sys
import threading
from array import array
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.kernel import Kernel
from quantkit.engine.kernels.code.runner import COUNTER_SIZE, run_phases
from quantkit.engine.kernels.loader import addresses
from quantkit.engine.kernels.plans.calls import ABSOLUTE, SCRATCH, Machine, Span, Task, readable
from quantkit.engine.kernels.plans.schedule import schedule
from quantkit.engine.kernels.steps import Step, allocate
from quantkit.engine.kernels.threads import offer
from quantkit.errors import OptionError
from quantkit.numerics.affine import Array

_ARRAY_BYTES = 320  # What numpy and the allocator add to an aligned array.
_this_thread = threading.local()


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
        calls = [call for task in tasks for call in task]
        spans = [span for call in calls for span in call.arguments if isinstance(span, Span)]
        self._scratch_size = max((span.offset + span.size for span in spans if span.base == SCRATCH), default=0)
        self._counter_bytes = COUNTER_SIZE * len(tasks)
        # The tables hold only the addresses of these.
        self._constants = list({id(span.owner): span.owner for span in spans}.values())
        runner = Kernel(run_phases, machine.cpu)
        entries = addresses([runner, *(call.kernel for call in calls)])
        self._runner = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entries[runner])
        self._tables = np.cumsum([0, *map(len, phases)], dtype=np.int32), *_encoded(tasks, entries)
        first_tasks, first_words, words = (table.ctypes.data for table in self._tables)
        self._header = first_tasks, len(phases), first_words, words
        own = {id(span.owner): span.owner for span in spans if span.base == ABSOLUTE}.values()
        self.nbytes = sum(table.nbytes + _ARRAY_BYTES for table in (*self._tables, *own) if table is not None)

    def run(self, memories: Sequence[Array]) -> None:
        """Run every step. Each memory is a contiguous array, of any type, with at least its `sizes` in bytes.

        If this is interrupted, helpers may go on writing to the memories, so those must not be used again.
        """
        bases = [self._address(index, memories[index]) for index in range(len(self.sizes))]
        if not self._threads:
            return
        work = partial(self._work, tuple(memories), bases, bytearray(self._counter_bytes))
        if self._threads > 1:
            offer(*(partial(work, thread) for thread in range(1, self._threads)))
        # Every task is done when this returns. A helper that starts later finds none, and touches only the counters.
        work(0)

    def _address(self, index: int, memory: Array) -> int:
        usable = memory.flags.c_contiguous and (memory.flags.writeable or index not in self._written)
        if not usable or memory.nbytes < self.sizes[index]:
            raise OptionError(f"Memory {index} must be contiguous, writable and {self.sizes[index]} bytes long.")
        return int(memory.ctypes.data)

    def _work(self, kept_alive: object, memories: list[int], counters: bytearray, thread: int) -> None:
        _scratch_kept_alive, scratch = _scratch(self._scratch_size)
        bases = array("q", [0, 0, scratch, *memories])
        own = bases.buffer_info()[0], _address_of(counters), thread, self._threads, _yield_function()
        arguments = array("q", self._header + own)
        self._runner(arguments.buffer_info()[0])


def _address_of(memory: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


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


def _scratch(size: int) -> tuple[Array, int]:
    """This thread's working space, which all programs share, and its address."""
    held: tuple[Array, int] | None = getattr(_this_thread, "scratch", None)
    if held is None or held[0].size < size:
        space = allocate(size)
        held = _this_thread.scratch = space, space.ctypes.data
    return held


@cache
def _yield_function() -> int:
    """The address of the system's call that gives up the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
