"""What the float layers compute, at a few positions of each sample: the goal that fitting aims at."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import name_of
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.quantization.layers import Layer

# Layers with this many inputs to fit get all the rows, and shallower ones fewer.
_DEEP = 256


class Excerpt(NamedTuple):
    """[rows, channels] values of an output of `shape`, their flat places in it, and each channel's sum everywhere."""

    shape: tuple[int, ...]
    places: Array
    values: Array
    total: Array


Excerpts = dict[Layer, list[Excerpt]]


def take_excerpts(
    model: ir.Model, layers: Sequence[Layer], feeds: Sequence[Feed], most_rows: int, pool: Executor
) -> Excerpts:
    """An excerpt of each layer's output for each feed."""
    session = Session(model, [name_of(layer.output) for layer in layers])
    depths = np.array([layer.weights[0, 0].size for layer in layers])
    rows = np.ceil(np.clip(depths / _DEEP, 1 / 4, 1) * most_rows / len(feeds)).astype(int).tolist()

    def excerpts(seed: int, feed: Feed) -> list[Excerpt]:
        outputs, jitter = session.run(feed), np.random.default_rng(seed).random(max(rows))
        spread = np.arange(len(jitter)) + jitter
        return [
            _excerpt(layer.channel_first(outputs[name_of(layer.output)]), spread[:count])
            for layer, count in zip(layers, rows, strict=True)
        ]

    by_feed = pool.map(excerpts, range(len(feeds)), feeds)
    return dict(zip(layers, map(list, zip(*by_feed, strict=True)), strict=True))


def _excerpt(output: Array, spread: Array) -> Excerpt:
    flat = output.reshape(*output.shape[:2], -1 if output.size else 0)
    available = len(flat) * flat.shape[2]
    places = np.arange(available) if available <= len(spread) else (spread * (available / len(spread))).astype(int)
    images, positions = np.divmod(places, max(flat.shape[2], 1))
    return Excerpt(output.shape, places, flat[images, :, positions], np.einsum("rcp->c", flat))
