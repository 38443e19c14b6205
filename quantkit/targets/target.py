"""What every target says of its runtime. The other stages ask a target, and never test its name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import onnx_ir as ir

from quantkit.graph.activations import Activation
from quantkit.graph.edit import attribute, constant, is_op, optional_input, rank
from quantkit.graph.fixing import Shapes
from quantkit.graph.layers import Layer
from quantkit.graph.normalize import NORMAL_OPSET
from quantkit.graph.record import Rounding
from quantkit.graph.traits import IntegerForm, traits_of
from quantkit.numerics.affine import Affine, LevelType
from quantkit.options.comparison import Runtime
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.activations import IntegerActivation, integer_activation, pinned_affine
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.plan.weights import INT8, Encoding, WeightLevels
from quantkit.targets.file import File
from quantkit.targets.qdq.writer import QdqWriter

_ROLES = {IntegerForm.ARITHMETIC: Role.ARITHMETIC, IntegerForm.MOVE: Role.MOVE}


class ChannelGroup(NamedTuple):
    """A tensor that holds the `group`-th of `groups` equal groups of the channels of `source`."""

    source: str
    group: int
    groups: int


class Target:
    """The defaults are those of a runtime that takes int8 everywhere. A subclass states where its own differs."""

    name: ClassVar[str]

    # The file, and what runs it.
    suffix: ClassVar[str] = ".onnx"
    runtime: ClassVar[Runtime] = "onnxruntime"
    rounding: ClassVar[Rounding] = "onnx"
    writer: ClassVar[type[QdqWriter]] = QdqWriter
    # The lowest opset that has the target's types.
    opset: ClassVar[int] = NORMAL_OPSET
    # Whether a file holds the model for one shape of each input.
    fixes_shapes: ClassVar[bool] = False

    # What runs in integers. None leaves activations in float.
    activations: ClassVar[LevelType | None] = "int8"
    # Whether activations run as integer nodes too, rather than as float nodes that a runtime may turn into tables.
    all_integer: ClassVar[bool] = False
    # Activations that the runtime has only in integers, and that are therefore rounded even before float nodes.
    never_float: ClassVar[tuple[str, ...]] = ()
    # What is integer before the first layer and after the last: nothing, what only moves values, or all that can be.
    ends: Literal["float", "moves", "integer"] = "float"

    # The upgrades that the target offers, unless `cost` says otherwise for a node.
    costs: ClassVar[Mapping[Kind, Cost]] = {}
    # Those of them that are taken only for a budget, or for a model that is broken without.
    last_resorts: ClassVar[tuple[Kind, ...]] = ()
    # What doubling the peak of the activations counts as, in multiples of the model's time.
    memory_cost: float = 0
    # What the layers get that 8 bits would ruin.
    fragile: ClassVar[Kind] = Kind.FLOAT
    precise_weights: ClassVar[WeightLevels] = INT8
    wide_activations: ClassVar[LevelType | None] = None
    # The widths in which a float node may keep its weights.
    stored_bits: ClassVar[tuple[int, ...]] = ()

    def check(self, options: QuantizationOptions) -> None:
        """Raise an OptionError for options that the runtime cannot honour."""

    def for_model(self, place: Callable[["Target"], Placement]) -> "Target":
        """The target to use, where that depends on how targets would place the model."""
        return self

    def if_broken(self) -> "Target | None":
        """The target to start again with if the first file is broken, where the user has left the choice open."""
        return None

    def check_model(self, model: ir.Model, placement: Placement, shapes: Shapes) -> None:
        """Raise a ModelError if the float model, with inputs of these shapes, could not be written."""

    def rewrite(self, model: ir.Model, excluded: Collection[str]) -> None:
        """Rewrite the float model before it is calibrated, in place. No new tensor may need a range."""

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        """Rewrite the calibrated float model, in place, into ops that the runtime has. Returns the new tensors."""
        return {}

    def file(self, model: ir.Model, shapes: Shapes) -> File:
        """The file for a quantized model whose inputs have these shapes. The model stays as it is."""
        return File.of(model)

    def refusal(self, node: ir.Node) -> str | None:
        """Why a layer has to stay float, if it does."""
        return None

    def role(self, node: ir.Node) -> Role | None:
        """How a node that is neither a layer nor an activation runs in integers, if it can."""
        if is_op(node, "Concat") and attribute(node, "axis") not in (1, 1 - (rank(node.outputs[0]) or 0)):
            return Role.ARITHMETIC
        if is_op(node, "MaxPool") and len(node.outputs) > 1:
            return None
        if is_op(node, "Resize") and (attribute(node, "mode") == "cubic" or attribute(node, "extrapolation_value")):
            return None
        if is_op(node, "Pad") and (fill := optional_input(node, 2)) is not None:
            return Role.MOVE if (array := constant(fill)) is not None and not array.any() else None
        return _ROLES.get(traits_of(node).integer_form)

    def ends_in_float(self, layer: Layer, is_last: bool) -> bool:
        """Whether an integer layer gives a float result. No other layer follows one that `is_last`."""
        return False

    def narrow_operand(self, node: ir.Node, index: int) -> bool:
        """Whether this input of an integer node must have 8 bits, whatever the others have."""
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
        return Encoding(INT8, options.has_channel_scales and not shared, options.symmetric_weights)

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        """What an upgrade costs at an integer node, or None if the runtime does not have it there."""
        return self.costs.get(kind)
