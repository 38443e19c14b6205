"""What a model becomes for one set of input shapes: tensors, and the steps between them.

None of these is changed once made. The numerous ones are not frozen only because that triples the time to make one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from math import prod
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from quantkit.engine.ops.operator import Operator, Shape
from quantkit.numerics.affine import Array


class Layout(Enum):
    """The order of a tensor's axes in memory: ONNX's own, or with axis 1, the channels, moved to the end."""

    ORIGINAL = "original"
    NHWC = "packed"

    __hash__ = object.__hash__  # Enum's own is written in Python, and the layout pass calls little else.

    def order(self, rank: int) -> tuple[int, ...]:
        """The ONNX axis at each place in memory, outermost first."""
        return (0, *range(2, rank), 1) if self is Layout.NHWC and rank > 2 else tuple(range(rank))

    def shape(self, shape: Shape) -> Shape:
        """An ONNX shape as memory holds it."""
        return (shape[0], *shape[2:], shape[1]) if self is Layout.NHWC and len(shape) > 2 else shape


Layouts = tuple[Layout, Layout]
"""The layout of a step's inputs, and that of its outputs."""
Choices = Mapping[Layouts, int]
"""The layouts that a step can work in, each with its cost. A conversion costs `CONVERSION_COST`."""

CONVERSION_COST = 2
NEEDS_NHWC: Choices = {(Layout.NHWC, Layout.NHWC): 0}
NEEDS_ORIGINAL: Choices = {(Layout.ORIGINAL, Layout.ORIGINAL): 0}
TAKES_EITHER: Choices = {**NEEDS_NHWC, **NEEDS_ORIGINAL}


@dataclass(eq=False, slots=True)
class Tensor:
    """The shape is in ONNX's order. It is None where only running the model can tell, and so may the type be.

    `has_two_layouts` is whether NHWC and the original layout order the elements differently.
    """

    name: str
    known_shape: Shape | None
    dtype: str | None
    has_two_layouts: bool = field(init=False)

    def __post_init__(self) -> None:
        shape = self.known_shape
        self.has_two_layouts = shape is not None and len(shape) > 2 and shape[1] > 1 and prod(shape[2:]) > 1

    @property
    def shape(self) -> Shape:
        assert self.known_shape is not None, f"{self.name} has no known shape"
        return self.known_shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(slots=True)
class Kernel:
    """An operator. `shapes` are those it sees of its inputs and output, where not the tensors' own."""

    operator: Operator
    shapes: tuple[Shape, ...] | None = None


@dataclass(frozen=True)
class Alias:
    """No work: the output is the input's bytes."""


@dataclass(frozen=True)
class HostCall:
    """A numpy function of one array."""

    function: Callable[[Array], Array]
    description: str


@dataclass(eq=False, slots=True)
class FloatNodes:
    """Nodes for ONNX Runtime, each with the reason why.

    `reads` holds their inputs by ONNX name, in the order of the step's, and `constants` those that the plan knows.
    If the one node only moves values, `changes` has for each output what it does to a view of its input.
    """

    reasons: dict[ir.Node, str]
    reads: dict[str, Tensor]
    constants: dict[str, Array]
    elementwise: bool
    changes: Sequence[Sequence[Any]] = ()

    @property
    def choices(self) -> Choices:
        return TAKES_EITHER if self.elementwise else NEEDS_ORIGINAL

    def configure(self, layouts: Layouts) -> "FloatNodes":
        return self


Work = Kernel | Alias | HostCall | FloatNodes


class Action(Protocol):
    """What a step does, before its layouts are settled."""

    @property
    def choices(self) -> Choices: ...

    def configure(self, layouts: Layouts) -> Work:
        """The work in these layouts, with axes and pads remapped to them."""


@dataclass(slots=True)
class Operation:
    """An action that is given as a function of its layouts."""

    choices: Choices
    build: Callable[[Layouts], Work]

    @classmethod
    def of(
        cls, operator: Operator, choices: Choices = NEEDS_NHWC, shapes: tuple[Shape, ...] | None = None
    ) -> "Operation":
        """An operator that is the same in every layout it takes."""
        return cls(choices, lambda _: Kernel(operator, shapes))

    def configure(self, layouts: Layouts) -> Work:
        return self.build(layouts)


@dataclass(frozen=True)
class HostNode:
    """A float node that numpy runs."""

    node: ir.Node
    call: HostCall

    @property
    def choices(self) -> Choices:
        return NEEDS_ORIGINAL

    def configure(self, layouts: Layouts) -> HostCall:
        return self.call


@dataclass(eq=False, slots=True)
class Step:
    """An action on tensors."""

    name: str
    action: Action
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@dataclass(eq=False, slots=True)
class Task:
    """A step whose layouts are settled."""

    name: str
    work: Work
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layouts: Layouts

    @property
    def kernel_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the inputs, then of the output, with the four axes that operators work on."""
        if isinstance(self.work, Kernel) and self.work.shapes:
            return self.work.shapes
        sides = zip(self.layouts, (self.inputs, self.outputs), strict=True)
        return tuple(four_axes(layout.shape(tensor.shape)) for layout, tensors in sides for tensor in tensors)


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """Steps in an order that can run. `constants` are the model's outputs that need none."""

    inputs: dict[str, Tensor]
    steps: list[Step]
    outputs: dict[str, Tensor]
    constants: dict[str, Array] = field(default_factory=dict)

    def only(self, outputs: Collection[str]) -> "ExecutionPlan":
        """The plan with just the steps that these outputs depend on."""
        wanted = {name: tensor for name, tensor in self.outputs.items() if name in outputs}
        needed, kept = set(wanted.values()), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                kept.append(step)
                needed.update(step.inputs)
        return replace(self, steps=kept[::-1], outputs=wanted)


def four_axes(shape: Shape) -> Shape:
    """The shape with its first and last axis kept, and those between them merged or added."""
    if len(shape) < 2:
        return 1, 1, 1, prod(shape)
    return shape[0], prod(shape[1:-2]), prod(shape[1:-1][-1:]), shape[-1]
