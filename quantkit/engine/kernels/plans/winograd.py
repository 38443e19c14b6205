"""3x3 convolution by Winograd's method: transform the input, multiply at each position, transform back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.finish import output_size
from quantkit.engine.kernels.code.tile import Tile
from quantkit.engine.kernels.code.winograd import LOST_BITS, WEIGHT_TRANSFORMS, transform_input, transform_output
from quantkit.engine.kernels.plans.calls import Call, Machine, Task, call
from quantkit.engine.kernels.plans.layouts import arranged, in_bursts
from quantkit.engine.kernels.plans.lines import Lines
from quantkit.engine.kernels.plans.output import Finish, finishes, stored
from quantkit.engine.kernels.plans.panels import Panels, described, laid_out, panel_vectors
from quantkit.engine.kernels.plans.regions import RegionPlan, epilogue_calls
from quantkit.engine.kernels.plans.schemes import folded_bias
from quantkit.engine.kernels.plans.sizes import ceil_div, channel_shares, round_up, split
from quantkit.engine.kernels.plans.spans import SHARED, Offsets, Span, constant, evenly, scratch, writable
from quantkit.engine.kernels.steps import ALIGNMENT, Tensor
from quantkit.engine.ops.convolution import Convolution
from quantkit.numerics.affine import Array

# Enough tiles to pay for fetching the weights, or more if they fit in two thirds of a band's bytes.
BAND_TILES = 24


@dataclass(frozen=True, eq=False)
class Winograd:
    """A layer's transformed weights: for each block of `width` channels, one panel a position."""

    side: int
    width: int
    position_pitch: int
    panels: Panels
    parameters: Span
    finish: Finish

    @property
    def input_pitch(self) -> int:
        """Bytes from one tile to the next. One more cache line keeps tiles out of each other's cache sets."""
        return (self.side + 2) ** 2 * self.position_pitch + ALIGNMENT

    @property
    def sum_pitch(self) -> int:
        return (self.side + 2) ** 2 * self.width * 4 + ALIGNMENT


def is_exact(layer: Convolution, side: int) -> bool:
    """Whether every sum over stored levels survives the bits that the transforms' scale takes."""
    least, greatest = layer.accumulator_range
    shift = stored(layer.input.zero_point, layer.input.dtype) * layer.weight_totals - layer.integer_bias
    return bool(max(-(least + shift).min(), (greatest + shift).max()) < 2 ** (31 - LOST_BITS[side]))


