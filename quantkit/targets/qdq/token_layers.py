"""Linear layers on tokens, in the form that ONNX Runtime fuses into one integer kernel with a float result.

    y = MatMulInteger(levels of x, W) * scales + b

The levels come from a static quantizer or from DynamicQuantizeLinear. For a scale for each token, each token is first
divided by its largest magnitude, and the product multiplied by it. A 1x1 Conv is the same between two Transposes.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, optional_input, required_input
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import to_channel_first, to_channel_last
from quantkit.plan.upgrades import Kind
from quantkit.plan.weights import Encoding, QuantizedWeights

_AXES_ARE_INPUTS_FROM_OPSET = 18


@dataclass(frozen=True)
class _Nodes:
    """Adds nodes that are named after one tensor or layer."""

    editor: Editor
    name: str

    def __call__(self, op_type: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
        return self.editor.add(op_type, f"{self.name}_{op_type}", inputs, attributes)

    def constant(self, suffix: str, array: object, dtype: str) -> ir.Value:
        return self.editor.constant(f"{self.name}_{suffix}", np.asarray(array).astype(dtype))

    def channels_last(self, value: ir.Value, rank: int) -> ir.Value:
        moved = value if rank == 2 else self("Transpose", value, perm=to_channel_last(rank))
        moved.type = value.type
        return moved


@dataclass(frozen=True)
class Tokens:
    """Levels with channels last, their scale and zero point, and what each token was divided by, if anything."""

    levels: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    rank: int
    divisor: ir.Value | None = None

    @classmethod
    def static(cls, editor: Editor, levels: ir.Value, rank: int) -> "Tokens":
        """From the result of a QuantizeLinear."""
        quantizer = levels.producer()
        assert quantizer is not None
        moved = _Nodes(editor, name_of(levels)).channels_last(levels, rank)
        return cls(moved, required_input(quantizer, 1), required_input(quantizer, 2), rank)

    @classmethod
    def at_run_time(cls, editor: Editor, x: ir.Value, name: str, rank: int, kind: Kind) -> "Tokens":
        """From float values."""
        add, divisor = _Nodes(editor, name), None
        x = add.channels_last(x, rank)
        if kind is Kind.TOKEN_SCALE:
            if x.graph is not None and x.graph.opset_imports[""] < _AXES_ARE_INPUTS_FROM_OPSET:
                largest = add("ReduceMax", add("Abs", x), axes=[rank - 1])
            else:
                largest = add("ReduceMax", add("Abs", x), add.constant("axes", [rank - 1], "int64"))
            divisor = add("Add", largest, add.constant("least", 1e-20, "float32"))
            x = add("Div", x, divisor)
        levels, scale, zero_point = editor.add_many("DynamicQuantizeLinear", f"{name}_dynamic", [x], {}, None, 3)
        levels.type = zero_point.type = ir.TensorType(ir.DataType.UINT8)
        return cls(levels, scale, zero_point, rank, divisor)

    def rounded(self, editor: Editor) -> ir.Value:
        """The float values that the levels stand for, with channels first."""
        add = _Nodes(editor, name_of(self.levels))
        levels, zero = (add("Cast", each, to=ir.DataType.FLOAT) for each in (self.levels, self.zero_point))
        real = add(
            "Mul",
            add("Sub", levels, zero),
            self.scale if self.divisor is None else add("Mul", self.scale, self.divisor),
        )
        return real if self.rank == 2 else add("Transpose", real, perm=to_channel_first(self.rank))


class TokenLayer:
    """Turns a layer's node into the last of the nodes that compute it. Its weights are set later."""

    def __init__(self, editor: Editor, node: ir.Node, tokens: Tokens) -> None:
        self._add = add = _Nodes(editor, name_of(node))
        sums, scales = (
            add("MatMulInteger", tokens.levels, None, tokens.zero_point, None),
            add("Mul", tokens.scale, None),
        )
        sums.type = ir.TensorType(ir.DataType.INT32)
        product = add("Mul", add("Cast", sums, to=ir.DataType.FLOAT), scales)
        terms = [product if tokens.divisor is None else add("Mul", product, tokens.divisor), optional_input(node, 2)]
        node.attributes.clear()
        if tokens.rank > 2:
            node.attributes["perm"] = ir.AttrInt64s("perm", to_channel_first(tokens.rank))
        node.op_type, inputs = ("Add", terms) if tokens.rank == 2 else ("Transpose", [add("Add", *terms)])
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        self._results = sums, scales, node.outputs[0] if tokens.rank == 2 else required_input(node)

    def set_weights(self, encoding: Encoding, weights: QuantizedWeights) -> None:
        """Give the layer its weights, their scales and its bias."""
        product, scaling, biasing = (value.producer() for value in self._results)
        assert product is not None and scaling is not None and biasing is not None
        constant, dtype, scale = self._add.constant, encoding.levels.dtype, weights.grid.scale.ravel()
        offset = weights.grid.zero_point + (128 if dtype == "uint8" else 0)
        product.replace_input_with(1, constant("weight_quantized", weights.levels[0].T + offset, dtype))
        product.replace_input_with(3, constant("weight_zero_point", offset, dtype))
        scaling.replace_input_with(1, constant("weight_scale", scale if encoding.per_channel else scale[0], "float32"))
        biasing.replace_input_with(1, constant("bias", weights.bias, "float32"))
