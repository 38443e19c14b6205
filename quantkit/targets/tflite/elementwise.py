"""Arithmetic and activations: in integers between quantizers, and else in float."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op
from quantkit.graph.patterns import clip_bounds, per_channel
from quantkit.graph.tflite.network import FUSED_BOUNDS
from quantkit.numerics.affine import Affine
from quantkit.plan.activations import pinned_affine
from quantkit.targets.qdq.widths import widened
from quantkit.targets.tflite.conversion import Conversion, Ending, Rule
from quantkit.targets.tflite.emitter import Held, NoForm, require
from quantkit.targets.tflite.layers import Kernel, clamp, convolve
from quantkit.targets.tflite.movement import joined
from quantkit.targets.tflite.runtimes import ARM_NN, ETHOS_U, MICRO

BINARY = {"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV", "Max": "MAXIMUM", "Min": "MINIMUM", "Pow": "POW"}
FLOAT_UNARY = ("Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Round", "Sin", "Sqrt")


def combined(state: Conversion, kind: str, a: Held, b: Held | float, ending: Ending | Affine | None = None) -> Held:
    """A binary operator. The smaller operand takes the rank and the order of the larger."""
    b = b if isinstance(b, Held) else Held.plain(state.constant(np.array(b, "float32" if a.affine else a.tensor.dtype)))
    affine = ending.affine if isinstance(ending, Ending) else ending
    a, b = _of_width(state, a, affine), _of_width(state, b, affine)
    inputs, sizes, order = state.aligned([a, b])
    require(ending is None or a.tensor.dtype == b.tensor.dtype, "its operands differ in type")
    if ending is None or not (affine or a.tensor.dtype == "float32"):
        return Held(state.emit(kind, inputs, sizes, a.tensor.dtype), order)
    options = {"potScaleInt16": False} if kind != "MUL" and a.tensor.dtype == "int16" else {}
    result = state.clamped(
        lambda result, fused: state.emit(kind, inputs, sizes, result, fusedActivationFunction=fused, **options),
        affine,
        ending.bounds if isinstance(ending, Ending) else FUSED_BOUNDS[0],
    )
    return Held(result, order)


def _of_width(state: Conversion, x: Held, result: Affine | None) -> Held:
    """A constant gets the type of the operator's result."""
    real = state.real(x).tensor.data if x.tensor.data is not None else None
    if real is None or result is None or x.tensor.dtype == result.dtype:
        return x
    return Held(state.levels(real, Affine.covering(real.min(), real.max(), result.dtype, result.bits > 8)), x.order)


def applied(state: Conversion, kind: str, x: Held, result: Affine | str = "float32", **options: Any) -> Held:
    return Held(state.emit(kind, [x.tensor], x.tensor.shape, result, **options), x.order)


def binary(state: Conversion, node: ir.Node) -> None:
    require(len(node.inputs) == 2, "it has other than two operands")
    operands = list(map(state.operand, node.inputs))
    ending = state.ending(node.outputs[0], operands, fuses=True) if is_op(node, "Add", "Sub", "Mul") else None
    a, b = operands if ending and ending.affine else map(state.real, operands)
    state.define(ending.value if ending else node.outputs[0], combined(state, BINARY[node.op_type], a, b, ending))


def squash(state: Conversion, node: ir.Node) -> None:
    """Sigmoid, Tanh or Softmax, whose integer results have a fixed scale."""
    x, ending = state.begin(node)
    result = ending.affine and pinned_affine(node, ending.affine.dtype)
    if not is_op(node, "Softmax"):
        kind = "TANH" if is_op(node, "Tanh") else "LOGISTIC"
        return state.define(ending.value, applied(state, kind, x, result or "float32"))
    x = state.with_axis_last(x, attribute(node, "axis", -1))
    # Steps that are finer than the fixed ones take 16 bits on the way.
    is_finer = result and ending.affine and ending.affine.scale < result.scale
    if x.affine and x.affine.bits == 8 and is_finer and not state.serves(ARM_NN):
        x, result = Held(state.converted(x.tensor, widened(x.affine)), x.order), pinned_affine(node, "int16")
    state.define(ending.value, applied(state, "SOFTMAX", x, result or "float32", beta=1.0))


def leaky_relu(state: Conversion, node: ir.Node) -> None:
    x, ending = state.begin(node)
    alpha = attribute(node, "alpha", 0.01)
    state.define(ending.value, applied(state, "LEAKY_RELU", x, ending.affine or "float32", alpha=alpha))


def absolute(state: Conversion, node: ir.Node) -> None:
    x, ending = state.begin(node, integer=not state.serves(ARM_NN) and state.serves(MICRO, ETHOS_U))
    state.define(ending.value, applied(state, "ABS", x, ending.affine or "float32"))


def elu(state: Conversion, node: ir.Node) -> None:
    """ELU has no alpha, and no form for 16 bits."""
    alpha = attribute(node, "alpha", 1.0)
    x, ending = state.begin(node, integer=alpha == 1 and not state.serves(ARM_NN))
    if alpha == 1 and x.tensor.dtype != "int16":
        return state.define(ending.value, applied(state, "ELU", x, ending.affine or "float32"))
    x = state.real(x)
    falling = combined(state, "SUB", applied(state, "EXP", _clipped(state, x, (-np.inf, 0))), 1.0)
    state.define(
        ending.value, combined(state, "ADD", applied(state, "RELU", x), combined(state, "MUL", falling, alpha))
    )


