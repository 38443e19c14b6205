"""A scheme applied to an input, in bands that fit the cache: stage, multiply, then the epilogue."""

import itertools
from collections.abc import Iterator, Sequence
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.plans.calls import Call, Machine, Task
from quantkit.engine.kernels.plans.grids import Grid
from quantkit.engine.kernels.plans.lines import Lines
from quantkit.engine.kernels.plans.regions import RegionPlan, epilogue_calls
from quantkit.engine.kernels.plans.schemes import Product, Scheme
from quantkit.engine.kernels.plans.sizes import ceil_div, channel_shares, round_up, split
from quantkit.engine.kernels.plans.spans import Offsets, Span, readable, writable
from quantkit.engine.kernels.steps import Tensor

# A band should have enough pixels to pay for fetching the weights.
BAND_PIXELS = 384
# Threads that keep to their own rows keep their data, so they share by channel only where weights far outweigh it.
CHANNELS_A_PIXEL = 4


class _Placed(NamedTuple):
    """A product, with where each output of a band reads, where each step reads from there, and where it goes."""

    product: Product
    sources: Grid
    steps: Offsets
    targets: Grid

    def calls(self, source: Span, target: Span, outputs: int, channels: range) -> list[Call]:
        if not outputs:
            return []
        cpu = self.product.panels[0].cpu
        sources, first, in_use = self.sources.table(cpu, outputs, after=source)
        targets, second, in_use = self.targets.table(cpu, outputs, after=in_use)
        calls = [*first, *second]
        for panels in self.product.panels:
            for expanding, ready, own in panels.expanded(chosen, in_use) if (chosen := panels.within(channels)) else ():
                calls += [*expanding, ready.multiply(own, source, sources, self.steps, target, targets, outputs)]
        return calls


