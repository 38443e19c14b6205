"""What the lowering rules work with: all that is known of each tensor so far, and the steps made for it.

A tensor may be there in several forms at once: as ONNX defines it, as 8-bit levels, and as a look-up or a view of other
levels. Rules add a step for each form, and those that no output needs are dropped afterwards.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar, cast

import onnx_ir as ir

from quantkit.engine.lowering.channel_scales import ChannelAffine
from quantkit.engine.lowering.conversions import dequantization
from quantkit.engine.lowering.look_ups import LookUp
from quantkit.engine.lowering.output_quantizers import OutputQuantizer
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Operator, Shape, UnsupportedError, supported
from quantkit.engine.plan import Action, Layout, Operation, Step, Tensor, four_axes
from quantkit.graph.edit import name_of, optional_input
from quantkit.numerics.affine import Affine, Array, LevelType

T = TypeVar("T")


@dataclass(frozen=True)
class Quantized:
    """A tensor held as levels. `clamp` was applied before it was quantized. `is_integer` if ONNX sees the levels."""

    levels: Tensor
    affine: Affine
    clamp: Clamp = NO_CLAMP
    is_integer: bool = False

    @classmethod
    def integer(cls, levels: Tensor) -> "Quantized":
        return cls(levels, Affine(1.0, 0, cast(LevelType, levels.dtype)), is_integer=True)


class Lowering:
    """The state of one lowering."""

    def __init__(self, source: Source) -> None:
        self.source, self.constants, self.rounding = source, source.constants, source.rounding
        self.steps: list[Step] = []
        self.tensors: dict[ir.Value, Tensor] = {}
        self.quantized: dict[ir.Value, Quantized] = {}
        self.levels: dict[tuple[ir.Value, Affine], Tensor] = {}
        self.by_channel: dict[ir.Value, tuple[Tensor, ChannelAffine]] = {}
        self.look_ups: dict[Tensor, LookUp] = {}
        self.views = Views(self.steps)
        # The operator of each layer, pool and Resize, and the nodes that a layer computes along with its own.
        self.operators: dict[ir.Node, Operator] = {}
        self.taken_in: set[ir.Node] = set()
        self.from_shapes: dict[ir.Value, Array] = {}
        # What ONNX Runtime computes, and the levels made of that. Float readers get such values without a detour.
        self.floating: set[Tensor] = set()
        self._of_twins: dict[Hashable, Any] = {}

    def shared(self, node: ir.Node, work: Callable[["Lowering", ir.Node], T]) -> T:
        """`work(self, node)`, done once for all nodes that compute the same from tensors of the same shapes."""
        key: list[Hashable] = [work, self.source.twin(node)]
        for value in self.source.reads[node]:
            if (tensor := self.tensors.get(value)) is not None:
                key.append((tensor.known_shape, tensor.dtype))
            elif (array := self.from_shapes.get(value)) is not None:
                key.append((array.shape, array.dtype, array.tobytes()))
        if (result := self._of_twins.get(whole := tuple(key))) is None:
            result = self._of_twins[whole] = work(self, node)
        return cast(T, result)

    def known(self, value: ir.Value | None) -> Array | None:
        """The contents of a constant, or of a tensor that follows from the input shapes."""
        return self.from_shapes[value] if value in self.from_shapes else self.constants.array(value)

    def integers(self, node: ir.Node, index: int, name: str = "") -> tuple[int, ...] | None:
        """A list that older opsets give as the attribute `name`, and newer ones as an input. None if absent."""
        value = optional_input(node, index)
        if value is None:
            return tuple(node.attributes[name].as_ints()) if name in node.attributes else None
        array = self.known(value)
        if array is None:
            raise UnsupportedError(f"Its input {value.name!r} is computed at run time.")
        return tuple(array.ravel().tolist())

    def shape(self, value: ir.Value | None) -> Shape:
        """The shape of a tensor that kernels can take."""
        shape = self.tensors[value].known_shape if value in self.tensors else ()
        supported(shape is not None, "The shape of its input depends on the data.")
        supported(shape and prod(shape), "Its input is a constant, a scalar or empty.")
        return cast(Shape, shape)

    def output_quantizer(self, value: ir.Value) -> OutputQuantizer:
        """How the tensor will be quantized."""
        supported(value in self.source.output_quantizers, "Its output is not quantized, or not with one scale.")
        return self.source.output_quantizers[value]

    def add(self, name: str, action: Action, inputs: list[Tensor], shape: Shape, dtype: str) -> Tensor:
        """Add a step with one output."""
        supported(shape and prod(shape), "Its output is a scalar or empty.")
        output = Tensor(name, tuple(map(int, shape)), dtype)
        self.steps.append(Step(name, action, tuple(inputs), (output,)))
        return output

    def add_image_operator(self, node: ir.Node, operator: Operator, x: Tensor) -> Tensor:
        """Add an operator on the channel-last form of a tensor with one or two image axes."""
        self.operators[node] = operator
        batch, *image, channels = operator.output_shape(four_axes(Layout.NHWC.shape(x.shape)))
        shape = batch, channels, *image[4 - len(x.shape) :]
        return self.add(name_of(node), Operation.of(operator), [x], shape, operator.types[-1])

    def define(self, value: ir.Value, held: Quantized) -> None:
        """Record the levels of a value, and how to get from them to the tensor that ONNX means."""
        self.quantized[value] = held
        if held.is_integer:
            self.tensors[value] = held.levels
        else:
            action = dequantization(held.affine, held.levels.shape)
            self.tensors[value] = self.add(name_of(value), action, [held.levels], held.levels.shape, "float32")

    def receive(self, value: ir.Value, tensor: Tensor) -> None:
        """Record a tensor that comes from outside the kernels."""
        self.tensors[value] = tensor
        if tensor.dtype in ("uint8", "int8") and tensor.known_shape and all(tensor.known_shape):
            self.quantized[value] = Quantized.integer(tensor)

    def look_up(self, value: ir.Value | None) -> LookUp | None:
        """The value as a function of one 8-bit tensor, if it is one."""
        if value not in self.quantized:
            return self.look_ups.get(self.tensors[value]) if value in self.tensors else None
        held = self.quantized[value]
        levels = self.look_ups.get(held.levels) or LookUp(held.levels)
        return levels if held.is_integer else levels.then(held.affine.dequantize)
