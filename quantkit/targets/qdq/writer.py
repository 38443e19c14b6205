"""Writes a plan into a copy of the float graph, as QuantizeLinear and DequantizeLinear nodes."""

from dataclasses import replace

import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, remove_unused, values_by_name
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.rescaling import encode_factors
from quantkit.numerics.affine import Affine, Array
from quantkit.plan.plan import Plan
from quantkit.plan.weights import QuantizedWeights
from quantkit.targets.qdq.activations import ActivationWriter
from quantkit.targets.qdq.norm_gains import fold_into_norm
from quantkit.targets.qdq.storage import store_dequantized
from quantkit.targets.qdq.weight_nodes import give_weights, round_trip


class QdqWriter:
    """A model whose activations are quantized. Each layer then gets its weights through `set_weights`.

    A tensor keeps its name, and is followed by its quantizer. Only at the model's inputs and outputs, where the name
    must stay with the true values, does the quantizer read another name. A layer that scales its input at run time
    reads it in float, and has a float bias.
    """

    def __init__(self, source: ir.Model, plan: Plan) -> None:
        self.model, self._plan = source.clone(), plan
        graph, self._editor = self.model.graph, Editor(self.model)
        self._nodes, self._values = {name_of(node): node for node in graph}, values_by_name(graph)
        self._recorded: dict[ir.Value, Array] = {}
        self._levels: dict[ir.Value, ir.Value] = {}
        self._real: dict[ir.Value, ir.Value] = {}
        for value in plan.placement.tensors:
            if step := plan.activations.get(value):
                node = self._nodes[name_of(step.activation.nodes[-1])]
                ActivationWriter(self._editor, plan, step, node, self._real[step.input]).write()
            self._quantize(value, plan.placement.comes_as_levels(value) or step is not None)
        for layer in plan.placement.layers:
            if layer.output in plan.factors and layer.output not in plan.affines:
                self._restore(layer)
        self._adapt()
        remove_unused(graph)
        graph.sort()
        self.model.metadata_props.update(encode_factors({name_of(v): f for v, f in self._recorded.items()}))

    def stored_input(self, layer: Layer) -> ir.Value:
        """The levels that a layer reads, or the real values where it has no static scale."""
        if self._plan.source(layer):
            return self._levels[layer.input]
        return self._editor.add("Identity", f"{layer.name}_input", self._nodes[layer.name].inputs[:1])

    def set_weights(self, layer: Layer, weights: QuantizedWeights) -> None:
        """Put a layer's quantized weights and bias in place of its float ones."""
        plan = self._plan
        if (dither := plan.dither(layer)) is not None and weights.bias is not None:
            weights = replace(weights, bias=weights.bias + dither)
        give_weights(self._editor, self._nodes[layer.name], layer, plan.encodings[layer], weights, plan.source(layer))

    def finished(self) -> ir.Model:
        """The model, without the float weights that it no longer uses."""
        for name, bits in self._plan.stored_bits.items():
            self._store(self._nodes[name], bits)
        remove_unused(self.model.graph)
        return self.model

    def _store(self, node: ir.Node, bits: int) -> None:
        """Keep the weights of a float node in so many bits."""
        store_dequantized(self._editor, node, bits)

    def _adapt(self) -> None:
        """A target's last changes to the graph, whose layers have no weights yet."""

    def _shaped_factors(self, name: str, factors: Array, original: ir.Value, rank: int) -> ir.Value:
        return self._editor.constant(f"{name}_factors", factors.reshape(1, -1, *(1,) * (rank - 2)))

    def _quantize(self, original: ir.Value, comes_as_levels: bool) -> None:
        """Integer nodes read the tensor rescaled and rounded. Float nodes read it as true as it is to be had."""
        placement, name = self._plan.placement, name_of(original)
        value, factors = self._values[name], self._plan.factors.get(original)
        uses, rank = list(value.uses()), len(self._plan.shapes[original])
        integer_readers = {node.name for node in original.consumers() if original in placement.operands(node)}
        read_rescaled = len(integer_readers) == len(original.consumers()) and not value.is_graph_output()
        is_rescaled = (
            factors is None or comes_as_levels or (read_rescaled and fold_into_norm(self._editor, value, factors))
        )
        rescaled = value if is_rescaled or factors is None else self._times(value, factors, original, rank, "rescaled")
        if placement.before_clamp(original) is not original and (clamp := value.producer()) is not None:
            self._settle_clamp(original, clamp)
        if original in placement.run_time_scales:
            real = rescaled
        else:
            self._levels[original], real = self._round_trip(rescaled, self._plan.affines[original], name)
        self._real[original], true = real, value
        if comes_as_levels:
            true = real if factors is None else self._times(real, 1 / factors, original, rank, "restored")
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
        true = self._times(value, 1 / factors, layer.output, layer.stored.ndim, "restored")
        for node, index in uses:
            node.replace_input_with(index, true)
        self._editor.pass_name(value, true, "rescaled")
        self._recorded[value] = factors

    def _settle_clamp(self, original: ir.Value, clamp: ir.Node) -> None:
        """Make a Relu or Clip right for rescaled channels."""
        if original in self._plan.factors:
            # Equalization has seen to it that the quantizer saturates no later than the Clip did.
            clamp.op_type = "Relu"
            clamp.resize_inputs(1)

    def _round_trip(self, value: ir.Value, affine: Affine, name: str) -> tuple[ir.Value, ir.Value]:
        return round_trip(self._editor, value, affine, name)

    def _times(self, value: ir.Value, factors: Array, original: ir.Value, rank: int, suffix: str) -> ir.Value:
        name = f"{value.name}_{suffix}"
        return self._editor.add("Mul", name, [value, self._shaped_factors(name, factors, original, rank)])
