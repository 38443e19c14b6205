"""Reshapes, Transposes and Gathers that together only pick or shuffle channels are Gather(x, channels, axis=1).

ShuffleNet's Reshape, Transpose, Reshape is one. The chain is run on the numbers of the elements to see what it does.
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import Dims, attribute, constant, dims, producer
from quantkit.graph.patterns import permutation
from quantkit.graph.registry import Replacement, rewrite_rule
from quantkit.graph.traits import RESHAPING_OPS
from quantkit.numerics.affine import Array

_MOVES = (*RESHAPING_OPS, "Gather", "Transpose")
_LONGEST_CHAIN = 6
_LARGEST_TRIAL = 2**24


@rewrite_rule("Gather", "Reshape", "Squeeze")
def select_channels(node: ir.Node, build: Builder) -> Replacement:
    target, chain = dims(node.outputs[0]) or (), [node]
    if len(target) < 3:
        return None
    while len(chain) < _LONGEST_CHAIN and (before := producer(chain[0].inputs[0], *_MOVES)) is not None:
        chain.insert(0, before)
        source = dims(before.inputs[0]) or ()
        same_map = source[:1] == target[:1] and source[2:] == target[2:] and isinstance(source[1], int)
        if same_map and any(step.op_type == "Transpose" for step in chain):
            channels = _channels_picked(chain, source)
            return None if channels is None else build.op("Gather", before.inputs[0], channels, axis=1)
    return None


def _channels_picked(chain: list[ir.Node], source: Dims) -> Array | None:
    # Each free size stands in as a different prime, so that no two axes can be mistaken for each other.
    primes = dict(zip(dict.fromkeys(size for size in source if isinstance(size, str)), (3, 5, 7, 11, 13), strict=False))

    def trial_shape(shape: Dims) -> list[int]:
        return [size if isinstance(size, int) else primes.get(size, -1) for size in shape]

    count = math.prod(trial_shape(source))
    if not 0 < count <= _LARGEST_TRIAL:
        return None
    elements = moved = np.arange(count, dtype=np.int32).reshape(trial_shape(source))
    try:
        for step in chain:
            if step.op_type == "Transpose":
                moved = moved.transpose(permutation(step))
            elif step.op_type == "Gather" and (indices := constant(step.inputs[1])) is not None:
                moved = moved.take(indices, attribute(step, "axis", 0))
            elif step.op_type != "Gather" and (shape := dims(step.outputs[0])) is not None:
                moved = moved.reshape(trial_shape(shape))
            else:
                return None
    except (IndexError, ValueError):  # The chain holds for some sizes only.
        return None
    channels = moved.reshape(*moved.shape[:2], -1)[0, :, 0] // elements[0, 0].size % elements.shape[1]
    return channels.astype(np.int64) if np.array_equal(moved, elements[:, channels]) else None
