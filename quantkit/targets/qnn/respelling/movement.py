"""Pads, and nodes with indices."""

import numpy as np

from quantkit.graph.edit import attribute, constant, rank
from quantkit.graph.patterns import pad_amounts
from quantkit.targets.qnn.respelling.chain import Chain, fixed_shape


def pad(chain: Chain) -> None:
    amounts, affine, mode = pad_amounts(chain.node), chain.affine, attribute(chain.node, "mode", "constant")
    if amounts is None or affine is None or not chain.sizes:
        return
    if mode == "edge" and affine.bits == 16 and amounts.max() > 1:
        # At 16 bits it repeats an edge only once.
        for axis in np.flatnonzero(amounts.any(axis=0)).tolist():
            size, padded = chain.sizes[axis]
            chain.gather(axis, np.clip(np.arange(padded) - amounts[0, axis], 0, size - 1))
        return chain.finish()
    # Older chips fill the end of the innermost axis with level 0, unless its start is padded too. The provider may
    # put either the channels or the last axis there.
    count = len(chain.sizes)
    axes = [axis for axis in sorted({min(1, count - 1), count - 1}) if amounts[0, axis] <= 0 < amounts[1, axis]]
    if mode == "constant" and affine.zero_point and axes:
        rest = amounts.copy()
        rest[1, axes] = 0
        shape = [size for size, _ in chain.sizes] + rest.sum(axis=0)
        if rest.any():
            chain.then("Pad", rest.ravel())
        for axis in axes:
            zeros = np.zeros([*shape[:axis], amounts[1, axis], *shape[axis + 1 :]])
            chain.then("Concat", chain.weights(zeros, affine), axis=axis)
            shape[axis] += amounts[1, axis]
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
