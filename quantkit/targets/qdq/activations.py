"""Spells an activation in integer nodes: depthwise convolutions, a Sigmoid and a Mul."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import become, constant, is_op, name_of, required_input
from quantkit.graph.editor import Editor
from quantkit.numerics.affine import Affine, Array
from quantkit.plan.activations import Form, IntegerActivation, pinned_affine
from quantkit.plan.plan import Plan
from quantkit.targets.qdq.norm_gains import fold_into_norm
from quantkit.targets.qdq.weight_nodes import depthwise_weights, quantized_constant, round_trip

# By its bits, a Sigmoid takes its lowest and its highest level beyond these inputs.
SIGMOID_RANGES = {8: (-6.3, 5.2), 16: (-11.8, 10.7)}


class ActivationWriter:
    """Rewrites `node`, the copy of an activation's last node, to compute the activation from the dequantized `x`."""

    def __init__(self, editor: Editor, plan: Plan, step: IntegerActivation, node: ir.Node, x: ir.Value) -> None:
        self._editor, self._plan, self._step, self._node, self._x = editor, plan, step, node, x
        self._name, self._source, self._shape = name_of(step.output), plan.affines[step.input], plan.shapes[step.input]

    def write(self) -> None:
        gates = {Form.HARD_GATE: self._hard_gate, Form.SIGMOID_GATE: self._sigmoid_gate}
        {Form.LINEAR: self._linear, Form.NORM: self._norm, **gates}.get(self._step.form, self._as_it_is)()

    def _norm(self) -> None:
        norm, result = required_input(self._node).producer(), self._plan.affines[self._step.output]
        assert norm is not None
        if self._step.output in self._plan.factors:
            fold_into_norm(self._editor, self._node.outputs[0], self._factors(self._step.output))
        norm.replace_input_with(0, self._x)
        self._node.replace_input_with(0, round_trip(self._editor, norm.outputs[0], result, name_of(norm))[1])

    def _as_it_is(self) -> None:
        node = self._node
        for index, value in enumerate(node.inputs):
            if value in variables(node):
                node.replace_input_with(index, self._x)
            elif is_op(node, "Add", "Mul", "PRelu") and (array := constant(value)) is not None:
                name, dtype = f"{self._name}_operand", self._source.dtype
                node.replace_input_with(index, quantized_constant(self._editor, name, array, dtype))
        # Where the result shares another scale, a second quantizer takes it there.
        pinned = pinned_affine(node, self._source.dtype)
        if pinned and pinned != self._plan.affines[self._step.output]:
            result = self._editor.add(node.op_type, f"{self._name}_pinned", [self._x])
            become(self._node, "Identity", [round_trip(self._editor, result, pinned, f"{self._name}_pinned")[1]])

    def _linear(self) -> None:
        step, factors = self._step, self._factors(self._step.output)
        slope, name = step.slope * factors / self._factors(step.input), f"{self._name}_linear"
        x = self._depthwise(name, slope, step.offset * factors)
        if step.bounds:
            ends = [self._editor.constant(f"{name}_bound", np.float32(bound)) for bound in step.bounds]
            op_type, inputs = ("Relu", [x]) if step.bounds == (0, np.inf) else ("Clip", [x, *ends])
            x = self._editor.add(op_type, f"{name}_clamped", inputs)
        last = x.producer() if len(self._shape) > 2 else self._rounded(x, self._plan.affines[step.output]).producer()
        assert last is not None
        become(self._node, last.op_type, last.inputs, last.attributes)

    def _hard_gate(self) -> None:
        step, name = self._step, f"{self._name}_gate"
        self._gate(self._depthwise(name, 1 / (np.float32(1 / step.slope) * self._factors(step.input)), step.offset))

    def _gate(self, gate: ir.Value) -> None:
        """Multiply by what a Conv made, which its quantizer clips to [0, 1]."""
        affine = Affine.covering(0, 1, self._source.dtype, self._plan.symmetric)
        if affine.bounds[0] < 0:
            gate = self._editor.add("Relu", f"{self._name}_gate_open", [gate])
        become(self._node, "Mul", [self._x, self._settled(gate, affine)])

    def _sigmoid_gate(self) -> None:
        step, logit, dtype = self._step, self._x, self._source.dtype
        if step.input in self._plan.factors or (step.slope, step.offset) != (1, 0):
            slope = step.slope / self._factors(step.input)
            low, high = np.clip(np.outer(self._source.bounds, slope) + step.offset, *SIGMOID_RANGES[self._source.bits])
            logit = self._depthwise(f"{self._name}_logit", slope, step.offset)
            logit = self._settled(logit, Affine.covering(low.min(), high.max(), dtype))
        gate = self._editor.add("Sigmoid", f"{self._name}_gate", [logit])
        pinned = pinned_affine(gate.producer(), dtype) or self._source
        gate = round_trip(self._editor, gate, pinned, name_of(gate))[1]
        if step.stretch:
            slope = np.full(self._shape[1], 1 + 2 * step.stretch)
            return self._gate(self._depthwise(f"{self._name}_stretched", slope, -step.stretch, (gate, pinned)))
        become(self._node, "Mul", [self._x, gate])

    def _factors(self, value: ir.Value) -> Array:
        return self._plan.factors.get(value, np.ones(self._shape[1], np.float32))

    def _depthwise(
        self, name: str, slope: Array, offset: Array | float, other: tuple[ir.Value, Affine] | None = None
    ) -> ir.Value:
        """slope * x + offset, or that of another tensor, not yet rounded.

        A matrix comes out with two more axes, which `_rounded` takes off.
        """
        (x, source), rank = other or (self._x, self._source), len(self._shape)
        if rank == 2:
            axes = self._editor.constant(f"{name}_axes", np.array([2, 3], np.int64))
            x, rank = self._editor.add("Unsqueeze", f"{name}_image", [x, axes]), 4
            x = round_trip(self._editor, x, source, name_of(x))[1]
        constants = depthwise_weights(self._editor, name, slope, offset, rank, source, self._plan.per_channel)
        return self._editor.add("Conv", name, [x, *constants], {"group": len(slope), "kernel_shape": [1] * (rank - 2)})

    def _rounded(self, result: ir.Value, affine: Affine) -> ir.Value:
        """What `_depthwise` made, rounded and in the shape of x."""
        real = round_trip(self._editor, result, affine, name_of(result))[1]
        return real if len(self._shape) > 2 else self._editor.add("Flatten", f"{result.name}_matrix", [real])

    def _settled(self, result: ir.Value, affine: Affine) -> ir.Value:
        """The same, behind a DequantizeLinear."""
        real = self._rounded(result, affine)
        return real if len(self._shape) > 2 else round_trip(self._editor, real, affine, name_of(real))[1]
