"""What every target says of its runtime. The other stages ask a target, and never test its name."""

from collections.abc import Collection
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from quantkit.graph.activations import Activation
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import LevelType
from quantkit.options.comparison import Runtime
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.weights import INT8, Encoding, WeightLevels
from quantkit.targets.qdq.writer import QdqWriter


class ChannelGroup(NamedTuple):
    """A tensor that holds the `group`-th of `groups` equal groups of the channels of `source`."""

    source: str
    group: int
    groups: int


class Target:
    """The defaults are those of a runtime that takes int8 everywhere. A subclass states where its own differs."""

    name: ClassVar[str]
    runtime: ClassVar[Runtime] = "onnxruntime"
    writer: ClassVar[type[QdqWriter]] = QdqWriter
    # None leaves activations in float.
    activations: ClassVar[LevelType | None] = "int8"
    # Finer than the usual weights but slower, and so given only to the layers that gain most.
    precise_weights: ClassVar[WeightLevels] = INT8

    @property
    def rated_as(self) -> "Target":
        """The target by whose noise layers are left in float unasked."""
        return self

    def check(self, options: QuantizationOptions) -> None:
        """Raise an OptionError for options that the runtime cannot honour."""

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

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        """The fastest encoding of the layer's weights that the runtime computes correctly."""
        # The scales of a ConvTranspose run over the outputs of one group, so several groups would have to share them.
        shared = layer.output_axis == 1 and layer.groups > 1
        per_channel = options.symmetric_weights and options.per_channel is not False and not shared
        return Encoding(INT8, per_channel, options.symmetric_weights)

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        """Rewrite the calibrated float model, in place, into ops that the runtime has. Returns the new tensors."""
        return {}
