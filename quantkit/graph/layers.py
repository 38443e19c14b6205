"""One view of every op that has weights: groups of matrices that multiply patches of the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import (
    attribute,
    constant,
    dims,
    is_float,
    is_op,
    name_of,
    optional_input,
    rank,
    required_input,
    sole_consumer,
)
from quantkit.graph.norms import follows_norm, is_pointwise_conv
from quantkit.graph.qdq import qoperator_of
from quantkit.graph.traits import LAYER_OPS, RECURRENT_OPS
from quantkit.graph.windows import Window
from quantkit.numerics.affine import Array

_PRUNED_SHARE = 0.1


def weights_index(node: ir.Node) -> int:
    """The position of the weights among the inputs of a layer in any form."""
    return form.operands[1] if (form := qoperator_of(node)) else 1


def output_axis(node: ir.Node, weights_rank: int = 2) -> int:
    """The axis of a layer's stored weights that runs over output channels, in float, integer or QOperator form."""
    if "Conv" in node.op_type:
        return int("ConvTranspose" in node.op_type)
    return weights_rank - 1 - bool(attribute(node, "transB"))


def stored_weights(node: ir.Node) -> dict[int, Array]:
    """By position, the float32 weights of a layer or a recurrence, or the table whose rows a Gather looks up."""
    looks_up = is_op(node, "Gather") and not attribute(node, "axis", 0) and rank(node.inputs[0]) == 2
    places = (1,) if is_op(node, *LAYER_OPS) else (1, 2) if is_op(node, *RECURRENT_OPS) else (0,) if looks_up else ()
    arrays = {index: constant(node.inputs[index]) for index in places if is_float(node.inputs[index])}
    return {i: w for i, w in arrays.items() if w is not None and w.size and w.ndim > 1 and np.isfinite(w).all()}


def why_not_a_layer(node: ir.Node) -> str | None:
    """What keeps a node of one of `LAYER_OPS` from having integer weights, if anything."""
    weights, bias = constant(node.inputs[1]), optional_input(node, 2)
    if weights is None or (bias is not None and constant(bias) is None):
        return "its weights or bias are computed at run time"
    if not is_float(node.inputs[1]):
        return "it does not compute in float32"
    if weights.size == 0 or not np.isfinite(weights).all():
        return "its weights are empty or not finite"
    if weights.ndim > 4 or (is_op(node, "MatMul") and weights.ndim != 2):
        return f"no target has an integer kernel for weights of {weights.ndim} axes"
    if is_op(node, "Gemm") and (attribute(node, "transA") or not attribute(node, "transB")):
        return "its operands are transposed"
    return None


@dataclass(frozen=True)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul in normal form, with constant weights."""

    node: ir.Node

    @property
    def name(self) -> str:
        """The node's name."""
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        """The activations that are multiplied."""
        return required_input(self.node)

    @property
    def output(self) -> ir.Value:
        """The result, before any activation function."""
        return self.node.outputs[0]

    @cached_property
    def groups(self) -> int:
        """The number of independent matrices."""
        return int(attribute(self.node, "group", 1))

    @property
    def channels_last(self) -> bool:
        """Whether channels are the last axis of the input and output, and not axis 1."""
        return self.node.op_type == "MatMul"

    @cached_property
    def is_pruned(self) -> bool:
        """Whether so many weights are exactly zero that they were meant to be."""
        return bool(np.count_nonzero(self.stored) <= (1 - _PRUNED_SHARE) * self.stored.size)

    @cached_property
    def is_on_tokens(self) -> bool:
        """Whether it is a transformer's linear layer: a Gemm whose rows become tokens, or a 1x1 Conv after a norm."""
        if is_pointwise_conv(self.node):
            return follows_norm(self.input)
        reader = sole_consumer(self.output)
        shape = dims(reader.outputs[0]) or () if reader is not None and is_op(reader, "Reshape") else ()
        return is_op(self.node, "Gemm") and any(size != 1 for size in shape[2:])

    @property
    def output_axis(self) -> int:
        """The axis of the stored weights that runs over output channels."""
        return output_axis(self.node)

    @cached_property
    def stored(self) -> Array:
        """The weights as ONNX lays them out."""
        weights = constant(self.node.inputs[1])
        assert weights is not None
        return weights

    @cached_property
    def weights(self) -> Array:
        """[groups, outputs of a group, inputs of a group, taps]."""
        by_group = self.stored.reshape(self.groups, -1, self.stored.shape[1], math.prod(self.stored.shape[2:]))
        return by_group.swapaxes(1, 2) if self.output_axis else by_group

    @cached_property
    def bias(self) -> Array | None:
        """One value for each output channel. MatMul has none."""
        return constant(optional_input(self.node, 2))

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel has one input channel to itself."""
        return self.node.op_type == "Conv" and self.groups > 1 and self.weights.shape[1:3] == (1, 1)

    @property
    def is_grouped(self) -> bool:
        """Whether it has several groups, with several input channels in each."""
        return self.groups > 1 and self.weights.shape[2] > 1

    def as_stored(self, weights: Array) -> Array:
        """Weights in the order of `weights`, laid out as ONNX wants them."""
        by_group = weights.reshape(self.weights.shape)
        return (by_group.swapaxes(1, 2) if self.output_axis else by_group).reshape(self.stored.shape)

    def channel_first(self, tensor: Array) -> Array:
        """An input or output as [rows, channels, *spatial]."""
        return tensor.reshape(-1, tensor.shape[-1]) if self.channels_last else tensor

    def window(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> Window:
        """The window between channel-first tensors of these shapes."""
        return Window.of(self.node, input_shape[2:], output_shape[2:])
