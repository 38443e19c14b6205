"""What each op is like, in one table that every stage asks.

What is not stated is safe: an op that is missing here runs in float, and lets no channel factors through.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir


class Kind(Enum):
    """How an output element depends on the inputs."""

    UNARY = auto()  # On the same element of the first input. Other inputs are settings, as a Clip's bounds are.
    BROADCASTING = auto()  # On the same element of each input.
    REARRANGING = auto()  # It is a copy of an element of the first input, chosen by position alone.
    OTHER = auto()


class IntegerForm(Enum):
    """How an op runs on quantized tensors. A target or the engine may still refuse a node for its attributes."""

    NONE = auto()
    LAYER = auto()  # Multiplies by integer weights.
    ARITHMETIC = auto()  # Computes new values, and rounds them to a scale of its own.
    MOVE = auto()  # Selects, arranges or interpolates values, so that inputs and outputs can share one scale.
    TABLE = auto()  # A look-up table, where all that it reads stems from one tensor.


class Factors(Enum):
    """Where a positive factor on an input channel is found in the output, as equalization needs to know."""

    BLOCKED = auto()
    SAME_CHANNEL = auto()  # On the same channel, or for a Concat of channels on the one that it becomes.
    REARRANGED = auto()  # Wherever the channel's elements go.


class Gradient(Enum):
    """The rule by which an op passes a gradient back, when sensitivity is measured."""

    UNKNOWN = auto()
    SLOPE = auto()  # A finite difference, for a unary op without jumps.
    BINARY = auto()
    LAYER = auto()
    POOL = auto()
    MOVE = auto()
    CONCAT = auto()
    RESIZE = auto()
    SOFTMAX = auto()
    NORM = auto()
    SUM = auto()


@dataclass(frozen=True)
class Traits:
    """One row of the table."""

    kind: Kind = Kind.OTHER
    integer_form: IntegerForm = IntegerForm.NONE
    factors: Factors = Factors.BLOCKED
    gradient: Gradient = Gradient.UNKNOWN

    @property
    def elementwise(self) -> bool:
        """Whether each output element depends on the inputs at its own position alone."""
        return self.kind in (Kind.UNARY, Kind.BROADCASTING)


_CONTINUOUS = Traits(Kind.UNARY, IntegerForm.TABLE, gradient=Gradient.SLOPE)
_BROADCASTING = Traits(Kind.BROADCASTING, IntegerForm.TABLE)
_REARRANGING = Traits(Kind.REARRANGING, IntegerForm.MOVE, Factors.REARRANGED, Gradient.MOVE)
_WITHIN_CHANNELS = Traits(Kind.OTHER, IntegerForm.MOVE, Factors.SAME_CHANNEL)

_TABLE = {
    "Abs Celu Clip Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal Relu": _CONTINUOUS,
    "Selu Sigmoid Sin Softplus Softsign Sqrt Swish Tanh ThresholdedRelu": _CONTINUOUS,
    "Ceil Floor Round Shrink Sign": Traits(Kind.UNARY, IntegerForm.TABLE),
    "Add Mul": Traits(Kind.BROADCASTING, IntegerForm.ARITHMETIC, Factors.SAME_CHANNEL, Gradient.BINARY),
    "Div Pow PRelu Sub": replace(_BROADCASTING, gradient=Gradient.BINARY),
    "Max Mean Min Sum": _BROADCASTING,
    "Conv ConvTranspose Gemm MatMul": Traits(integer_form=IntegerForm.LAYER, gradient=Gradient.LAYER),
    "DepthToSpace Flatten Gather Identity Reshape Slice SpaceToDepth Split Squeeze Transpose Unsqueeze": _REARRANGING,
    "Concat": replace(_WITHIN_CHANNELS, gradient=Gradient.CONCAT),
    "Pad": replace(_WITHIN_CHANNELS, gradient=Gradient.MOVE),
    "Resize": replace(_WITHIN_CHANNELS, gradient=Gradient.RESIZE),
    "GlobalMaxPool MaxPool": replace(_WITHIN_CHANNELS, gradient=Gradient.POOL),
    "AveragePool GlobalAveragePool": Traits(Kind.OTHER, IntegerForm.ARITHMETIC, Factors.SAME_CHANNEL, Gradient.POOL),
    "Softmax": Traits(gradient=Gradient.SOFTMAX),
    "InstanceNormalization LayerNormalization": Traits(gradient=Gradient.NORM),
    "ReduceMean ReduceSum": Traits(gradient=Gradient.SUM),
}
TRAITS = {op_type: traits for op_types, traits in _TABLE.items() for op_type in op_types.split()}
_UNKNOWN = Traits()


def traits_of(node: ir.Node | None) -> Traits:
    """The row of a node's op. An op of another domain is unknown, whatever its name."""
    return _UNKNOWN if node is None or node.domain else TRAITS.get(node.op_type, _UNKNOWN)


def ops_where(test: Callable[[Traits], bool]) -> tuple[str, ...]:
    """The op types whose row passes the test."""
    return tuple(op_type for op_type, traits in TRAITS.items() if test(traits))


def is_random(node: ir.Node) -> bool:
    """Whether the same inputs may give other outputs."""
    return node.op_type.startswith(("Bernoulli", "Dropout", "Multinomial", "Random"))


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The operands that a node computes on, as against its weights, bounds, axes and sizes."""
    joins = traits_of(node).kind is Kind.BROADCASTING or node.op_type == "Concat"
    return [value for value in (node.inputs if joins else node.inputs[:1]) if value is not None]


ELEMENTWISE_OPS = ops_where(lambda traits: traits.elementwise)
LAYER_OPS = ops_where(lambda traits: traits.integer_form is IntegerForm.LAYER)
REARRANGING_OPS = ops_where(lambda traits: traits.kind is Kind.REARRANGING)
MOVING_OPS = ops_where(lambda traits: traits.integer_form is IntegerForm.MOVE)
POOL_OPS = ops_where(lambda traits: traits.gradient is Gradient.POOL)

# These change the shape alone.
RESHAPING_OPS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
REDUCING_OPS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
RECURRENT_OPS = ("GRU", "LSTM", "RNN")
# These multiply levels, and give the int32 sums.
INTEGER_LAYER_OPS = ("ConvInteger", "MatMulInteger")
# These keep the samples of a batch apart, provided that their result still has the batch as its first axis.
PER_SAMPLE_OPS = (
    *POOL_OPS,
    *RESHAPING_OPS,
    *REDUCING_OPS,
    *("ArgMax", "ArgMin", "BatchNormalization", "Concat", "Conv", "ConvTranspose", "Identity"),
    *("InstanceNormalization", "LRN", "Split", "Transpose"),
)
# These choose rows by their values, so that rounding may change which rows come out, or how many.
SELECTING_OPS = ("Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique")
# These give positions, and not values.
INDEXING_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero")
# These compare values, so that only the order of their operands counts.
DECIDING_OPS = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonMaxSuppression", "TopK")
# With these, a model converts, normalizes, crops and turns its own input.
PREPARING_OPS = ("Add", "Cast", "Div", "Gather", "Identity", "Mul", "Pad", "Reshape", "Slice", "Sub", "Transpose")
