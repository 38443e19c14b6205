"""Which layers Arm Compute Library itself would run. quantkit runs the others with the same arithmetic."""

from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution


def acl_refusal(layer: Convolution) -> str | None:
    """Why ACL would refuse the layer, or None if it would accept it."""
    source, target = layer.types
    weights, to_float = layer.weights, target == "float32"
    int32_bias = layer.bias is not None and layer.bias.dtype == "int32"
    refusals = {
        "it is a transposed convolution": isinstance(layer, ConvTranspose),
        "a convolution has one group, unless it is depthwise": layer.groups > 1 and layer.kind != "depthwise",
        "the output cannot be int32": target == "int32",
        "per-channel weights must be int8 with zero point 0": (weights.per_channel or weights.zero_point.size > 1)
        and (weights.dtype != "int8" or weights.zero_point.any()),
        "an int8 input needs int8 weights": source == "int8" and weights.dtype == "uint8",
        "input and output must have the same signedness": not to_float and source != target,
        "a fully connected layer cannot have per-channel weights": layer.kind == "fully connected"
        and weights.per_channel,
        f"per-tensor weights of a {layer.kind} layer must have the input's type": layer.kind != "convolution"
        and not weights.per_channel
        and weights.dtype != source,
        "release 24.11 has no float32 output": to_float and layer.rounding == "acl-24",
        "a depthwise layer has no float32 output": to_float and layer.kind == "depthwise",
        "a float32 output needs an int8 input": to_float and source != "int8",
        "a float32 output needs one weight scale": to_float and weights.per_channel,
        "a float32 output needs a float32 bias": to_float and int32_bias,
    }
    return next((reason for reason, applies in refusals.items() if applies), None)
