"""Writes a plan into a copy of the float graph, as QuantizeLinear and DequantizeLinear nodes."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation, clamp_bounds
from quantkit.graph.edit import dims, is_op, name_of, remove_unused, required_input, values_by_name
from quantkit.graph.layers import Layer
from quantkit.graph.rescaling import METADATA_KEY, encode_factors
from quantkit.numerics.affine import Affine, Array
from quantkit.quantization.editor import Editor
from quantkit.quantization.placement import is_odd_pool
from quantkit.quantization.plan import Plan
from quantkit.quantization.weight_nodes import gate_weights, give_weights
from quantkit.quantization.weights import QuantizedWeights

_FEW_CHANNELS = 256


class QdqModel:
    """A model whose activations are quantized. Each layer then gets its weights through `set_weights`.

    A tensor keeps its name, and is followed by its quantizer. Only at the model's inputs and outputs, where the name
    must stay with the true values, does the quantizer read another name.
    """

    def __init__(self, source: ir.Model, plan: Plan) -> None:
        self.model, self._plan = source.clone(), plan
        graph, self._editor = self.model.graph, Editor(self.model)
        self._nodes, self._values = {name_of(node): node for node in graph}, values_by_name(graph)
        self._recorded: dict[ir.Value, Array] = {}
        self._levels: dict[ir.Value, ir.Value] = {}
        self._real: dict[ir.Value, ir.Value] = {}
        self._widths = _row_widths(plan)
        gates = {gate.output: gate for gate in plan.gates}
        for value in plan.placement.tensors:
            if value in gates:
                self._gate(gates[value])
            self._quantize(value, plan.placement.comes_as_levels(value) or value in gates)
        for layer in plan.placement.layers:
            if layer.output in plan.factors and layer.output not in plan.affines:
                self._restore(layer)
        self._keep_apart()
        remove_unused(graph)
        graph.sort()
        if self._recorded:
            self.model.metadata_props[METADATA_KEY] = encode_factors({name_of(v): f for v, f in self._recorded.items()})

    def stored_input(self, layer: Layer) -> ir.Value:
        """The levels that a layer reads, or its float input where activations are not quantized."""
        return self._levels.get(layer.input) or self._values[name_of(layer.input)]

    def set_weights(self, layer: Layer, weights: QuantizedWeights) -> None:
        """Put a layer's quantized weights and bias in place of its float ones."""
        plan = self._plan
        give_weights(
            self._editor, self._nodes[layer.name], layer, plan.encodings[layer], weights, plan.input_scale(layer)
        )

    def finished(self) -> ir.Model:
        """The model, without the float weights that it no longer uses."""
        remove_unused(self.model.graph)
        return self.model

    def _quantize(self, original: ir.Value, comes_as_levels: bool) -> None:
        """Integer nodes read the tensor rescaled and rounded. Float nodes read it as true as it is to be had."""
        placement, name = self._plan.placement, name_of(original)
        value, factors = self._values[name], self._plan.factors.get(original)
        uses, rank, width = list(value.uses()), len(self._plan.shapes[original]), self._widths.get(original, 1)
        integer_readers = {node.name for node in original.consumers() if original in placement.operands(node)}
        rescaled = value if comes_as_levels or factors is None else self._times(value, factors, rank, "rescaled", width)
        if placement.before_clamp(original) is not original:
            self._settle_clamp(original)
        self._levels[original], real = self._round_trip(rescaled, self._plan.affines[original], name)
        self._real[original], true = real, value
        if comes_as_levels:
            true = real if factors is None else self._times(real, 1 / factors, rank, "restored", width)
        for node, index in uses:
            reads_levels = node.name in integer_readers or (comes_as_levels and is_op(node, "Shape", "Size"))
            node.replace_input_with(index, real if reads_levels else true)
        if value.is_graph_output() and comes_as_levels:
            self._editor.pass_name(value, true, "unrounded")
        elif rescaled is not value and not (value.is_graph_output() or value.is_graph_input()):
            self._editor.pass_name(value, rescaled, "unscaled")
        if factors is not None:
            self._recorded[rescaled] = factors
            if placement.before_clamp(original) is not original:
                self._recorded[self._values[name_of(placement.before_clamp(original))]] = factors

    def _restore(self, layer: Layer) -> None:
        """Undo the factors of a layer that ends in float."""
        value, factors = self._values[name_of(layer.output)], self._plan.factors[layer.output]
        uses = list(value.uses())
        true = self._times(value, 1 / factors, layer.stored.ndim, "restored")
        for node, index in uses:
            node.replace_input_with(index, true)
        self._editor.pass_name(value, true, "rescaled")
        self._recorded[value] = factors

    def _gate(self, gate: Activation) -> None:
        """HardSwish(x) = x * Clip(x / 6 + 1/2, 0, 1). A depthwise Conv makes the gate, and its quantizer clips it."""
        name, x, affine = name_of(gate.output), self._real[gate.input], self._plan.affines[gate.input]
        channels, rank = self._plan.shapes[gate.input][1], len(self._plan.shapes[gate.input])
        factors = self._plan.factors.get(gate.input, np.ones(channels, np.float32))
        constants = gate_weights(self._editor, f"{name}_gate", factors, rank, affine.scale)
        attributes = {"group": channels, "kernel_shape": [1] * (rank - 2)}
        opening = self._editor.add("Conv", f"{name}_gate", [x, *constants], attributes)
        levels = Affine.covering(0, 1, affine.dtype)
        node = self._nodes[name_of(gate.nodes[0])]
        node.op_type = "Mul"
        node.resize_inputs(2)
        node.replace_input_with(0, x)
        node.replace_input_with(1, self._round_trip(opening, levels, f"{name}_gate")[1])

    def _settle_clamp(self, original: ir.Value) -> None:
        """Make a Relu or Clip right for rescaled channels, and keep it from pushing its layer back into float."""
        clamp, affine = self._values[name_of(original)].producer(), self._plan.affines[original]
        bounds = clamp_bounds(clamp)
        assert clamp is not None and bounds is not None
        if original in self._plan.factors:
            # Equalization has seen to it that the quantizer saturates no later than the Clip did.
            clamp.op_type, bounds = "Relu", (0.0, np.inf)
            clamp.resize_inputs(1)
        low, high = np.array(affine.bounds, np.float32)
        if not (self._plan.target.merges_any_clamp or (bounds[0] <= low and high <= bounds[1])):
            unclamped = required_input(clamp)
            clamp.replace_input_with(0, self._round_trip(unclamped, affine, name_of(unclamped))[1])

    def _keep_apart(self) -> None:
        """Stop two of ONNX Runtime's rewrites with a Sum of one input, the one identity that it does not look through.

        It quantizes a float layer that lies between quantizers by itself, to weights that saturate. And it merges a
        Relu or Clip into a layer that ends in float, which then has no integer kernel.
        """
        placement = self._plan.placement
        readers = [n for n in placement.float_reasons if is_op(n, "Conv", "ConvTranspose", "Gemm") or is_odd_pool(n)]
        if not self._plan.target.merges_any_clamp:
            after_layers = (node for layer in placement.layers for node in layer.output.consumers())
            readers += [node for node in after_layers if is_op(node, "Relu", "Clip") and node not in placement.roles]
        for node in (self._nodes[name_of(reader)] for reader in readers if self._levels):
            if not required_input(node).is_graph_input():
                apart = self._editor.add("Sum", f"{node.name}_float_input", node.inputs[:1])
                apart.type = required_input(node).type
                node.replace_input_with(0, apart)

    def _round_trip(self, value: ir.Value, affine: Affine, name: str) -> tuple[ir.Value, ir.Value]:
        scale = self._editor.constant(f"{name}_scale", np.float32(affine.scale))
        zero_point = self._editor.constant(f"{name}_zero_point", np.array(affine.zero_point, affine.dtype))
        levels = self._editor.add("QuantizeLinear", f"{name}_quantized", [value, scale, zero_point])
        levels.type = zero_point.type
        return levels, self._editor.add("DequantizeLinear", f"{name}_dequantized", [levels, scale, zero_point])

    def _times(self, value: ir.Value, factors: Array, rank: int, suffix: str, width: int = 1) -> ir.Value:
        name = f"{value.name}_{suffix}"
        shaped = self._editor.constant(f"{name}_factors", factors.reshape(1, -1, *(1,) * (rank - 2)))
        if width > 1:
            row = self._editor.constant(f"{name}_row", np.array([1, 1, 1, width], np.int64))
            shaped = self._editor.add("Expand", f"{name}_row_factors", [shaped, row])
        return self._editor.add("Mul", name, [value, shaped])


def _row_widths(plan: Plan) -> dict[ir.Value, int]:
    """The tensors whose factors are repeated along a row, and its width.

    Between integer layers ONNX Runtime puts channels last, and would start its Mul anew for each pixel's few channels.
    """
    inner = [a for a in plan.placement.activations.values() if a.output in plan.affines and plan.target.spreads_factors]
    shapes = {value: dims(value) or () for activation in inner for value in (activation.input, activation.output)}
    return {
        value: shape[3]
        for value, shape in shapes.items()
        if len(shape) == 4 and isinstance(shape[3], int) and plan.shapes[value][1] < _FEW_CHANNELS
    }
