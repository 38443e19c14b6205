"""Writes a plan into a copy of the float graph as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, new_constant, rank, remove_unused, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.rescaling import METADATA_KEY, encode_factors
from quantkit.numerics.affine import Affine, Array
from quantkit.quantization.layers import Layer
from quantkit.quantization.placement import Role
from quantkit.quantization.plan import Plan
from quantkit.quantization.pointwise import clamp_bounds
from quantkit.quantization.weights import QuantizedWeights


class QdqModel:
    """A model whose activations are quantized. Each layer gets its weights through `set_weights`."""

    def __init__(self, source: ir.Model, plan: Plan, ranks: Mapping[ir.Value, int]) -> None:
        self.model, self._plan, self._ranks = source.clone(), plan, ranks
        graph = self._graph = self.model.graph
        self._nodes, self._values = {node.name: node for node in graph}, values_by_name(graph)
        self._node_names, self._tensor_names = Names.of_nodes(graph), Names.of_tensors(graph)
        self._recorded: dict[ir.Value, Array] = {}
        # What each layer's input is stored as: the levels behind it, or the float tensor itself.
        self.stored_inputs = {layer: self._values[name_of(layer.input)] for layer in plan.placement.layers}
        levels = {value: self._quantize(value) for value in plan.placement.tensors}
        self.stored_inputs |= {layer: levels[layer.input] for layer in self.stored_inputs if layer.input in levels}
        graph.sort()
        if self._recorded:
            self.model.metadata_props[METADATA_KEY] = encode_factors({name_of(v): f for v, f in self._recorded.items()})

    def finished(self) -> ir.Model:
        """The model, without what its rewriting left unused."""
        remove_unused(self._graph)
        return self.model

    def set_weights(self, layer: Layer, weights: QuantizedWeights) -> None:
        """Give a layer its weights and bias, in place of any that it had."""
        node, encoding, grid = self._nodes[layer.name], self._plan.encodings[layer], weights.grid
        scale = grid.scale.ravel() if encoding.per_channel else grid.scale.ravel()[0]
        offset = grid.zero_point + (128 if encoding.levels.dtype == "uint8" else 0)
        levels = layer.as_stored((weights.levels + np.int16(offset)).astype(encoding.levels.dtype))
        zero_point = np.full(scale.shape, offset, encoding.levels.dtype)
        self._dequantize_input(node, 1, levels, scale, zero_point, layer.output_axis)
        if weights.bias is None:
            return
        input_scale = self._plan.input_scale(layer)
        if input_scale is None or encoding.float_bias:
            node.replace_input_with(2, self._constant(f"{layer.name}_bias", weights.bias.astype(np.float32)))
        else:
            bias_scale = np.float32(input_scale) * scale
            bias = np.rint(weights.bias.astype(float) / bias_scale).astype(np.int32)
            self._dequantize_input(node, 2, bias, bias_scale, None, 0)

    def _dequantize_input(
        self, node: ir.Node, index: int, levels: Array, scale: Array, zero_point: Array | None, axis: int
    ) -> None:
        name = f"{node.name}_{'weight' if index == 1 else 'bias'}"
        parts = {"quantized": levels, "scale": scale, "zero_point": zero_point}
        inputs = [self._constant(f"{name}_{part}", array) for part, array in parts.items() if array is not None]
        real = self._add("DequantizeLinear", inputs, name, {"axis": axis} if scale.ndim else {}, before=node)
        node.replace_input_with(index, real)

    def _quantize(self, original: ir.Value) -> ir.Value:
        """Put a quantizer on a tensor, and return its levels."""
        placement, name = self._plan.placement, name_of(original)
        value, factors = self._values[name], self._plan.factors.get(original)
        readers = [self._nodes[node.name] for node in original.consumers() if original in placement.operands(node)]
        uses = list(value.uses())
        from_integers = original.producer() in placement.roles and not _ends_in_float(original, self._plan)
        source = value
        if from_integers and placement.before_clamp(original) is not original:
            self._settle_clamp(original)
        elif not from_integers and factors is not None:
            source = self._times(value, factors, original, f"{name}_rescaled")
        levels, real = self._round_trip(source, self._plan.affines[original], name)
        restored = value
        if from_integers:
            restored = real if factors is None else self._times(real, 1 / factors, original, f"{name}_restored")
        for node, index in uses:
            node.replace_input_with(index, real if node in readers or is_op(node, "Shape") and from_integers else restored)
        if value.is_graph_output() and from_integers:
            self._swap_names(value, restored, f"{name}_unrounded")
            for index, output in enumerate(self._graph.outputs):
                if output is value:
                    self._graph.outputs[index] = restored
            restored.type, restored.shape, restored.doc_string = value.type, value.shape, value.doc_string
        elif source is not value and not (value.is_graph_output() or value.is_graph_input()):
            self._swap_names(value, source, f"{name}_unscaled")
        if factors is not None:
            self._recorded[source] = factors
            if from_integers:
                self._recorded[self._values[name_of(placement.before_clamp(original))]] = factors
        return levels

    def _settle_clamp(self, original: ir.Value) -> None:
        """Make a Relu or Clip right for rescaled channels, and keep it from pushing its layer back into float."""
        clamp, affine = self._values[name_of(original)].producer(), self._plan.affines[original]
        bounds = clamp_bounds(clamp)
        assert clamp is not None and bounds is not None
        if original in self._plan.factors and is_op(clamp, "Clip"):
            clamp.op_type, bounds = "Relu", (0.0, np.inf)
            clamp.resize_inputs(1)
        saturates = bounds[0] <= affine.bounds[0] and np.float32(affine.bounds[1]) <= bounds[1]
        if not (saturates or self._plan.target.merges_any_clamp):
            unclamped = clamp.inputs[0]
            assert unclamped is not None
            clamp.replace_input_with(0, self._round_trip(unclamped, affine, name_of(unclamped))[1])

    def _round_trip(self, value: ir.Value, affine: Affine, name: str) -> tuple[ir.Value, ir.Value]:
        scale = self._constant(f"{name}_scale", np.float32(affine.scale))
        zero_point = self._constant(f"{name}_zero_point", np.array(affine.zero_point, affine.dtype))
        levels = self._add("QuantizeLinear", [value, scale, zero_point], f"{name}_quantized")
        levels.type = zero_point.type
        return levels, self._add("DequantizeLinear", [levels, scale, zero_point], f"{name}_dequantized")

    def _times(self, value: ir.Value, factors: Array, like: ir.Value, name: str) -> ir.Value:
        shaped = factors.reshape(1, -1, *(1,) * (self._ranks[like] - 2))
        return self._add("Mul", [value, self._constant(f"{name}_factors", shaped)], name)

    def _swap_names(self, old: ir.Value, new: ir.Value, old_becomes: str) -> None:
        name, old.name = old.name, self._tensor_names.fresh(old_becomes)
        new.name = name

    def _constant(self, name: str, array: Array | np.generic) -> ir.Value:
        value = new_constant(self._tensor_names.fresh(name), array)
        self._graph.register_initializer(value)
        return value

    def _add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        name: str,
        attributes: Mapping[str, Any] | None = None,
        before: ir.Node | None = None,
    ) -> ir.Value:
        output = ir.Value(name=self._tensor_names.fresh(name), type=ir.TensorType(ir.DataType.FLOAT))
        node = ir.node(op_type, inputs, attributes, outputs=[output], name=self._node_names.fresh(name))
        if before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(before, node)
        return output


def _ends_in_float(value: ir.Value, plan: Plan) -> bool:
    return is_op(value.producer(), "MatMul")
