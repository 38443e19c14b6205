"""The one multiply kernel: a tile of accumulators that stays in registers, with the instruction as a parameter."""

from dataclasses import dataclass

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot, add_pairs, pair_sums
from quantkit.engine.kernels.code.emitter import I16, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form

PANEL_HEADER = 64
CHAIN = 3
UNCHAINED = 1 - 2**15  # No chain starts from this, as starts are 255 apart.


@dataclass(frozen=True)
class Tile:
    """`rows` output positions by `vectors` vectors of output channels."""

    dot: Dot
    rows: int
    vectors: int
    form: Form
    depthwise: bool  # Each lane has its own four bytes of input, where otherwise all lanes share them.
    totals_in_memory: bool = False  # Leaves the registers to a chain's weights, which pays over many steps.


def multiply(
    b: Emitter,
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
    prefetch_step: Value,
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
        bias, ahead = header + PANEL_HEADER, Variable(header + panel_size)
        with b.loop(rows, tile.rows) as start:
            # The last tile overlaps the one before, so there must be rows for one whole tile.
            first = start.at_most(rows - tile.rows)
            own = [first + row for row in range(tile.rows)]
            sums = _Sums(cpu, tile, bias, [origin + b.offset(source_rows, row) for row in own], ahead, prefetch_step)
            sums.add_steps(step_offsets, steps, bias + (1 + PARAMETER_COUNTS[tile.form]) * row_size)
            targets = [destination + b.offset(target_rows, row) for row in own]
            totals = [[total.value for total in row] for row in sums.totals]
            finisher.store(totals, finisher.parameters(bias + row_size, tile.vectors), targets, channels)


class _Sums:
    """The accumulators of one tile, and the loops that fill them."""

    def __init__(self, cpu: Cpu, tile: Tile, bias: Value, inputs: list[Value], ahead: Variable, stride: Value) -> None:
        self.b, self.cpu, self.tile, self.inputs = bias.b, cpu, tile, inputs
        self.ahead, self.stride, self.row_size = ahead, stride, tile.vectors * cpu.width
        self.totals = [[Variable(start) for start in self._vectors(bias)] for _ in inputs]

    def add_steps(self, offsets: Value, steps: Value, weights: Value) -> None:
        """All steps of a panel. An instruction that sums in int16 takes as many as it can in chains."""
        b = self.b
        if not self.tile.dot.sums_in_int16:
            self._add_singly(offsets, steps, weights)
            return
        chains, record_size = steps / CHAIN, (1 + CHAIN) * self.row_size
        self._move_totals(self.tile.totals_in_memory)
        with b.when(chains > 0), b.loop(chains) as chain:
            own, record = offsets + chain * (4 * CHAIN), weights + chain * record_size
            with b.either(b.load(record, I16).differs(UNCHAINED)) as (chained, apart):
                with chained:
                    self._add_chain(own, record)
                with apart:
                    self._add_singly(own, b.constant(CHAIN), record + self.row_size)
        self._move_totals(in_memory=False)
        with b.when(chains * CHAIN < steps):
            self._add_singly(offsets + chains * (4 * CHAIN), steps - chains * CHAIN, weights + chains * record_size)

    def _move_totals(self, in_memory: bool) -> None:
        self.totals = [[Variable(total.value, in_memory) for total in row] for row in self.totals]

    def _add_singly(self, offsets: Value, steps: Value, weights: Value) -> None:
        with self.b.loop(steps) as step:
            offset, loaded = self.b.offset(offsets, step), self._vectors(weights + step * self.row_size)
            self._prefetch(1)
            for row, address in zip(self.totals, self.inputs, strict=True):
                for total, x, w in zip(row, self._values(address + offset), loaded, strict=True):
                    total.value = self.tile.dot.apply(total.value, x, w)

    def _add_chain(self, offsets: Value, record: Value) -> None:
        """Steps summed in int16 and widened once, from starting values in the record that keep them from wrapping."""
        starts, *loaded = (self._vectors(record + row * self.row_size) for row in range(1 + CHAIN))
        own = [self.b.offset(offsets, step) for step in range(CHAIN)]
        self._prefetch(CHAIN)
        for row, address in zip(self.totals, self.inputs, strict=True):
            pairs = [start.view(I16) for start in starts]
            for offset, weights in zip(own, loaded, strict=True):
                values = self._values(address + offset)
                pairs = [partial + pair_sums(x, w) for partial, x, w in zip(pairs, values, weights, strict=True)]
            for total, partial in zip(row, pairs, strict=True):
                total.value = add_pairs(total.value, partial)

    def _prefetch(self, steps: int) -> None:
        """Weights come from beyond the L2 cache, so the next panel is fetched while this one is in use.

        A tile that is one vector wide has no load to spare, and as a rule no next panel.
        """
        if not self.tile.depthwise and self.tile.rows > 1 and self.tile.vectors > 1:
            self.b.prefetch(self.ahead.value)
            self.ahead.value += self.stride * steps

    def _values(self, address: Value) -> list[Value]:
        if self.tile.depthwise:
            return self._vectors(address)
        return [self.b.load(address, I32).splat(self.cpu.lanes)] * self.tile.vectors

    def _vectors(self, address: Value) -> list[Value]:
        return [self.b.load(address + v * self.cpu.width, I32, self.cpu.lanes) for v in range(self.tile.vectors)]
