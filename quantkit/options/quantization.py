"""What kind of file to write, and how hard to work for its accuracy."""

from dataclasses import dataclass
from typing import Literal

from quantkit.errors import OptionError
from quantkit.options.declare import option

Effort = Literal["fast", "default", "max"]
IoType = Literal["float32", "int8", "uint8"]


@dataclass(frozen=True)
class QuantizationOptions:
    """The encodings, the nodes that stay float, and the accuracy that the result must reach."""

    target: Literal["portable", "acl", "qnn", "litert", "ethos-u"] = option(
        "portable",
        "portable: ONNX Runtime on any CPU. acl: Arm Compute Library. qnn: Qualcomm's NPU. "
        "For .tflite files, litert: CPUs, and ethos-u: NPUs and microcontrollers.",
    )
    effort: Effort = option(
        "default", "fast: one pass over 64 samples, or --samples. default: also fit each layer. max: fit for longer."
    )
    per_channel: bool | None = option(
        None, "One weight scale for each output channel, or one for each layer. Per channel unless asymmetric."
    )
    symmetric_weights: bool = option(True, "Centre weights on zero. Asymmetric weights have one scale for each layer.")
    symmetric_activations: bool = option(False, "Centre activation ranges on zero.")
    activations: Literal["uint8", "int8", "uint16", "int16"] | None = option(
        None, "The type of all activations. The target chooses unless given; 16 bits are for qnn and ethos-u."
    )
    io_type: IoType | None = option(
        None, "The type of a .tflite file's inputs and outputs: float32 unless given, or int8 for ethos-u."
    )
    outputs: tuple[str, ...] = option(
        (), "Cut the model at these tensors, which become its outputs.", metavar="NAME,..."
    )
    shape: tuple[str, ...] = option(
        (),
        "Fix an input's shape, such as 1,3,480,640. A .tflite or qnn file otherwise takes the samples'.",
        metavar="[NAME=]N,...",
    )
    exclude: tuple[str, ...] = option((), "Leave the node of this name in float. May be repeated.", metavar="NODE")
    exclude_ops: tuple[str, ...] = option((), "Leave all nodes of this type in float. May be repeated.", metavar="OP")
    min_sqnr: float | None = option(
        None,
        "Give each part of the outputs this SQNR, by the cheapest upgrades; or fail.",
        metavar="DB",
    )
    max_drop: float | None = option(
        None,
        "Lose no more of the task metric (with labels, top-1), by the cheapest upgrades; or fail.",
        metavar="POINTS",
        minimum=0,
    )
    weights_only: bool = option(False, "Quantize only the weights. Needs no data, but is more accurate with some.")
    weight_bits: Literal[8, 4] = option(
        8, "With --weights-only: 8 for int8 per channel, 4 for int4 in blocks, which needs data."
    )

    def __post_init__(self) -> None:
        names = (name.strip() for given in self.outputs for name in given.split(","))
        object.__setattr__(self, "outputs", tuple(filter(None, names)))
        if self.per_channel and not self.symmetric_weights:
            raise OptionError(
                "Neither ONNX Runtime nor ACL has integer kernels for weights with a zero point for each channel. "
                "Leave out --per-channel or --no-symmetric-weights."
            )
        if self.weight_bits != 8 and not self.weights_only:
            raise OptionError("--weight-bits 4 needs --weights-only: no target multiplies int4 by int8.")
        if self.weight_bits != 8 and (self.per_channel is False or not self.symmetric_weights):
            raise OptionError("int4 weights are symmetric, with a scale for each block. Leave out the --no- options.")
        if self.weights_only and (self.activations or self.symmetric_activations):
            raise OptionError("--weights-only leaves activations in float. Leave out the options for activations.")

    @property
    def has_channel_scales(self) -> bool:
        """Whether weights may have a scale for each output channel."""
        return self.symmetric_weights and self.per_channel is not False

    @property
    def has_usual_activations(self) -> bool:
        """Whether the user has left the encoding of activations to the target."""
        return self.activations is None and not self.symmetric_activations

    @property
    def has_wide_activations(self) -> bool:
        """Whether the user asks for 16 bits everywhere. The target says whether those have a sign."""
        return self.activations in ("uint16", "int16")

    @property
    def has_budget(self) -> bool:
        """Whether the result must reach a stated accuracy."""
        return self.min_sqnr is not None or self.max_drop is not None
