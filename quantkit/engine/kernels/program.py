"""Steps as a program that runs with no Python between its layers."""

from collections.abc import Sequence

from quantkit.engine.kernels.steps import SLACK, Step
from quantkit.numerics.affine import Array


class Program:
    """Immutable once built, so several threads may run it at once, each on memories of its own."""

    def __init__(self, steps: Sequence[Step], threads: int = 1, cpu: str | None = None) -> None:
        self._steps = steps
        self.kernels = ["reference" for _ in steps]
        tensors = [tensor for step in steps for tensor in (*step.inputs, step.output)]
        self.sizes = [0] * (1 + max((tensor.memory for tensor in tensors), default=0))
        for t in tensors:
            self.sizes[t.memory] = max(self.sizes[t.memory], t.offset + t.nbytes + SLACK * t.dtype.endswith("int8"))

    def run(self, memories: Sequence[Array]) -> None:
        """Run every step."""
        for step in self._steps:
            step.output.write(memories, step.operator.reference(*(x.read(memories) for x in step.inputs)))
