"""Steps as a relocatable program: tables of kernel calls that hold no address.

`Program` loads one into this process, and the compiler writes one into an object file. The same runner reads both.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.copying import copy_exactly
from quantkit.engine.kernels.code.kernel import Kernel
from quantkit.engine.kernels.code.runner import (
    BASE_BITS,
    CONSTANTS,
    COUNTER_SIZE,
    FIRST_MEMORY,
    NUMBER,
    SCRATCH,
    run_phases,
)
from quantkit.engine.kernels.plans.calls import Machine, Phase, Task, call
from quantkit.engine.kernels.plans.schedule import schedule
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import OWN, Span, readable, writable
from quantkit.engine.kernels.steps import ALIGNMENT, Step
from quantkit.engine.ops.operator import require
from quantkit.numerics.affine import Array


class Copy(NamedTuple):
    """Fills `target`, and touches no byte past either end. With `flip`, int8 levels gain or lose their bias of 128."""

    source: Span
    target: Span
    flip: bool = False


class CallTable:
    """The calls of the steps, with copies before and after them, in the form that `run_phases` reads.

    `labels` says for each step how it is computed. `sizes` has the bytes that each memory needs, and `written` the
    memories that change. `threads` is how many can take part, each with `scratch_size` bytes of its own.
    """

    def __init__(
        self, steps: Sequence[Step], machine: Machine, before: Sequence[Copy] = (), after: Sequence[Copy] = ()
    ) -> None:
        plans = list(schedule(steps, machine))
        computing = (phase for plan in plans for phase in plan.phases)
        phases = [phase for phase in (_copying(before, machine), *computing, _copying(after, machine)) if phase]
        tasks = [task for phase in phases for task in phase]
        self.cpu, self.runner = machine.cpu, Kernel(run_phases, machine.cpu)
        self.labels, self.counter_bytes = [plan.label for plan in plans], COUNTER_SIZE * len(tasks)
        self.threads = min(machine.threads, max(map(len, phases), default=1))
        self.phases = np.array([0, *accumulate(map(len, phases))], np.int32)
        self._encode(tasks)
        targets = [*(writable(step.output) for step in steps), *(copy.target for copy in (*before, *after))]
        self.written = {span.base - FIRST_MEMORY for span in targets}
        spans = [readable(tensor) for step in steps for tensor in (*step.inputs, step.output)]
        self.sizes = _memory_sizes([*spans, *targets, *(copy.source for copy in (*before, *after))])
        require(FIRST_MEMORY + len(self.sizes) <= 2**BASE_BITS, "The model has thousands of inputs and outputs.")

    def words(self, offsets: Sequence[int]) -> Array:
        """The calls, once each of `constants` lies at its offset from their base."""
        words = self._words.copy()
        places, constants = self._relocations
        words[places] += np.array(offsets, np.int64)[constants] << BASE_BITS
        return words

    def _encode(self, tasks: Sequence[Task]) -> None:
        kernels: dict[Kernel, int] = {}
        constants: dict[int, tuple[int, int, Array]] = {}
        words: list[int] = []
        starts, relocations, self.scratch_size = [0], [], 0
        for task in tasks:
            for kernel, arguments in task:
                words += [kernels.setdefault(kernel, len(kernels)), len(arguments)]
                for argument in arguments:
                    if not isinstance(argument, Span):
                        words.append(int(argument) << BASE_BITS | NUMBER)
                        continue
                    base, offset, size, owner = argument
                    if owner is not None:
                        relocations += [len(words), constants.setdefault(id(owner), (len(constants), base, owner))[0]]
                        base = CONSTANTS
                    elif base == SCRATCH:
                        self.scratch_size = max(self.scratch_size, offset + size)
                    words.append(int(offset) << BASE_BITS | base)
            starts.append(len(words))
        self.kernels, self.tasks, self._words = list(kernels), np.array(starts, np.int32), np.array(words, np.int64)
        self.constants = [owner for _, _, owner in constants.values()]
        self.own_constants = [owner for _, base, owner in constants.values() if base == OWN]
        self._relocations = np.array(relocations, np.intp).reshape(-1, 2).T


def _copying(copies: Sequence[Copy], machine: Machine) -> Phase:
    def task(copy: Copy, part: range) -> Task:
        source, target = (span.at(part.start).holding(len(part)) for span in (copy.source, copy.target))
        return [call(copy_exactly, machine.cpu, source=source, target=target, count=len(part), flip=128 * copy.flip)]

    sizes = ((copy, copy.target.size) for copy in copies if copy.target.size)
    return [task(copy, part) for copy, size in sizes for part in split(size, machine.threads_for(size / 32), ALIGNMENT)]


def _memory_sizes(spans: Sequence[Span]) -> list[int]:
    sizes = [0] * (1 + max([0, *(span.base - FIRST_MEMORY for span in spans)]))
    for base, offset, size, owner in spans:
        if owner is None:
            sizes[base - FIRST_MEMORY] = max(sizes[base - FIRST_MEMORY], offset + size)
    return sizes
