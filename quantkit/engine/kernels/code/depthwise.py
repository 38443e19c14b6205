"""Depthwise convolution straight from the image, with no staged copy."""

from dataclasses import dataclass

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.emitter import I8, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form
from quantkit.engine.kernels.code.staging import in_fours
from quantkit.engine.kernels.code.tile import PANEL_HEADER


@dataclass(frozen=True)
class Strip:
    """A vector of bytes: `channels` channels of one pixel in each of as many output rows as it takes to fill it."""

    dot: Dot
    form: Form
    kernel: tuple[int, ...]
    stride: int
    channels: int


def slide_depthwise(
    b: Emitter,
    cpu: Cpu,
    strip: Strip,
    *,
    source: Value,
    blank_row: Value,
    height: Value,
    width: Value,
    pitch: Value,
    top: Value,
    left: Value,
    dilation: Value,
    target: Value,
    rows: Value,
    columns: Value,
    panels: Value,
    panel_count: Value,
    bounds: Value,
) -> None:
    """`rows` by `columns` outputs, whose first window starts at (`top`, `left`). Pixels lie `pitch` bytes apart.

    Each input column is loaded once, interleaved in registers, and added to every output whose window holds it.
    A dilated layer has a stride of 1, and is one such pass for each remainder of the columns.
    A panel holds its first channel, the bias, the output stage's parameters, then weights by column and group of rows.
    """
    finisher, (tall, wide), stacked = Finisher(b, cpu, strip.form, bounds), strip.kernel, cpu.width // strip.channels
    row_size, weights_at = 4 * cpu.width, PANEL_HEADER + 4 * cpu.width * (1 + PARAMETER_COUNTS[strip.form])
    panel_size = weights_at + wide * -(-tall // 4) * row_size
    with b.loop(panel_count) as index:
        panel = panels + index * panel_size
        channel, ahead = b.offset(panel, 0), Variable(panel + panel_size)
        parameters = finisher.parameters(panel + (PANEL_HEADER + row_size), 4)
        window = _Window(cpu, strip, panel + PANEL_HEADER, panel + weights_at, blank_row)
        with b.loop(rows, stacked) as first_row, b.loop(dilation.at_most(columns)) as first_column:
            own = [(first_row + row).at_most(rows - 1) for row in range(stacked)]
            lines = [[top + row * strip.stride + dilation * tap for row in own] for tap in range(tall)]
            window.starts = [
                [_inside(y, height).where(source + y * width * pitch, blank_row) + channel for y in ys] for ys in lines
            ]
            targets = [target + (row * columns + first_column) * pitch + channel for row in own]
            end, step, start = width * pitch, dilation * pitch, (left + first_column) * pitch
            pending = [[Variable(total) for total in totals] for totals in window.warmed_up(start, step, end)]
            length, turns = (columns - first_column) * pitch, len(pending) + 1 if wide <= 3 else 1
            # After this many outputs each sum is back in the register that it began in, so none has to be moved.
            with b.leaving() as leave_unless, b.loop(length, step * turns) as first:
                b.prefetch(ahead.value.at_most(panel + 2 * panel_size))
                ahead.value += 64
                sums = [[total.value for total in totals] for totals in pending]
                for turn in range(turns):
                    done = first + step * turn
                    if turn:
                        leave_unless(done < length)
                    finished, *sums = window.advanced(sums, start + done * strip.stride, step, end)
                    sums = [[total.pinned() for total in totals] for totals in sums]
                    levels = finisher.interleaved(finished, parameters)
                    for row, address in enumerate(targets):
                        b.store(address + done, levels.part(row * strip.channels, strip.channels))
                for totals, values in zip(pending, sums, strict=True):
                    for total, value in zip(totals, values, strict=True):
                        total.value = value


class _Window:
    """The sums of the outputs that have begun, as [output][vector]. Places along a row are in bytes."""

    def __init__(self, cpu: Cpu, strip: Strip, bias: Value, weights: Value, blank_row: Value) -> None:
        self.b, self.cpu, self.strip = bias.b, cpu, strip
        self.bias, self.weights, self.blank_row = bias, weights, blank_row
        self.starts: list[list[Value]] = []  # Of the input rows, by the kernel's row and the strip's.
        # The weights of a 3x3 kernel fit in AVX-512's registers beside its sums.
        held = strip.kernel[1] if cpu.width != 32 and max(strip.kernel) <= 3 else 0
        self.held = [self._vectors(weights + step * 4 * cpu.width) for step in range(held)]

    def warmed_up(self, start: Value, step: Value, end: Value) -> list[list[Value]]:
        """After all the columns of the first window but those that `advanced` adds."""
        return self._added([], range(self.strip.kernel[1] - self.strip.stride), start, step, end)

    def advanced(self, sums: list[list[Value]], start: Value, step: Value, end: Value) -> list[list[Value]]:
        """After the last columns of the window at `start`, which complete the first of the sums."""
        return self._added(sums, range(self.strip.kernel[1])[-self.strip.stride :], start, step, end)

    def _added(self, sums: list[list[Value]], taps: range, start: Value, step: Value, end: Value) -> list[list[Value]]:
        for tap in taps:
            groups = self._column(start + step * tap, end)
            for output, column in enumerate(range(tap, -1, -self.strip.stride)):
                if output == len(sums):
                    sums.append(self._vectors(self.bias))
                for group, values in enumerate(groups):
                    own = column * len(groups) + group
                    weights = self.held[own] if self.held else self._vectors(self.weights + own * 4 * self.cpu.width)
                    sums[output] = list(map(self.strip.dot.apply, sums[output], values, weights))
        return sums

    def _column(self, place: Value, end: Value) -> list[list[Value]]:
        """For each four rows of the kernel, four vectors in which a lane has one channel's bytes."""
        b, rows = self.b, [Variable(self.b.vector([0] * self.cpu.width, I8)) for _ in self.starts]
        with b.either(_inside(place, end)) as (inside, outside):
            with inside:
                for row, starts in zip(rows, self.starts, strict=True):
                    row.value = b.join([b.load(start + place, I8, self.strip.channels) for start in starts])
            with outside:
                for row in rows:
                    row.value = b.load(self.blank_row, I8, self.cpu.width)
        loaded = [self.strip.dot.signed(row.value) for row in rows]
        return [in_fours(loaded[first : first + 4]) for first in range(0, len(loaded), 4)]

    def _vectors(self, address: Value) -> list[Value]:
        return [self.b.load(address + v * self.cpu.width, I32, self.cpu.lanes) for v in range(4)]


def _inside(place: Value, end: Value) -> Value:
    return Value(place.b, place.b.ir.icmp_unsigned("<", place.raw, end.raw))
