"""What every target says of its runtime. The other stages ask a target, and never test its name."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import onnx_ir as ir

from quantkit.graph.activations import Activation
from quantkit.graph.fixing import Shapes
from quantkit.graph.layers import Layer
from quantkit.graph.normalize import NORMAL_OPSET
from quantkit.graph.record import Rounding
from quantkit.numerics.affine import Affine, LevelType
from quantkit.options.comparison import Runtime
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.activations import IntegerActivation, integer_activation, pinned_affine
from quantkit.plan.placement import Placement
from quantkit.plan.upgrades import Cost, Kind
from quantkit.plan.weights import INT8, Encoding, WeightLevels
from quantkit.targets.qdq.writer import QdqWriter


class ChannelGroup(NamedTuple):
    """A tensor that holds the `group`-th of `groups` equal groups of the channels of `source`."""

    source: str
    group: int
    groups: int


class ForeignFile(NamedTuple):
    """A model in another format than ONNX, and what its user should know."""

    suffix: str
    contents: bytes
    notes: tuple[str, ...]


class Target:
    """The defaults are those of a runtime that takes int8 everywhere. A subclass states where its own differs."""

    name: ClassVar[str]
    runtime: ClassVar[Runtime] = "onnxruntime"
    writer: ClassVar[type[QdqWriter]] = QdqWriter
    suffix: ClassVar[str] = ".onnx"
    rounding: ClassVar[Rounding] = "onnx"
    # The upgrades that the target offers, unless `cost` says otherwise for a node.
    costs: ClassVar[Mapping[Kind, Cost]] = {}
    # What doubling the peak of the activations counts as, in multiples of the model's time.
    memory_cost: ClassVar[float] = 0
    # What the layers get that 8 bits would ruin.
    fragile: ClassVar[Kind] = Kind.FLOAT
    # The widths in which a float layer may keep its weights.
    stored_bits: ClassVar[tuple[int, ...]] = ()
    # Whether the few layers that would do most of the harm stay float. If not, their channels get copies.
    floats_layers_unasked: ClassVar[bool] = True
    # The lowest opset that has the target's types.
    opset: ClassVar[int] = NORMAL_OPSET
    # Whether this machine can time the target's files.
    runs_here: ClassVar[bool] = True
    # None leaves activations in float.
    activations: ClassVar[LevelType | None] = "int8"
    # What the tensors that need more precision get. Without it, their layers stay float.
    wide_activations: ClassVar[LevelType | None] = None
    # Finer than the usual weights but slower, and so given only to the layers that gain most.
    precise_weights: ClassVar[WeightLevels] = INT8
    # Whether activations run as integer nodes too, rather than as float nodes that a runtime may turn into tables.
    all_integer: ClassVar[bool] = False
    # Ops that the runtime computes in integers, though they have no integer form in `graph/traits.py`.
    further_ops: ClassVar[tuple[str, ...]] = ()
    # Activations that the runtime has only in integers, and that are therefore rounded even before float nodes.
    never_float: ClassVar[tuple[str, ...]] = ()
    # What is integer before the first layer and after the last: nothing, what only moves values, or all that can be.
    ends: Literal["float", "moves", "integer"] = "float"
    # Whether a linear layer can take an input whose scale is computed at run time.
    scales_at_run_time: ClassVar[bool] = False
    # Whether the runtime folds the Cast and Mul behind which a float layer can keep small weights.
    folds_weights: ClassVar[bool] = True

    @property
    def rated_as(self) -> "Target":
        """The target by whose noise layers are left in float unasked."""
        return self

    def check(self, options: QuantizationOptions) -> None:
        """Raise an OptionError for options that the runtime cannot honour."""

    def check_model(self, model: ir.Model, placement: Placement, shapes: Shapes) -> None:
        """Raise a ModelError if the float model, with inputs of these shapes, could not be written."""

    def finish(self, model: ir.Model, shapes: Shapes) -> ir.Model:
        """The quantized model as it is handed over, once it has been checked on samples of any shape."""
        return model

    def notes(self, model: ir.Model, has_float_nodes: bool) -> tuple[str, ...]:
        """What the user of a finished model should know."""
        return ()

    def file(self, model: ir.Model, shapes: Shapes) -> ForeignFile | None:
        """The file for a quantized model, unless that is the model itself."""
        return None

    def refusal(self, node: ir.Node) -> str | None:
        """Why a layer has to stay float, if it does."""
        return None

    def has_kernel(self, node: ir.Node) -> bool:
        """Whether the runtime runs this node, whose op has an integer form, in integers."""
        return True

    def may_end_in_float(self, layer: Layer) -> bool:
        """Whether an integer layer can give a float result."""
        return False

    def runs_as_gate(self, activation: Activation) -> bool:
        """Whether to write the activation as `x * gate(x)` in integers."""
        return False

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        """With `all_integer`: the form of the activation that ends in this node."""
        return integer_activation(node)

    def affine(
        self, rounded: Sequence[ir.Value], covering: Affine, placement: Placement, earlier: Mapping[ir.Value, Affine]
    ) -> Affine:
        """The quantizer that these tensors share. `covering` is the finest that holds them."""
        integer = [
            v.producer() if v in placement.integer_activations or placement.comes_as_levels(v) else None
            for v in rounded
        ]
        pinned = {pinned_affine(node, covering.dtype) for node in integer}
        return (pinned.pop() if len(pinned) == 1 else None) or covering

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        """The fastest encoding of the layer's weights that the runtime computes correctly."""
        # The scales of a ConvTranspose run over the outputs of one group, so several groups would have to share them.
        shared = layer.output_axis == 1 and layer.groups > 1
        per_channel = options.symmetric_weights and options.per_channel is not False and not shared
        return Encoding(INT8, per_channel, options.symmetric_weights)

    def rewrite(self, model: ir.Model, excluded: Collection[str]) -> None:
        """Rewrite the float model before it is calibrated, in place. No new tensor may need a range."""

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        """Rewrite the calibrated float model, in place, into ops that the runtime has. Returns the new tensors."""
        return {}
