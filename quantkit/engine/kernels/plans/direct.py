"""A scheme applied to an input, in bands that fit the cache: stage, multiply, then the followers."""

from collections.abc import Iterator, Sequence
from math import lcm, prod

import numpy as np

from quantkit.engine.kernels.plans.calls import Call, Machine, Offsets, Span, Task, readable, round_up, split, writable
from quantkit.engine.kernels.plans.lines import Lines
from quantkit.engine.kernels.plans.regions import RegionPlan, channel_shares, followed
from quantkit.engine.kernels.plans.schemes import Product, Scheme
from quantkit.engine.kernels.steps import Tensor

# A band's input and output should stay in the L2 cache, and have enough pixels to pay for fetching the weights.
BAND_BYTES = 96 * 1024
BAND_PIXELS = 384
# Threads that keep to their own rows keep their data, so they share by channel only where weights far outweigh it.
CHANNELS_A_PIXEL = 4


def pointwise_tasks(
    scheme: Scheme, x: Tensor, y: Tensor, machine: Machine, followers: Sequence[RegionPlan]
) -> Iterator[Task]:
    """A 1x1 layer whose input is the matrix itself, so the pixels of all images form one list."""
    (product,), pixels, item_size = scheme.products, prod(x.shape[:3]), scheme.dot.item_size
    depth, target_pitch = x.shape[3], y.nbytes // pixels
    size = max(BAND_PIXELS, BAND_BYTES // (depth * item_size + target_pitch))
    parts, shares = _divided(scheme, y, machine, -(-pixels // size))
    # Long bands end on whole tiles and on whole blocks of a table look-up.
    rows = product.panels[0].tile.rows
    block = lcm(rows, machine.cpu.width)
    bands = split(pixels, parts, block if pixels >= 4 * block * parts else rows)
    index = np.arange(max(map(len, bands)))
    tables = Offsets(index * depth * item_size), Offsets(product.taps[:, 2]), Offsets(index * target_pitch)
    for band in bands:
        for channels in shares:
            source, task = readable(x).at(band.start * depth), []
            if item_size > 1:
                run = Tensor((1, 1, len(band), depth), x.dtype, source.offset, x.memory)
                staging, source = Lines(machine.cpu, run, 0, 0, 0, item_size).stage(0, range(1))
                task.append(staging)
            task += _multiplied(product, channels, source, writable(y).at(band.start * target_pitch), tables, len(band))
            yield task + followed(followers, band, channels)


def windowed_tasks(
    scheme: Scheme, x: Tensor, y: Tensor, blank: int, machine: Machine, followers: Sequence[RegionPlan]
) -> Iterator[Task]:
    """Any other layer. A band is a number of periods of output rows."""
    batch, height, width, _ = y.shape
    period, target_pitch = scheme.periods[0], y.nbytes // prod(y.shape[:3])
    products = [product for product in scheme.products if product.first[0] < height and product.first[1] < width]
    lines = _lines(scheme, products, x, width, blank, machine)
    first_line = min(int(product.taps[:, 0].min()) for product in products)
    last_line = max(int(product.taps[:, 0].max()) for product in products)
    size = BAND_BYTES // (scheme.strides[0] * lines.pitch + period * width * target_pitch)
    size = max(size, -(-BAND_PIXELS // (width * period * scheme.spacing)))
    periods = -(-height // period)
    parts, shares = _divided(scheme, y, machine, batch * -(-periods // size))
    bands = split(periods, -(-parts // batch))
    tables = [
        _tables(scheme, product, lines, first_line, len(bands[0]) + 1, width, target_pitch) for product in products
    ]
    for image, band, channels in ((i, band, own) for i in range(batch) for band in bands for own in shares):
        needed = range(band[0] * scheme.strides[0] + first_line, band[-1] * scheme.strides[0] + last_line + 1)
        staging, source = lines.stage(image, needed)
        top, bottom = band.start * period, min(band.stop * period, height)
        pixels = range((image * height + top) * width, (image * height + bottom) * width)
        target, task = writable(y).at(pixels.start * target_pitch), [staging]
        for product, own in zip(products, tables, strict=True):
            if rows := len(range(top + product.first[0], bottom, period)) * _columns(scheme, product, width):
                task += _multiplied(product, channels, source, target, own, rows)
        yield task + followed(followers, pixels, channels)


def _divided(scheme: Scheme, y: Tensor, machine: Machine, bands: int) -> tuple[int, list[range]]:
    """How many bands to make, and the channel ranges."""
    panels, pixels, channels = scheme.products[0].panels, prod(y.shape[:3]), y.shape[3]
    vectors = max(pixels, 4) * channels / machine.cpu.lanes
    threads = machine.threads_for(vectors * (panels[0].steps / 2 + 3))
    if threads > 1 and bands == 1 and channels > CHANNELS_A_PIXEL * pixels:
        starts = [int(first) for own in panels for first in own.first_channels]
        return bands, channel_shares(starts, channels, threads)
    return round_up(bands, threads), [range(channels)]


def _lines(scheme: Scheme, products: Sequence[Product], x: Tensor, width: int, blank: int, machine: Machine) -> Lines:
    """Lines with margins for every tap. A step may read a run of pixels, so its byte offset counts too."""
    left, right, item_size = 0, 0, scheme.dot.item_size
    pixel_size = x.shape[3] * item_size * scheme.slots
    for product in products:
        _, columns, offsets = product.taps.T
        last = (_columns(scheme, product, width) - 1) * scheme.strides[1] + (
            columns + (offsets + 3) // pixel_size
        ).max()
        left, right = max(left, -int(columns.min())), max(right, int(last) + 1 - x.shape[2])
    return Lines(machine.cpu, x, blank, left, right, item_size, scheme.slots, scheme.top, scheme.spacing)


def _columns(scheme: Scheme, product: Product, width: int) -> int:
    return len(range(product.first[1], width, scheme.periods[1]))


def _tables(
    scheme: Scheme, product: Product, lines: Lines, first_line: int, rows: int, width: int, target_pitch: int
) -> tuple[Offsets, Offsets, Offsets]:
    """Where each output of a band reads, where each step reads from there, and where each output goes."""
    row, column = np.ogrid[:rows, : _columns(scheme, product, width)]
    sources = row * scheme.strides[0] * lines.pitch + column * scheme.strides[1] * lines.pixel_size
    steps = (product.taps + np.array([-first_line, lines.left, 0])) @ (lines.pitch, lines.pixel_size, 1)
    pixels = (product.first[0] + row * scheme.periods[0]) * width + product.first[1] + column * scheme.periods[1]
    return Offsets(sources), Offsets(steps), Offsets(pixels * target_pitch)


def _multiplied(
    product: Product, channels: range, source: Span, target: Span, tables: tuple[Offsets, Offsets, Offsets], rows: int
) -> list[Call]:
    sources, steps, targets = tables
    return [
        panels.multiply(chosen, source, sources, steps, target, targets, rows)
        for panels in product.panels
        if (chosen := panels.within(channels))
    ]