def pointwise_tasks(
    scheme: Scheme, x: Tensor, y: Tensor, machine: Machine, epilogue: Sequence[RegionPlan]
) -> Iterator[Task]:
    """A 1x1 layer whose input is the matrix itself, so the pixels of all images form one list."""
    (product,), pixels, depth = scheme.products, prod(x.shape[:3]), x.pixel_size
    source_pitch, target_pitch = depth * scheme.dot.item_size, y.pixel_size
    band_size = max(BAND_PIXELS, machine.cpu.tuning.band_bytes // (source_pitch + target_pitch))
    parts, shares = _divided(scheme, y, machine, ceil_div(pixels, band_size))
    # Bands end on whole tiles, and long ones also on whole blocks of a table look-up.
    tile_rows = product.panels[0].tile.rows
    block = lcm(tile_rows, machine.cpu.width)
    bands = split(pixels, parts, block if pixels >= 4 * block * parts else tile_rows)
    placed = _Placed(product, Grid(source_pitch), product.pointwise_steps, Grid(target_pitch))
    for band, channels in itertools.product(bands, shares):
        source, task = readable(x).at(band.start * depth), []
        if scheme.dot.item_size > 1 or scheme.dot.flipped_in_staging:
            one_row = Tensor((1, 1, len(band), depth), x.dtype, source.offset, x.memory)
            lines = Lines(machine.cpu, one_row, item_size=scheme.dot.item_size, flips=scheme.dot.flipped_in_staging)
            staging, source = lines.stage(0, range(1))
            task.append(staging)
        task += placed.calls(source, writable(y).at(band.start * target_pitch), len(band), channels)
        yield task + epilogue_calls(epilogue, band, channels)


def windowed_tasks(
    scheme: Scheme, x: Tensor, y: Tensor, blank: int, machine: Machine, epilogue: Sequence[RegionPlan]
) -> Iterator[Task]:
    """Any other layer. A band is a number of periods of output rows."""
    batch, height, width, _ = y.shape
    sweep, period = _Sweep(scheme, x, y, blank, machine), scheme.periods[0]
    periods = ceil_div(height, period)
    parts, shares = _divided(scheme, y, machine, batch * ceil_div(periods, sweep.band_size()))
    bands = split(periods, ceil_div(parts, batch))
    placed = list(map(sweep.placed, sweep.products))
    for image, band, channels in itertools.product(range(batch), bands, shares):
        staging, source = sweep.lines.stage(image, sweep.lines_read(band))
        rows = range(band.start * period, min(band.stop * period, height))
        pixels = range((image * height + rows.start) * width, (image * height + rows.stop) * width)
        target, task = writable(y).at(pixels.start * sweep.target_pitch), [staging]
        for own in placed:
            outputs = len(rows[own.product.first[0] :: period]) * sweep.columns(own.product)
            task += own.calls(source, target, outputs, channels)
        yield task + epilogue_calls(epilogue, pixels, channels)


class _Sweep:
    """The geometry of a scheme on one size of image."""

    def __init__(self, scheme: Scheme, x: Tensor, y: Tensor, blank: int, machine: Machine) -> None:
        _, height, self.width, _ = y.shape
        self.scheme, self.target_pitch = scheme, y.pixel_size
        self.products = [own for own in scheme.products if own.first[0] < height and own.first[1] < self.width]
        lines, columns, _ = np.concatenate([product.taps for product in self.products]).T
        self.first_line, self.last_line = int(lines.min()), int(lines.max())
        item_size = scheme.dot.item_size
        last = max(self._last_column(product, x.pixel_size * item_size * scheme.slots) for product in self.products)
        left, right = max(0, -int(columns.min())), max(0, last + 1 - x.shape[2])
        layout = item_size, scheme.slots, scheme.top, scheme.spacing, scheme.dot.flipped_in_staging
        self.lines = Lines(machine.cpu, x, blank, left, right, *layout)

    def columns(self, product: Product) -> int:
        """How many outputs of a row the product computes."""
        return len(range(product.first[1], self.width, self.scheme.periods[1]))

    def band_size(self) -> int:
        """Periods in a band. Depthwise lines, which are spaced, take more room and have few weights to pay for."""
        pixels = self.scheme.periods[0] * self.width
        size = self.scheme.strides[0] * self.lines.pitch + pixels * self.target_pitch
        return max(self.lines.cpu.tuning.band_bytes // size, ceil_div(BAND_PIXELS, pixels * self.scheme.spacing))

    def lines_read(self, band: range) -> range:
        stride = self.scheme.strides[0]
        return range(band[0] * stride + self.first_line, band[-1] * stride + self.last_line + 1)

    def placed(self, product: Product) -> _Placed:
        """Offsets that serve every band."""
        strides, (down, across), lines = self.scheme.strides, self.scheme.periods, self.lines
        columns, pixel, (top, left) = self.columns(product), self.target_pitch, product.first
        sources = Grid(strides[1] * lines.pixel_size, columns, strides[0] * lines.pitch)
        steps = (product.taps + np.array([-self.first_line, lines.left, 0])) @ (lines.pitch, lines.pixel_size, 1)
        phase = Grid(across * pixel, columns, down * self.width * pixel, (top * self.width + left) * pixel)
        return _Placed(product, sources, Offsets(steps), Grid(pixel) if down == across == 1 else phase)

    def _last_column(self, product: Product, pixel_size: int) -> int:
        """The last input column that is read. A burst's bytes may lie some pixels past its tap's column."""
        _, columns, offsets = product.taps.T
        reached = columns + (offsets + 4 * self.scheme.dot.burst - 1) // pixel_size
        return (self.columns(product) - 1) * self.scheme.strides[1] + int(reached.max())


def _divided(scheme: Scheme, y: Tensor, machine: Machine, bands: int) -> tuple[int, list[range]]:
    """How many bands to make, and the ranges of channels, so that each thread has an equal share."""
    panels, pixels, channels = scheme.products[0].panels, prod(y.shape[:3]), y.shape[3]
    # With very few pixels, the time goes to fetching the weights.
    vectors = max(pixels, 4) * channels / machine.cpu.lanes
    threads = machine.threads_for(cycles=vectors * (panels[0].steps * scheme.dot.burst * scheme.dot.cycles + 3))
    if threads > 1 and bands == 1 and channels > CHANNELS_A_PIXEL * pixels:
        starts = [int(first) for own in panels for first in own.first_channels]
        return bands, channel_shares(starts, channels, threads)
    return round_up(bands, threads), [range(channels)]
