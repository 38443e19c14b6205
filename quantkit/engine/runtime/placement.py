"""Gives each tensor of a run of operators its place: in the arena, or in one of the caller's buffers."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from quantkit.engine.kernels import steps as native
from quantkit.engine.kernels.call_table import Copy
from quantkit.engine.kernels.code.runner import FIRST_MEMORY
from quantkit.engine.kernels.plans.spans import Span, constant
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution
from quantkit.engine.passes.memory import is_levels, owners, plan_memory
from quantkit.engine.plan import Kernel, Task, Tensor
from quantkit.numerics.affine import Array


class Placement(NamedTuple):
    """Steps, and the copies that come before and after them."""

    steps: list[native.Step]
    before: list[Copy]
    after: list[Copy]

    @property
    def cycles(self) -> int:
        """Roughly, on a fast core."""
        return sum(map(_cycles, self.steps))


def place(tasks: Sequence[Task], inputs: Sequence[Tensor], outputs: Sequence[Tensor | Array]) -> Placement:
    """Memory 0 is the arena, and a buffer for each input and then for each output follows. An array is a constant.

    Kernels read past 8-bit tensors and keep int8 levels biased, so those live in the arena, and are copied in and out.
    Others are used where they are. Of outputs that are the same bytes, one is written and the others are copies.
    """
    ends = [*inputs, *outputs]
    offsets = plan_memory(tasks, inputs, [end for end in outputs if isinstance(end, Tensor)])
    owner, buffers = {tensor: tensor for tensor in inputs} | owners(tasks), dict[Tensor, int]()
    for memory, end in enumerate(ends, 1):
        if isinstance(end, Tensor) and not is_levels(end):
            buffers.setdefault(owner[end], memory)

    def home(tensor: Tensor) -> tuple[int, int]:
        return offsets.get(tensor, 0), buffers.get(owner[tensor], 0)

    placement = Placement([], [], [])
    for task in tasks:
        if isinstance(task.work, Kernel):
            shaped = zip((*task.inputs, *task.outputs), task.kernel_shapes, strict=True)
            *read, written = (native.Tensor(shape, str(tensor.dtype), *home(tensor)) for tensor, shape in shaped)
            placement.steps.append(native.Step(task.work.operator, tuple(read), written))
    for memory, end in enumerate(ends, 1):
        buffer = Span(FIRST_MEMORY + memory, 0, end.nbytes)
        if not isinstance(end, Tensor):
            placement.after.append(Copy(constant(end), buffer))
            continue
        offset, own_memory = home(end)
        held, flip = Span(FIRST_MEMORY + own_memory, offset, end.nbytes), end.dtype == "int8"
        if own_memory != memory and memory <= len(inputs):
            placement.before.append(Copy(buffer, held, flip))
        elif own_memory != memory:
            placement.after.append(Copy(held, buffer, flip))
    return placement


def _cycles(step: native.Step) -> int:
    layer = step.operator if isinstance(step.operator, Convolution | FloatConvolution) else None
    multiplies = prod(step.output.shape[:3]) * prod(layer.weights.shape) if layer else 0
    return multiplies // 128 + sum(tensor.nbytes for tensor in (*step.inputs, step.output)) // 16
