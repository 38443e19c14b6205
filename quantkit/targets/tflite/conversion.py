"""What the rules share while they turn a QDQ graph into operators."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import clamp_bounds, variables
from quantkit.graph.edit import constant, name_of, producer, sole_consumer
from quantkit.graph.names import Names
from quantkit.graph.qdq import LEVEL_TYPES, affine_at, is_qdq, quantizer_of
from quantkit.graph.tflite.network import CHANNELS_LAST, FUSED_BOUNDS, Quantization, Tensor
from quantkit.numerics.affine import Affine, Array
from quantkit.options.quantization import IoType
from quantkit.targets.tflite.emitter import Held, NoForm, Shape, require
from quantkit.targets.tflite.few_axes import FewAxes
from quantkit.targets.tflite.runtimes import ARM_NN, DeviceRuntime

# Between the inputs and the outputs. Few operators take 64 bits, and no index needs them.
INNER_TYPES = {"int64": "int32", "uint16": "int32", "uint32": "int32", "float16": "float32", "float64": "float32"}


def shape_of(value: ir.Value) -> Shape:
    if value.shape is None or not value.shape.is_static():
        raise NoForm("the size of its result depends on the data")
    return value.shape.numpy()


def known(value: ir.Value | None) -> Array:
    if (array := constant(value)) is None:
        raise NoForm("a setting of it is computed at run time")
    return array


@dataclass(frozen=True)
class Ending:
    """How a node's result is clamped and rounded, to become `value`. Without `affine` it is float."""

    value: ir.Value
    affine: Affine | None = None
    bounds: tuple[float, float] = FUSED_BOUNDS[0]


class Conversion(FewAxes):
    """A quantized tensor, its levels and the real values that they stand for are all held as the same tensor."""

    def __init__(self, graph: ir.Graph, runtimes: Collection[DeviceRuntime], io_type: IoType) -> None:
        super().__init__(Names.of_tensors(graph), runtimes)
        self.io_type = io_type
        # Arm NN's parser refuses a fused clamp to [-1, 1].
        self._fusable = [bounds for bounds in FUSED_BOUNDS if bounds != (-1, 1) or not self.serves(ARM_NN)]
        self.held: dict[ir.Value, Held] = {}
        # For each matrix that a Flatten made: what it was before.
        self.flattened: dict[Tensor, Held] = {}

    def operand(self, value: ir.Value | None) -> Held:
        assert value is not None
        if value in self.held:
            return self.held[value]
        if dequantizer := producer(value, "DequantizeLinear"):
            affine = affine_at(dequantizer, 1, None, types=LEVEL_TYPES)
            require(affine, "its constant has several scales")
            return Held.plain(self.constant(known(dequantizer.inputs[0]), Quantization.of(affine) if affine else None))
        array = known(value)
        array = np.clip(array, -(2**31), 2**31 - 1) if array.dtype == np.int64 else array
        return Held.plain(self.constant(array.astype(INNER_TYPES.get(array.dtype.name, array.dtype), copy=False)))

    def real(self, x: Held) -> Held:
        """In float, if it is quantized."""
        return Held(self.converted(x.tensor, None), x.order)

    def ending(self, value: ir.Value, operands: Sequence[Held], fuses: bool = False) -> Ending:
        """An operator is an integer one if its operands and its result are quantized. With `fuses`, it can clamp."""
        reader, last = sole_consumer(value), value
        bounds = clamp_bounds(reader) if fuses else None
        if bounds and reader is not None:
            last = reader.outputs[0]
            reader = sole_consumer(last)
        if reader is not None and is_qdq(reader, "QuantizeLinear") and all(x.affine for x in operands):
            return Ending(last, quantizer_of(reader, types=LEVEL_TYPES), bounds or FUSED_BOUNDS[0])
        return Ending(last, None, bounds) if bounds in self._fusable and bounds else Ending(value)

    def begin(self, node: ir.Node, fuses: bool = False, integer: bool = True) -> tuple[Held, Ending]:
        """The only operand of a node, in the type in which the node computes, and its ending."""
        x = self.operand((variables(node) or node.inputs)[0])
        ending = self.ending(node.outputs[0], [x if integer else self.real(x)], fuses)
        return x if ending.affine else self.real(x), ending

    def clamped(
        self, emit: Callable[[Affine | str, int], Tensor], affine: Affine | None, bounds: Sequence[float]
    ) -> Tensor:
        """Call `emit` with a result type and a fused activation that together clamp to the bounds."""
        if affine is None:
            return emit("float32", FUSED_BOUNDS.index(tuple(bounds)))
        for fused in self._fusable:
            if np.array_equal(affine.quantize(np.array(fused)), affine.quantize(np.array(bounds))):
                return emit(affine, FUSED_BOUNDS.index(fused))
        if affine.bits > 8:  # Without a zero point, a quantizer cannot clamp.
            x = emit(affine, 0)
            for kind, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
                limit = self.levels(np.full((1,) * len(x.shape), bound), affine)
                x = self.move(kind, x, [limit], x.shape) if np.isfinite(bound) else x
            return x
        low, high = np.clip(affine.bounds, bounds[0], bounds[1])
        return self.converted(emit(Affine.covering(low, high, affine.dtype), 0), affine)

    def define(self, value: ir.Value, x: Held) -> None:
        """A tensor takes the value's name if a reader would find the value in it: images have their channels last."""
        self.held[value] = x
        usual = x.order == (CHANNELS_LAST if len(x.order) == 4 else tuple(range(len(x.order))))
        if usual and x.tensor not in self.named and not value.is_graph_output() and x.tensor.data is None:
            x.tensor.name = name_of(value)
            self.named.add(x.tensor)


# Adds the operators for a node, and defines its outputs. Each module lists its own by op type, as RULES.
Rule = Callable[[Conversion, ir.Node], None]