def pack_winograd(layer: Convolution, cpu: Cpu, side: int) -> Winograd:
    """Transform and pack the weights."""
    outputs, inputs = layer.weights.shape[:2]
    vectors, dot, positions = panel_vectors(cpu, outputs), in_bursts(cpu.dots[-1], inputs), (side + 2) ** 2
    width, steps = vectors * cpu.lanes, round_up(ceil_div(inputs, 2), dot.burst)
    blocks, position_pitch = ceil_div(outputs, width), round_up(2 * inputs, cpu.width)
    weights = np.zeros((blocks * width, 2 * steps, 3, 3), np.int16)
    weights[:outputs, :inputs] = layer.weights.centred()
    taps = np.ascontiguousarray(weights.reshape(blocks, width, steps, 2, 3, 3).transpose(0, 4, 5, 2, 1, 3))
    position = np.tile(np.arange(positions), blocks)
    header = np.stack([position * position_pitch, position * width * 4, np.full_like(position, width)], 1)
    # The kernel's bias stays zero, and the weights are written in place, block by block, while they are in cache.
    data = laid_out(header, [np.broadcast_to(np.int32(0), (len(header), 1 + steps, width))])
    for block, own in zip(taps, data.reshape(blocks, positions, -1), strict=True):
        by_step = _transformed(block, side).reshape(positions, steps, -1).view(np.int32)
        own[:, -steps * width :] = arranged(by_step, dot).reshape(positions, -1)
    finish = next(finish for finish, exact in finishes(layer, cpu) if exact.all())
    tile = Tile(dot, cpu.tuning.tile_rows[vectors - 1], vectors, "int32", depthwise=False)
    panels = described(cpu, tile, steps // dot.burst, data, np.arange(blocks).repeat(positions) * width, finish.bounds)
    columns = np.zeros((1 + len(finish.parameters), blocks * width), np.int32)
    columns[:, :outputs] = finish.columns(folded_bias(layer, dot, layer.weight_totals))
    parameters = constant(columns.reshape(len(columns), -1, cpu.lanes).swapaxes(0, 1), SHARED)
    return Winograd(side, width, position_pitch, panels, parameters, finish)


def winograd_tasks(
    packed: Winograd, layer: Convolution, x: Tensor, y: Tensor, machine: Machine, epilogue: Sequence[RegionPlan]
) -> Iterator[Task]:
    """A band is a number of rows of tiles."""
    batch, height, width, outputs = y.shape
    side, (top, left, _, _) = packed.side, layer.window.pads
    tile_rows, tile_columns = ceil_div(height, side), ceil_div(width, side)
    right = max(0, tile_columns * side + 2 - left - x.shape[2])
    lines = Lines(machine.cpu, x, stored(layer.input.zero_point, layer.input.dtype), left, right, top=-top)
    most = max(1, tile_rows * tile_columns // BAND_TILES)
    parts, shares = min(most, ceil_div((x.nbytes + y.nbytes) // batch, machine.cpu.tuning.band_bytes)), [range(outputs)]
    if batch * most < machine.threads:
        shares = channel_shares(range(0, outputs, packed.width), outputs, machine.threads)
    elif batch % machine.threads:
        parts = round_up(parts, machine.threads)
    chunks = cache(partial(_chunks, packed, lines, y))
    for image, band, channels in product(range(batch), split(tile_rows, parts), shares):
        rows = range(band.start * side, min(band.stop * side, height))
        pixels = range((image * height + rows.start) * width, (image * height + rows.stop) * width)
        staging, _ = lines.stage(image, range(rows.start, band.stop * side + 2))
        target = writable(y).at(pixels.start * outputs * output_size(packed.finish.form))
        calls = (call for chunk in chunks(len(rows)) for call in chunk.calls(target, channels))
        yield [staging, *calls, *epilogue_calls(epilogue, pixels, channels)]


def _chunks(packed: Winograd, lines: Lines, y: Tensor, height: int) -> list["_Chunk"]:
    """The tiles of a band of this height, in chunks whose transformed values fit the L2 cache."""
    side, (_, _, width, outputs) = packed.side, y.shape
    row, column, down, across = np.ix_(range(0, height, side), range(0, width, side), range(side), range(side))
    corners = (row * lines.pitch + column * lines.pixel_size).ravel()
    pixels = np.minimum(row + down, height - 1) * width + np.minimum(column + across, width - 1)
    places = pixels.reshape(len(corners), -1) * outputs * output_size(packed.finish.form)
    size = max(BAND_TILES, lines.cpu.tuning.band_bytes * 2 // 3 // (packed.input_pitch + packed.sum_pitch))
    staged = lines.space(round_up(height, side) + 2)
    parts = split(len(corners), max(1, len(corners) // size), packed.panels.tile.rows)
    return [_Chunk(packed, lines, staged, Offsets(corners[part]), Offsets(places[part])) for part in parts]


class _Chunk:
    """Tiles that are transformed together, then serve one block of output channels after another."""

    def __init__(self, packed: Winograd, lines: Lines, staged: Span, corners: Offsets, pixels: Offsets) -> None:
        self.packed, self.lines, self.corners, self.pixels, self.tiles = packed, lines, corners, pixels, corners.count
        self.inputs = scratch(self.tiles * packed.input_pitch, after=staged)
        self.sums = scratch(self.tiles * packed.sum_pitch, after=self.inputs)
        self.input_rows, self.sum_rows = evenly(packed.input_pitch, self.tiles), evenly(packed.sum_pitch, self.tiles)
        self.steps = evenly(4 * packed.panels.tile.dot.burst, packed.panels.steps)
        self.first_call = self._transform_input(staged, self.inputs)

    def calls(self, target: Span, channels: range) -> Iterator[Call]:
        panels = self.packed.panels
        yield self.first_call
        for first in channels[:: self.packed.width]:
            block = range(first, min(first + self.packed.width, channels.stop))
            chosen = panels.within(block)
            yield panels.multiply(
                chosen, self.inputs, self.input_rows, self.steps, self.sums, self.sum_rows, self.tiles
            )
            yield self._transform_output(self.sums, target, block)

    def _transform_input(self, staged: Span, inputs: Span) -> Call:
        lines, side = self.lines, self.packed.side
        patch = (side + 1) * lines.pitch + (side + 2) * lines.pixel_size + lines.cpu.width
        return call(
            transform_input,
            lines.cpu,
            side,
            source=staged.holding(self.corners.reach() + patch),
            tile_offsets=self.corners.span,
            tiles=self.tiles,
            line_pitch=lines.pitch,
            channels=lines.pixel_size,
            target=inputs.holding(self.tiles * self.packed.input_pitch),
            position_pitch=self.packed.position_pitch,
            tile_pitch=self.packed.input_pitch,
        )

    def _transform_output(self, sums: Span, target: Span, block: range) -> Call:
        packed, finish = self.packed, self.packed.finish
        item_size, channel_size = output_size(finish.form), 4 * (1 + len(finish.parameters))
        return call(
            transform_output,
            self.lines.cpu,
            packed.side,
            packed.panels.tile.vectors,
            finish.form,
            source=sums.holding(self.tiles * packed.sum_pitch),
            tile_pitch=packed.sum_pitch,
            tiles=self.tiles,
            target=target.at(block.start * item_size).holding(self.pixels.reach() + len(block) * item_size),
            pixel_offsets=self.pixels.span,
            channels=len(block),
            parameters=packed.parameters.at(block.start * channel_size).holding(packed.width * channel_size),
            bounds=finish.bounds,
        )


def _transformed(taps: Array, side: int) -> Array:
    """G w G-transpose over the first two axes. The largest result, 49 * 255, fits int16."""
    matrix = np.array(WEIGHT_TRANSFORMS[side], np.int16)
    return np.asarray(np.einsum("jx,ix...->ij...", matrix, np.einsum("iy,yx...->ix...", matrix, taps)), order="C")
