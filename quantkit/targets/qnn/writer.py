"""Writes QDQ in the shapes that the QNN provider takes as integer ops."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import clamp_bounds
from quantkit.graph.edit import constant, is_op, name_of, optional_input, producer, remove_unused, required_input
from quantkit.graph.traits import MOVING_OPS
from quantkit.numerics.affine import Affine
from quantkit.plan.activations import Form
from quantkit.plan.plan import Plan
from quantkit.targets.ort_writer import OrtWriter, is_implied
from quantkit.targets.qdq.units import Unit, read_as, units
from quantkit.targets.qdq.weight_nodes import int32_bias, quantized_constant, round_trip
from quantkit.targets.qdq.widths import convert_widths
from quantkit.targets.qnn.layers import restate_layers

_SHIFT_STEP = 2.0**-24


class QnnWriter(OrtWriter):
    """Layers are fitted before the widths are converted, since a conversion changes no value."""

    def __init__(self, source: ir.Model, plan: Plan) -> None:
        # The NPU has HardSwish, so only a rescaled one needs a gate.
        gates = (each for each in plan.activations.values() if each.form is Form.HARD_GATE)
        plain = {each.output: replace(each, form=Form.PLAIN) for each in gates if each.input not in plan.factors}
        super().__init__(source, replace(plan, activations=plan.activations | plain))

    def _adapt(self) -> None:
        super()._adapt()
        for unit in units(self.model.graph):
            if is_op(unit.last, "Clip", "Relu"):
                self._spell_out(unit, *unit.results.values())
            if is_op(unit.node, "Concat", "Div", "LayerNormalization", "Sub"):
                self._quantize_constants(unit)
            elif is_op(unit.node, "InstanceNormalization"):
                self._quantize_gain(unit.node)

    def _keep_apart(self, original: ir.Node) -> None:
        """The Sum runs on the CPU, so it goes only before a node that a quantizer could reach."""
        source = required_input(original)
        while source not in self._plan.affines and (move := producer(source, *MOVING_OPS)) is not None:
            source = required_input(move)
        if source in self._plan.affines:
            super()._keep_apart(original)

    def finished(self) -> ir.Model:
        graph = super().finished().graph
        # The NPU multiplies 16 bits by 8.
        convert_widths(graph, self._editor, lambda node, index: is_op(node, "MatMul") and index == 1)
        restate_layers(graph, self._editor)
        remove_unused(graph)
        graph.sort()
        return self.model

    def _spell_out(self, unit: Unit, affine: Affine) -> None:
        """The NPU leaves a merged clamp's work to the quantizer, and merges any 16-bit Clip, but never a Min."""
        editor, clamp, bounds = self._editor, unit.last, clamp_bounds(unit.last)
        if bounds is None or is_implied(clamp, affine):
            return
        x = required_input(clamp)
        if clamp is not unit.node:
            x = round_trip(editor, x, affine, name_of(x))[1]
        for op_type, bound in zip(("Max", "Min"), bounds, strict=True):
            if is_op(clamp, "Clip") and np.isfinite(bound):
                name = f"{clamp.name}_{op_type.lower()}"
                x = round_trip(editor, x, affine, name_of(x))[1] if read_as(x) is None else x
                limit = quantized_constant(editor, f"{name}_bound", np.array([bound], np.float32), affine.dtype)
                x = editor.add(op_type, name, [x, limit])
        if is_op(clamp, "Clip"):
            editor.replace(clamp.outputs[0], x)
        else:
            clamp.replace_input_with(0, x)

    def _quantize_constants(self, unit: Unit) -> None:
        """A float constant would make a float op of the node. A norm takes 16-bit ones only with a shift."""
        node = unit.node
        dtype = next(iter(unit.operands.values())).dtype
        if is_op(node, "LayerNormalization"):
            dtype = "uint8" if optional_input(node, 2) is None else "uint16"
        for index, array in enumerate(map(constant, node.inputs)):
            if array is not None:
                node.replace_input_with(index, quantized_constant(self._editor, f"{node.name}_operand", array, dtype))

    def _quantize_gain(self, node: ir.Node) -> None:
        """The NPU takes an InstanceNormalization only with an 8-bit gain and an int32 shift."""
        gain, shift = map(constant, node.inputs[1:])
        if gain is not None and shift is not None:
            step = np.array(max(np.abs(shift).max(), 1) * _SHIFT_STEP, np.float32)
            node.replace_input_with(1, quantized_constant(self._editor, f"{node.name}_gain", gain, "uint8"))
            node.replace_input_with(2, int32_bias(self._editor, name_of(node), shift, step, None))
