"""Kernel calls, and the tasks and phases that they are grouped in."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.kernel import Generator, Kernel, argument_names
from quantkit.engine.kernels.plans.spans import Span

_CYCLES_A_THREAD = 1500


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Span | int, ...]


def call(generator: Generator, cpu: Cpu, /, *settings: Hashable, **arguments: Span | int) -> Call:
    """Mirrors the generator's own signature, with spans for its addresses."""
    return Call(Kernel(generator, cpu, settings), tuple(map(arguments.__getitem__, argument_names(generator))))


# Calls that one thread makes in order, and tasks that may run at the same time.
Task = list[Call]
Phase = Sequence[Task]


class KernelPlan(NamedTuple):
    """How one step is computed. The label is for people."""

    label: str
    phases: Sequence[Phase]


@dataclass(frozen=True)
class Machine:
    """What a plan is made for."""

    cpu: Cpu
    threads: int

    def threads_for(self, cycles: float) -> int:
        """How many threads a piece of work pays for, as handing work to another core is not free."""
        return max(1, min(self.threads, int(cycles // _CYCLES_A_THREAD)))
