"""The one multiply kernel: a tile of accumulators that stays in registers, with the instruction as a parameter."""

from dataclasses import dataclass

from quantkit.engine.kernels.code.builder import I32, Builder, Value, Variable
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form

PANEL_HEADER = 64


@dataclass(frozen=True)
class Tile:
    """`rows` output positions by `vectors` vectors of output channels."""

    dot: Dot
    rows: int
    vectors: int
    form: Form
    depthwise: bool  # Each lane has its own four bytes of input, where otherwise all lanes share them.


def multiply(
    b: Builder,
    cpu: Cpu,
    tile: Tile,
    *,
    source: Value,
    source_rows: Value,
    target: Value,
    target_rows: Value,
    rows: Value,
    step_offsets: Value,
    steps: Value,
    panels: Value,
    panel_count: Value,
    panel_size: Value,
    bounds: Value,
) -> None:
    """target[target_rows[row]] = finish(bias + sum of dot(source[source_rows[row] + step_offsets[step]], weights)).

    The two offset tables stand in for im2col. A panel holds one tile's width of channels: a header of int32
    [source offset, target offset, channels], the bias, the output stage's parameters, then the weights by step.
    """
    finisher = Finisher(b, cpu, tile.form, bounds)
    row_size = tile.vectors * cpu.width
    with b.loop(panel_count) as index:
        header = panels + index * panel_size
        origin, destination, channels = source + b.offset(header, 0), target + b.offset(header, 1), b.offset(header, 2)
        bias = header + PANEL_HEADER
        weights = bias + (1 + PARAMETER_COUNTS[tile.form]) * row_size
        with b.loop(rows, tile.rows) as first:
            # A last, short tile computes its final row again in place of the missing ones.
            own = [(first + row).at_most(rows - 1) for row in range(tile.rows)]
            inputs = [origin + b.offset(source_rows, row) for row in own]
            sums = [[Variable(start) for start in _vectors(cpu, tile, bias)] for _ in own]
            with b.loop(steps) as step:
                offset = b.offset(step_offsets, step)
                _accumulate(cpu, tile, sums, [row + offset for row in inputs], weights + step * row_size)
            targets = [destination + b.offset(target_rows, row) for row in own]
            totals = [[total.value for total in row] for row in sums]
            finisher.store(totals, finisher.parameters(bias + row_size, tile.vectors), targets, channels)


def _accumulate(cpu: Cpu, tile: Tile, sums: list[list[Variable]], inputs: list[Value], weights: Value) -> None:
    loaded = _vectors(cpu, tile, weights)
    for row, address in zip(sums, inputs, strict=True):
        if tile.depthwise:
            values = _vectors(cpu, tile, address)
        else:
            values = [address.b.load(address, I32).splat(cpu.lanes)] * tile.vectors
        for total, x, w in zip(row, values, loaded, strict=True):
            total.value = tile.dot.apply(total.value, x, w)


def _vectors(cpu: Cpu, tile: Tile, address: Value) -> list[Value]:
    return [address.b.load(address + v * cpu.width, I32, cpu.lanes) for v in range(tile.vectors)]
