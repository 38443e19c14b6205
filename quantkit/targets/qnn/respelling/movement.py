"""Pads, and nodes with indices."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, is_op, rank
from quantkit.graph.patterns import pad_amounts
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.qnn.respelling.chain import Chain, fixed_shape


def pad(chain: Chain) -> None:
    amounts, affine, mode = pad_amounts(chain.node), chain.affine, attribute(chain.node, "mode", "constant")
    if amounts is None or affine is None or not chain.sizes:
        return
    if mode == "edge" and affine.bits == 16 and amounts.max() > 1:
        _gather_edges(chain, amounts)
    elif mode == "constant" and (_ends_innermost_axis(amounts, affine) or _outreaches_max_pool(chain.node, amounts)):
        _join_zeros(chain, amounts, affine)


def _gather_edges(chain: Chain, amounts: Array) -> None:
    """At 16 bits the NPU repeats an edge only once."""
    for axis in np.flatnonzero(amounts.any(axis=0)).tolist():
        size, padded = chain.sizes[axis]
        chain.gather(axis, np.clip(np.arange(padded) - amounts[0, axis], 0, size - 1))
    chain.finish()


def _ends_innermost_axis(amounts: Array, affine: Affine) -> bool:
    """Older chips put level 0 there, unless the start is padded too. That axis is the channels or the last one."""
    only_at_end = (amounts[0] <= 0) & (amounts[1] > 0)
    return bool(affine.zero_point and (only_at_end[1:2].any() or only_at_end[-1]))


def _outreaches_max_pool(node: ir.Node, amounts: Array) -> bool:
    """The NPU takes the Pad for the pool's own, and then has no value for a window that lies wholly in it."""
    readers = (reader for q in node.outputs[0].consumers() for dq in q.successors() for reader in dq.successors())
    pools = (reader for reader in readers if is_op(reader, "MaxPool"))
    return any((amounts[:, 2:] >= attribute(pool, "kernel_shape")).any() for pool in pools)


def _join_zeros(chain: Chain, amounts: Array, affine: Affine) -> None:
    """The zeros have another zero point than the tensor, or the compiler would make a Pad of them again."""
    other, cuts = replace(affine, zero_point=int(not affine.zero_point)), np.minimum(amounts, 0)
    shape = [size for size, _ in chain.sizes] + cuts.sum(axis=0)
    if cuts.any():
        chain.then("Pad", cuts.ravel())
    for side, axis in np.argwhere(amounts > 0).tolist():
        zeros = np.zeros([*shape[:axis], amounts[side, axis], *shape[axis + 1 :]])
        chain.join(chain.weights(zeros, other), axis, in_front=side == 0)
        shape[axis] += amounts[side, axis]
    chain.finish()


def gather(chain: Chain) -> None:
    """Between two changes of layout, indices with several axes crash the provider."""
    node = chain.node
    indices, shape, count = constant(node.inputs[1]), fixed_shape(node.outputs[0]), rank(node.inputs[0])
    if indices is not None and indices.ndim and shape and count:
        chain.gather(attribute(node, "axis", 0) % count, indices.ravel())
        (chain.then("Reshape", list(shape)) if indices.ndim > 1 else chain).finish()


def arg_extreme(chain: Chain) -> None:
    """If the axis is kept, the provider transposes the indices, and then mistakes their type."""
    node, shape = chain.node, fixed_shape(chain.node.outputs[0])
    if attribute(node, "keepdims", 1) and shape and (rank(node.inputs[0]) or 0) > 2:
        chain.then(node.op_type, **{**node.attributes, "keepdims": 0}).then("Reshape", list(shape)).finish()
