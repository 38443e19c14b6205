"""Elementwise float nodes, norms and quantizers as formulas."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.constants import scales_fit
from quantkit.engine.lowering.float_node import FloatNode, Operand
from quantkit.engine.ops import functions as f
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.plan import Layout, Step, Tensor
from quantkit.graph.edit import attribute, is_op
from quantkit.graph.qdq import is_qdq, spread
from quantkit.numerics.affine import level_range


def _setting(node: ir.Node, name: str, default: float) -> Formula:
    return Formula.constant(attribute(node, name, default))


def _extreme(op: str, first: Formula, second: Formula) -> Formula:
    """A NaN in either operand stays, which the primitive does only for its second."""
    return apply("if negative", apply("min", apply("abs", first) * -1 - 1, 0), apply(op, first, second), first)


FORMULAS: dict[str, Callable[..., Formula]] = {
    "Abs": lambda _, x: apply("abs", x),
    "Add": lambda _, x, y: x + y,
    "Ceil": lambda _, x: f.floor(x * -1) * -1,
    "Celu": lambda node, x: f.elu(x, *[_setting(node, "alpha", 1.0)] * 2),
    "Cos": lambda _, x: f.sine(x, 1),
    "Div": lambda _, x, y: x / y,
    "Elu": lambda node, x: f.elu(x, _setting(node, "alpha", 1.0)),
    "Erf": lambda _, x: f.erf(x),
    "Exp": lambda _, x: f.exp(x),
    "Floor": lambda _, x: f.floor(x),
    "HardSigmoid": lambda node, x: f.clamp(x * _setting(node, "alpha", 0.2) + _setting(node, "beta", 0.5), 0, 1),
    "HardSwish": lambda _, x: x * f.clamp(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda node, x: apply("if negative", x, x * _setting(node, "alpha", 0.01), x),
    "Log": lambda _, x: f.log(x),
    "Max": lambda _, *operands: reduce(partial(_extreme, "max"), operands),
    "Mean": lambda _, *operands: reduce(Formula.__add__, operands) / len(operands),
    "Min": lambda _, *operands: reduce(partial(_extreme, "min"), operands),
    "Mish": lambda _, x: x * f.tanh(f.softplus(x)),
    "Mul": lambda _, x, y: x * y,
    "Neg": lambda _, x: x * -1,
    "PRelu": lambda _, x, slope: apply("if negative", x, x * slope, x),
    "Reciprocal": lambda _, x: apply("divide", 1, x),
    "Relu": lambda _, x: f.clamp(x, 0, None),
    "Round": lambda _, x: f.nearest(x),
    "Selu": lambda node, x: f.elu(x, _setting(node, "alpha", 1.6732632)) * _setting(node, "gamma", 1.050701),
    "Sigmoid": lambda _, x: f.sigmoid(x),
    "Sign": lambda _, x: apply("if negative", x, -1, apply("if negative", x * -1, 1, x)),
    "Sin": lambda _, x: f.sine(x),
    "Softplus": lambda _, x: f.softplus(x),
    "Softsign": lambda _, x: x / (apply("abs", x) + 1),
    "Sqrt": lambda _, x: apply("sqrt", x),
    "Sub": lambda _, x, y: x - y,
    "Sum": lambda _, *operands: reduce(Formula.__add__, operands),
    "Swish": lambda node, x: x * f.sigmoid(x * _setting(node, "alpha", 1.0)),
    "Tanh": lambda _, x: f.tanh(x),
}
_LARGEST_WHOLE_POWER = 8


def elementwise(site: FloatNode) -> list[Step]:
    return [site.mapped(partial(FORMULAS[site.node.op_type], site.node), _floats(site, site.operands))]


def gelu(site: FloatNode) -> list[Step]:
    exact = f.short_gelu if site.node in site.source.before_8_bits else f.gelu
    build = f.gelu_by_tanh if attribute(site.node, "approximate") == "tanh" else exact
    return [site.mapped(build, _floats(site, site.operands))]


def power(site: FloatNode) -> list[Step]:
    """A small whole power is a product. Any other is found by the logarithm, which must not hide a sign."""
    base, exponent = site.operands
    if isinstance(exponent, np.ndarray):
        if exponent.size == 1 and exponent.ndim <= len(base.shape) and (build := _simple_power(exponent.item())):
            return [site.mapped(build, _floats(site, [base]))]
        supported((exponent % 1).all(), "It has a large whole exponent, or several.")
    else:
        supported(isinstance(base, np.ndarray) and (base > 0).all(), "Its exponent is computed, and its base too.")
    return [site.mapped(lambda x, y: f.exp(f.log(x) * y), _floats(site, [base, exponent]))]


def _simple_power(exponent: float) -> Callable[[Formula], Formula] | None:
    size = abs(exponent)

    def build(x: Formula) -> Formula:
        raised = apply("sqrt", x) if size == 0.5 else reduce(Formula.__mul__, [x] * int(size))
        return apply("divide", 1, raised) if exponent < 0 else raised

    return build if size == 0.5 or size in range(1, _LARGEST_WHOLE_POWER + 1) else None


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
    """RMSNormalization is the same without the mean."""
    shape, epsilon = site.tensor().shape, attribute(site.node, "epsilon", 1e-5)
    axis, centres = attribute(site.node, "axis", -1) % len(shape), is_op(site.node, "LayerNormalization")

    def build(x: Formula, count: int, gain: Formula, bias: Formula | None = None) -> Formula:
        normal = f.standardized(x, count, epsilon, centres)
        return apply("fma", normal, gain, bias) if bias else normal * gain

    if prod(shape[axis:]) == shape[-1]:
        operands = _floats(site, site.operands)
        return [site.mapped(lambda x, *terms: build(x, shape[-1], *terms), operands, [Layout.ORIGINAL])]
    given = [own for index in (1, 2) if (own := site.constant(index)) is not None]
    supported(all(own.ndim <= len(shape) - axis for own in given), "Its gain differs between the rows.")
    terms = [Formula.constant(np.broadcast_to(own, shape[axis:]).ravel()) for own in given]
    return site.along(range(axis, len(shape)), lambda x, count: build(x, count, *terms))


def softmax(site: FloatNode) -> list[Step]:
    shape, before_opset_13 = site.tensor().shape, site.source.model.opset_imports[""] < 13
    axis = attribute(site.node, "axis", 1 if before_opset_13 else -1) % len(shape)
    short = site.node in site.source.before_8_bits
    build = partial(f.softmax, short=short) if is_op(site.node, "Softmax") else f.log_softmax
    return _by_rows(
        site, range(axis, len(shape) if before_opset_13 and prod(shape[axis + 1 :]) > 1 else axis + 1), build
    )


def lp_normalization(site: FloatNode) -> list[Step]:
    axis, squares = attribute(site.node, "axis", -1) % len(site.tensor().shape), attribute(site.node, "p", 2) == 2

    def build(x: Formula) -> Formula:
        norm = apply("sqrt", apply("sum", x * x)) if squares else apply("sum", apply("abs", x))
        return x / apply("if negative", norm * -1, norm, norm + 1)

    return _by_rows(site, [axis], build)


def _by_rows(site: FloatNode, axes: Sequence[int], build: Callable[[Formula], Formula]) -> list[Step]:
    x = site.tensor()
    if layouts := [layout for layout in Layout if [layout.order(len(x.shape))[-1]] == list(axes)]:
        return [site.mapped(build, _floats(site, [x]), layouts)]
    return site.along(axes, lambda x, _: build(x))


def quantizer(site: FloatNode) -> list[Step]:
    """QuantizeLinear or DequantizeLinear, whose scales may be computed at run time."""
    x, y, (scale, zero_point) = site.tensor(), site.output, (site.operand(1), site.operand(2))
    quantizes = is_qdq(site.node, "QuantizeLinear")
    levels, real = (y, x) if quantizes else (x, y)
    plain = attribute(site.node, "precision", 0) in (0, ir.DataType.FLOAT)
    if scale is None or not plain or {str(scale.dtype), real.dtype} != {"float32"}:
        raise UnsupportedError("It is not in float32.")
    terms = [scale, np.zeros(()) if zero_point is None else zero_point]
    if prod(scale.shape) > 1:
        axis, block = attribute(site.node, "axis", 1) % len(x.shape), attribute(site.node, "block_size", 0)
        computed = any(isinstance(term, Tensor) for term in terms)
        supported(not computed or (axis == len(x.shape) - 1 and not block), "Its scales are computed.")
        supported(computed or scales_fit(np.asarray(scale), x.shape, axis, block), "Its scales do not fit its input.")
        terms = [term if isinstance(term, Tensor) else spread(term, x.shape, axis, block) for term in terms]
    supported(levels.dtype != "float32" and all(len(t.shape) <= len(x.shape) for t in terms), "Its ranks do not fit.")
    if quantizes:
        return [site.mapped(lambda x, s, z: apply("level", x / s, z, *level_range(str(y.dtype))), [x, *terms])]
    return [site.mapped(lambda x, scale, zero_point: (x - zero_point) * scale, [x, *terms])]


def cast(site: FloatNode) -> list[Step]:
    return [site.mapped(lambda x: x * 1, [site.tensor()])]


def _floats(site: FloatNode, operands: list[Operand]) -> list[Operand]:
    supported(all(x.dtype == "float32" for x in (*operands, site.output)), "It is not in float32.")
    return operands