def clip(state: Conversion, node: ir.Node) -> None:
    """In int8, the range of a quantizer does the clamping."""
    if (bounds := clip_bounds(node)) is None:
        raise NoForm("its bounds are computed at run time")
    x, ending = state.begin(node, integer=bounds[0] <= 0 < bounds[1])
    if ending.affine is None:
        return state.define(ending.value, _clipped(state, x, bounds))
    image = x.tensor if len(x.shape) == 4 else state.view(x.tensor, (1, 1, int(np.prod(x.shape[:-1])), x.shape[-1]))

    def emit(result: Affine | str, fused: int) -> Any:
        assert isinstance(result, Affine)
        rescaled = state.converted(image, result)
        return clamp(state, rescaled, FUSED_BOUNDS[fused]) if fused else rescaled

    state.define(ending.value, Held(state.view(state.clamped(emit, ending.affine, bounds), x.tensor.shape), x.order))


def _clipped(state: Conversion, x: Held, bounds: tuple[float, float]) -> Held:
    if bounds in ((0, np.inf), (0, 6)):
        return applied(state, "RELU6" if bounds[1] == 6 else "RELU", x)
    for kind, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        x = combined(state, kind, x, bound) if np.isfinite(bound) else x
    return x


def prelu(state: Conversion, node: ir.Node) -> None:
    """XNNPACK's PRELU is fastest in float, even between quantizers. LiteRT Micro has none for 16 bits, and Arm NN's
    cannot change the scale, so there it is slope * x + (1 - slope) * Relu(x), as two taps of a depthwise filter.
    """
    x, slopes = state.operand(node.inputs[0]), state.real(state.operand(node.inputs[1]))
    array = slopes.tensor.data
    slope = per_channel(array, len(x.shape), x.shape[1]) if array is not None and len(x.shape) in (2, 3, 4) else None
    x, ending = state.begin(node, integer=slope is not None and state.serves(ARM_NN, MICRO, ETHOS_U))
    if slope is None:
        falling = combined(state, "MUL", _clipped(state, x, (-np.inf, 0)), slopes)
        return state.define(ending.value, combined(state, "ADD", applied(state, "RELU", x), falling))
    if ending.affine is None or (ending.affine.bits == 8 and not state.serves(ARM_NN)):
        image, levels = state.image(x), ending.affine and Affine.covering(slope.min(), slope.max(), "int8")
        inputs = [image, state.levels(slope.reshape(1, 1, -1), levels)]
        result = state.emit("PRELU", inputs, image.shape, ending.affine or "float32")
        return state.define(ending.value, state.from_image(result, len(x.shape)))
    image = state.image(x)
    row = state.view(image, (image.shape[0], 1, image.shape[1] * image.shape[2], len(slope)))
    both = joined(state, [row, clamp(state, row, (0, np.inf))], 1)
    kernel = Kernel.fixed(np.stack([slope, 1 - slope], axis=1)[..., None, None], both, len(slope))
    result = state.view(convolve(state, both, kernel, ending.affine), image.shape)
    state.define(ending.value, state.from_image(result, len(x.shape)))


def _softplus(state: Conversion, node: ir.Node, x: Held) -> Held:
    """Relu(x) + Log(1 + Exp(-|x|)), which cannot overflow."""
    small = applied(state, "EXP", applied(state, "NEG", applied(state, "ABS", x)))
    return combined(state, "ADD", applied(state, "RELU", x), applied(state, "LOG", combined(state, "ADD", small, 1.0)))


def _hard_sigmoid(state: Conversion, node: ir.Node, x: Held) -> Held:
    x = combined(state, "MUL", x, attribute(node, "alpha", 0.2))
    return _clipped(state, combined(state, "ADD", x, attribute(node, "beta", 0.5)), (0, 1))


FLOAT_FORMS: dict[str, Callable[[Conversion, ir.Node, Held], Held]] = {
    **dict.fromkeys(FLOAT_UNARY, lambda state, node, x: applied(state, node.op_type.upper(), x)),
    "Gelu": lambda state, node, x: applied(state, "GELU", x, approximate=attribute(node, "approximate") == "tanh"),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda state, _, x: applied(state, "HARD_SWISH", x),
    "LogSoftmax": lambda state, node, x: applied(
        state, "LOG_SOFTMAX", state.with_axis_last(x, attribute(node, "axis", -1))
    ),
    "Mish": lambda state, node, x: combined(state, "MUL", x, applied(state, "TANH", _softplus(state, node, x))),
    "Reciprocal": lambda state, _, x: combined(state, "DIV", Held.plain(state.constant(np.ones((), np.float32))), x),
    "Softplus": _softplus,
}


def in_float(state: Conversion, node: ir.Node) -> None:
    x = state.real(state.operand(node.inputs[0]))
    state.define(node.outputs[0], FLOAT_FORMS[node.op_type](state, node, x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(BINARY, binary),
    **dict.fromkeys(FLOAT_FORMS, in_float),
    **dict.fromkeys(("Sigmoid", "Softmax", "Tanh"), squash),
    **dict.fromkeys(("Clip", "Relu"), clip),
    "Abs": absolute,
    "Elu": elu,
    "LeakyRelu": leaky_relu,
    "PRelu": prelu,
}
