"""How much of a pruned layer's work is left, and its weights without the blocks of zeros."""

from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.plans.spans import SHARED, Span, constant
from quantkit.numerics.affine import Array

# Of 4 to 10 rows a tile, this is within a tenth of the best everywhere. More run out of registers without AVX-512.
SPARSE_ROWS = 6


class Blocks(NamedTuple):
    """The vectors of weights that are not all zero, and the step of each."""

    weights: Span
    steps: Span


def density(cpu: Cpu, weights: Array) -> float:
    """The share of the blocks of weights [group, channel, step] that are not all zero."""
    groups, channels, steps = weights.shape
    used = np.zeros((groups, round_up(channels, cpu.lanes), steps), bool)
    used[:, :channels] = weights != 0
    return float(used.reshape(-1, cpu.lanes, steps).any(1).mean())


def sparse_cost(cpu: Cpu, share: float, steps: int) -> float:
    """At most, the sparse kernel's time for this share of the blocks, where the dense one's is 1."""
    block, vector = cpu.tuning.sparse_costs
    return share * block + vector / steps


def without_zeros(cpu: Cpu, weights: Array) -> tuple[Blocks, Array]:
    """The blocks of weights [panel, step, channel], and for each panel where its vectors' blocks start and end."""
    panels, steps, width = weights.shape
    vectors = width // cpu.lanes
    blocks = weights.reshape(panels, steps, vectors, cpu.lanes).swapaxes(1, 2)
    used = blocks.any(-1)
    edges = np.concatenate([[0], used.sum(-1).cumsum()])
    kept = Blocks(constant(blocks[used], SHARED), constant(np.nonzero(used)[2].astype(np.int32), SHARED))
    return kept, edges[np.arange(panels)[:, None] * vectors + np.arange(vectors + 1)]
