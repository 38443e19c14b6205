"""Weights in the order and width in which each instruction takes them."""

from dataclasses import replace

import numpy as np

from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.tile import CHAIN, Tile
from quantkit.engine.kernels.plans.saturation import chained
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up
from quantkit.numerics.affine import Array


def in_bursts(dot: Dot, run: int, padded: bool = True) -> Dot:
    """The instruction with the burst that suits runs of this many items: a long one, unless it needs much padding."""
    steps, load = ceil_div(run, dot.depth), 0.25 if dot.flips_in_registers else 0.06
    bursts = [burst for burst in dot.bursts if padded or steps % burst == 0]
    return replace(dot, burst=min(bursts, key=lambda burst: ceil_div(steps, burst) * (burst + load)))


def in_steps(weights: Array, dot: Dot) -> Array:
    """Weights [..., run] as int32 [..., step], each holding what one lane of the instruction takes."""
    *others, run = weights.shape
    padded = np.zeros((*others, round_up(run, dot.depth * dot.burst)), f"i{dot.item_size}")
    padded[..., :run] = weights
    return padded.view(np.int32)


def for_tile(tile: Tile, bias: Array, weights: Array) -> tuple[Tile, Array, Array]:
    """A bias [panel, 1, channel] and weights [panel, step, channel] as `multiply` reads them, and its tile for that."""
    dot, (panels, steps, width) = tile.dot, weights.shape
    if dot.sums_in_int16 and steps >= CHAIN:
        return replace(tile, totals_in_memory=steps >= 6 * CHAIN), *chained(bias, weights)
    if dot.item_size == 2 and dot.layout is None and (narrow := _as_bytes(weights)) is not None:
        return replace(tile, widens_weights=True), bias, narrow
    if tile.depthwise:
        return tile, bias, _by_tap(weights) if dot.sums_two_in_int16 else weights
    if dot.rows == 2:
        # Each accumulator starts from two channels' bias, once for each of its rows.
        bias = bias.reshape(panels, -1, 2, 2).swapaxes(1, 2)[..., [0, 1, 0, 1]].reshape(panels, 2, width)
    return tile, bias, arranged(weights, dot)


def arranged(weights: Array, dot: Dot) -> Array:
    """Weights [panel, step, channel] of a dense tile in the order of the instruction's layout."""
    if dot.layout is None:
        return weights
    (panels, _, width), (channels, inputs) = weights.shape, dot.places()
    items = np.ascontiguousarray(weights).view(f"i{dot.item_size}").reshape(panels, -1, dot.burst * width * dot.depth)
    steps, within = np.divmod(inputs[:, None], dot.depth)
    order = (steps * width + np.arange(0, width, 4)[:, None] + channels[:, None]) * dot.depth + within
    return np.asarray(items.take(order.ravel(), 2)).view(np.int32).reshape(weights.shape)


def _as_bytes(weights: Array) -> Array | None:
    """Weights [panel, step, channel] that are pairs of int16 at half their size, if they fit int8."""
    items = np.ascontiguousarray(weights).view(np.int16)
    narrow = items.astype(np.int8)
    return narrow.view(np.int32) if np.array_equal(narrow, items) else None


def _by_tap(weights: Array) -> Array:
    """Weights [panel, step, channel] with each of a step's four bytes in a row of its own."""
    by_byte = np.ascontiguousarray(weights).view(np.int8).reshape(*weights.shape, 4)
    return np.ascontiguousarray(by_byte.swapaxes(2, 3)).view(np.int32).reshape(weights.shape)
