"""The tensors of a model that do not depend on its samples. Dequantized weights stay in their 8 or 4 bits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.ops.operator import Shape
from quantkit.errors import ModelError
from quantkit.graph.edit import attribute, bodies, constant, is_op, name_of, optional_input, values_read
from quantkit.graph.qdq import dequantize, is_qdq
from quantkit.graph.session import Session
from quantkit.graph.traits import is_random
from quantkit.numerics.affine import Array


@dataclass(frozen=True, eq=False)
class QuantizedConstant:
    """A DequantizeLinear of constants, perhaps reshaped to `shape` afterwards."""

    levels: ir.TensorProtocol
    scale: Array
    zero_point: Array
    axis: int
    block: int
    shape: Shape

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    def real(self) -> Array:
        return dequantize(self.levels.numpy(), self.scale, self.zero_point, self.axis, self.block).reshape(self.shape)


def scales_fit(scale: Array, shape: Shape, axis: int, block: int) -> bool:
    """Whether there is one scale, or one for each index or block of the axis."""
    blocks = tuple(-(-size // block) if i == axis else size for i, size in enumerate(shape)) if block else None
    return scale.size == 1 or scale.shape == (blocks or shape[axis : axis + 1])


def is_foldable(node: ir.Node) -> bool:
    """Whether equal inputs give equal outputs, and those are tensors."""
    tensors = all(value.type is None or isinstance(value.type, ir.TensorType) for value in node.outputs)
    return tensors and not is_random(node) and not any(True for _ in bodies(node))


def reshape_target(shape: Shape, wanted: Sequence[int], allow_zero: bool) -> Shape:
    """The shape that ONNX's Reshape gives."""
    sizes = list(wanted)
    if not allow_zero and 0 in sizes[len(shape) :]:
        raise ModelError(f"Shape {list(shape)} has no size to copy into {sizes}.")
    sizes = [shape[axis] if size == 0 and not allow_zero else size for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and prod(sizes) < 0:
        sizes[sizes.index(-1)] = prod(shape) // -prod(sizes)
    if prod(sizes) != prod(shape) or min(sizes, default=0) < 0:
        raise ModelError(f"Shape {list(shape)} does not fit {sizes}.")
    return tuple(sizes)


class Constants:
    """Initializers, the inputs in `given`, and all that follows from them."""

    def __init__(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], given: Mapping[ir.Value, Array]) -> None:
        self.feed = {name_of(value): array for value, array in given.items()}
        self._arrays, self._stored = dict(given), cache(constant)
        self._known = set(given)
        self._quantized: dict[ir.Value, QuantizedConstant] = {}
        self.nodes: dict[ir.Node, int] = {}
        deferred: dict[ir.Node, None] = {}
        for position, node in enumerate(nodes):
            if is_foldable(node) and all(value in self for value in values_read(node)):
                self.nodes[node] = position
                self._known.update(node.outputs)
                reshapes = is_op(node, "Reshape", "Transpose", "Identity") and _producer(node) in deferred
                if reshapes or is_qdq(node, "DequantizeLinear"):
                    deferred[node] = None
        readers = [node for node in nodes if node not in self.nodes or node in deferred]
        wanted = dict.fromkeys([*(value for node in readers for value in values_read(node)), *outputs])
        self._evaluate([v for v in wanted if v.producer() in self.nodes and v.producer() not in deferred])
        for node in deferred:
            self._defer(node)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value is not None and (value in self._known or value.const_value is not None)

    def array(self, value: ir.Value | None) -> Array | None:
        """The contents, dequantized if need be. None for a tensor that is no constant."""
        if value in self._quantized:
            return self._quantized[value].real()
        return self._arrays[value] if value in self._arrays else self._stored(value)

    def quantized(self, value: ir.Value | None) -> QuantizedConstant | None:
        return self._quantized.get(value) if value is not None else None

    def shape(self, value: ir.Value) -> Shape:
        """Found without expanding any weights."""
        return self._quantized[value].shape if value in self._quantized else np.shape(self.array(value))  # type: ignore[arg-type]

    def nodes_behind(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes that compute the constants among these values, in order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node in self.nodes and node not in found:
                found.add(node)
                pending += values_read(node)
        return sorted(found, key=self.nodes.__getitem__)

    def _evaluate(self, values: list[ir.Value]) -> None:
        if values:
            session = Session.of_nodes(self.nodes_behind(values), [name_of(v) for v in values], optimize=False)
            results = session.run(self.feed)
            self._arrays |= {value: results[name_of(value)] for value in values}

    def _defer(self, node: ir.Node) -> None:
        source, (output,) = self.quantized(node.inputs[0]), node.outputs
        if node.op_type == "DequantizeLinear":
            result = self._dequantized(node)
        elif source is None:
            result = None
        elif node.op_type == "Transpose":
            result = _transposed(source, attribute(node, "perm"))
        elif (wanted := self.array(optional_input(node, 1))) is not None:
            result = replace(
                source, shape=reshape_target(source.shape, wanted.ravel().tolist(), attribute(node, "allowzero", 0))
            )
        else:
            result = source
        if result is None:
            self._evaluate([output])
        else:
            self._quantized[output] = result

    def _dequantized(self, node: ir.Node) -> QuantizedConstant | None:
        value, scale, zero_point = node.inputs[0], self.array(node.inputs[1]), self.array(optional_input(node, 2))
        assert value is not None and scale is not None
        if scale.dtype != np.float32 or attribute(node, "output_dtype", 0) not in (0, ir.DataType.FLOAT):
            return None
        levels = value.const_value or ir.Tensor(np.asarray(self.array(value)))
        shape, block = tuple(levels.shape.numpy()), attribute(node, "block_size", 0)
        axis = attribute(node, "axis", 1) % max(len(shape), 1)
        if not block and scale.size == prod(shape) == max(shape, default=0):
            # ONNX Runtime's quantizer gives a [1, N] bias axis 0, and its runtime takes that.
            axis = shape.index(scale.size)
        if not scales_fit(scale, shape, axis, block) or (zero_point is not None and zero_point.size != scale.size):
            return None
        zero_point = np.zeros((), levels.dtype.numpy()) if zero_point is None else zero_point
        return QuantizedConstant(levels, scale, zero_point, axis, block, shape)


def _producer(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None


def _transposed(source: QuantizedConstant, order: Sequence[int] | None) -> QuantizedConstant | None:
    order = order or range(len(source.shape))[::-1]
    if source.block or source.shape != source.levels.shape.numpy() or sorted(order) != list(range(len(source.shape))):
        return None
    levels = source.levels.numpy().transpose(order)
    return replace(source, levels=ir.Tensor(levels), axis=list(order).index(source.axis), shape=levels.shape)
