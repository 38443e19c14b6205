"""Elementwise float nodes, norms and quantizers as formulas."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.float_node import FloatNode, Operand
from quantkit.engine.ops import functions as f
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.plan import Layout, Step, Tensor
from quantkit.graph.edit import attribute
from quantkit.graph.qdq import is_qdq
from quantkit.numerics.affine import level_range


def _setting(node: ir.Node, name: str, default: float) -> Formula:
    return Formula.constant(attribute(node, name, default))


def _extreme(op: str, first: Formula, second: Formula) -> Formula:
    """A NaN in either operand stays, which the primitive does only for its second."""
    return apply("if negative", apply("min", apply("abs", first) * -1 - 1, 0), apply(op, first, second), first)


FORMULAS: dict[str, Callable[..., Formula]] = {
    "Abs": lambda _, x: apply("abs", x),
    "Add": lambda _, x, y: x + y,
    "Div": lambda _, x, y: x / y,
    "Erf": lambda _, x: f.erf(x),
    "Exp": lambda _, x: f.exp(x),
    "Gelu": lambda node, x: f.gelu_by_tanh(x) if attribute(node, "approximate") == "tanh" else f.gelu(x),
    "HardSigmoid": lambda node, x: f.clamp(x * _setting(node, "alpha", 0.2) + _setting(node, "beta", 0.5), 0, 1),
    "HardSwish": lambda _, x: x * f.clamp(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda node, x: apply("if negative", x, x * _setting(node, "alpha", 0.01), x),
    "Max": lambda _, *operands: reduce(partial(_extreme, "max"), operands),
    "Min": lambda _, *operands: reduce(partial(_extreme, "min"), operands),
    "Mul": lambda _, x, y: x * y,
    "Neg": lambda _, x: x * -1,
    "PRelu": lambda _, x, slope: apply("if negative", x, x * slope, x),
    "Reciprocal": lambda _, x: apply("divide", 1, x),
    "Relu": lambda _, x: f.clamp(x, 0, None),
    "Round": lambda _, x: f.nearest(x),
    "Sigmoid": lambda _, x: f.sigmoid(x),
    "Sqrt": lambda _, x: apply("sqrt", x),
    "Sub": lambda _, x, y: x - y,
    "Sum": lambda _, *operands: reduce(Formula.__add__, operands),
    "Swish": lambda node, x: x * f.sigmoid(x * _setting(node, "alpha", 1.0)),
    "Tanh": lambda _, x: f.tanh(x),
}
_POWERS: dict[float, Callable[[Formula], Formula]] = {
    0.5: lambda x: apply("sqrt", x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def elementwise(site: FloatNode) -> list[Step]:
    return [site.mapped(partial(FORMULAS[site.node.op_type], site.node), _floats(site, site.operands))]


def power(site: FloatNode) -> list[Step]:
    exponent = np.asarray(site.constant(1))
    supported(exponent.ndim <= len(site.tensor().shape) and exponent.size == 1 and exponent.item() in _POWERS, "Pow")
    return [site.mapped(_POWERS[exponent.item()], _floats(site, [site.tensor()]))]


def clip(site: FloatNode) -> list[Step]:
    given = [site.operand(1), site.operand(2)]
    stated = (attribute(site.node, "min", -np.inf), attribute(site.node, "max", np.inf))
    bounds = [np.array(default, np.float32) if own is None else own for own, default in zip(given, stated, strict=True)]
    return [site.mapped(f.clamp, _floats(site, [site.tensor(), *bounds]))]


def batch_normalization(site: FloatNode) -> list[Step]:
    x, (gain, offset, mean, variance) = site.tensor(), (np.asarray(site.constant(i)) for i in range(1, 5))
    gain = gain / np.sqrt(variance + np.float32(attribute(site.node, "epsilon", 1e-5)))
    supported(len(x.shape) > 1 and gain.shape == x.shape[1:2], "Its statistics are not one for each channel.")
    terms = [values.reshape(-1, *(1,) * (len(x.shape) - 2)) for values in (gain, offset - mean * gain)]
    return [site.mapped(lambda x, gain, offset: x * gain + offset, _floats(site, [x, *terms]))]


def layer_normalization(site: FloatNode) -> list[Step]:
    shape, epsilon = site.tensor().shape, attribute(site.node, "epsilon", 1e-5)
    axis = attribute(site.node, "axis", -1) % len(shape)
    supported(prod(shape[axis:]) == shape[-1], "It normalizes over several axes.")

    def build(x: Formula, gain: Formula, bias: Formula | None = None) -> Formula:
        normal = f.standardized(x, shape[-1], epsilon)
        return apply("fma", normal, gain, bias) if bias else normal * gain

    return [site.mapped(build, _floats(site, site.operands), [Layout.ORIGINAL])]


def softmax(site: FloatNode) -> list[Step]:
    shape, before_opset_13 = site.tensor().shape, site.source.model.opset_imports[""] < 13
    axis = attribute(site.node, "axis", 1 if before_opset_13 else -1) % len(shape)
    supported(not before_opset_13 or prod(shape[axis + 1 :]) == 1, "It works on several axes.")
    layouts = [layout for layout in Layout if layout.order(len(shape))[-1] == axis]
    return [site.mapped(f.softmax, _floats(site, [site.tensor()]), layouts)]


def quantizer(site: FloatNode) -> list[Step]:
    """QuantizeLinear or DequantizeLinear, whose scales may be computed at run time."""
    x, y, (scale, zero_point) = site.tensor(), site.output, (site.operand(1), site.operand(2))
    quantizes = is_qdq(site.node, "QuantizeLinear")
    levels, real = (y, x) if quantizes else (x, y)
    plain = not attribute(site.node, "block_size") and attribute(site.node, "precision", 0) in (0, ir.DataType.FLOAT)
    if scale is None or not plain or {str(scale.dtype), real.dtype} != {"float32"}:
        raise UnsupportedError("It has blocks, or is not in float32.")
    terms = [scale, np.zeros(()) if zero_point is None else zero_point]
    if prod(scale.shape) > 1:
        trailing = len(x.shape) - 1 - attribute(site.node, "axis", 1) % len(x.shape)
        supported(not trailing or not any(isinstance(term, Tensor) for term in terms), "Its scales are computed.")
        terms = [term if isinstance(term, Tensor) else term.reshape(-1, *(1,) * trailing) for term in terms]
    supported(levels.dtype != "float32" and all(len(t.shape) <= len(x.shape) for t in terms), "Its ranks do not fit.")
    if quantizes:
        return [site.mapped(lambda x, s, z: apply("level", x / s, z, *level_range(str(y.dtype))), [x, *terms])]
    return [site.mapped(lambda x, scale, zero_point: (x - zero_point) * scale, [x, *terms])]


def cast(site: FloatNode) -> list[Step]:
    supported(site.output.dtype == "float32", "It does not give float32.")
    return [site.mapped(lambda x: x * 1, [site.tensor()])]


def _floats(site: FloatNode, operands: list[Operand]) -> list[Operand]:
    supported({str(x.dtype) for x in (*operands, site.output)} == {"float32"}, "It is not in float32.")
    return operands
