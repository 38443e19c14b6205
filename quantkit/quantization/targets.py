"""What each runtime can run fast and right. A target is data: the other stages only read these fields."""

from dataclasses import dataclass, replace
from typing import Literal

from quantkit.numerics.affine import LevelType


@dataclass(frozen=True)
class WeightLevels:
    """Weights take the levels from -limit to limit. As uint8 they are stored 128 higher."""

    limit: int
    dtype: LevelType | Literal["int4"]


# x86 without VNNI adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 still fits.
SEVEN_BIT = WeightLevels(64, "int8")
# -128 is left out because one of ACL's kernels overflows on two products of -128 * -128.
INT8 = WeightLevels(127, "int8")
UINT8 = WeightLevels(127, "uint8")
INT4 = WeightLevels(7, "int4")


@dataclass(frozen=True)
class Target:
    """The encodings and fusions of one runtime."""

    # None leaves activations in float.
    activations: LevelType | None
    weights: WeightLevels
    depthwise_weights: WeightLevels
    # Slower than `weights`, and so given only to the layers that gain most.
    precise_weights: WeightLevels
    asymmetric_weights: WeightLevels
    # Ops whose weights must have a single scale.
    per_tensor_ops: frozenset[str]
    # Ops that may end in float, and whether they then need a single weight scale and a float bias.
    float_output_ops: frozenset[str]
    float_output_is_per_tensor: bool
    refused_ops: frozenset[str]
    runs_groups: bool
    # Whether a Relu or Clip merges into a layer even where the output's own range would not do the same.
    merges_any_clamp: bool
    # Whether hard-swish is faster as a depthwise Conv and a Mul in integers than as a float op.
    integer_gates: bool
    # Whether a Mul by channel factors is faster when they are repeated along a row.
    spreads_factors: bool


TARGETS = {
    "portable": Target(
        activations="uint8",
        weights=SEVEN_BIT,
        depthwise_weights=INT8,  # ONNX Runtime's depthwise kernels widen before they multiply.
        precise_weights=UINT8,
        asymmetric_weights=UINT8,
        per_tensor_ops=frozenset(),
        float_output_ops=frozenset({"Gemm", "MatMul"}),
        float_output_is_per_tensor=False,
        refused_ops=frozenset({"ConvTranspose"}),  # It would be multiplied in float anyway.
        runs_groups=True,
        merges_any_clamp=False,
        integer_gates=True,
        spreads_factors=True,
    ),
    "acl": Target(
        activations="int8",
        weights=INT8,
        depthwise_weights=INT8,
        precise_weights=INT8,
        asymmetric_weights=INT8,
        per_tensor_ops=frozenset({"Gemm", "MatMul"}),
        float_output_ops=frozenset({"Conv", "Gemm", "MatMul"}),
        float_output_is_per_tensor=True,
        refused_ops=frozenset({"ConvTranspose"}),
        runs_groups=False,
        merges_any_clamp=True,
        integer_gates=False,
        spreads_factors=False,
    ),
}

WEIGHTS_ONLY = replace(
    TARGETS["acl"], activations=None, per_tensor_ops=frozenset(), refused_ops=frozenset(), runs_groups=True
)
