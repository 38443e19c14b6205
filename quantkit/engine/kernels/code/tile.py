"""The one multiply kernel: a tile of accumulators that stays in registers, with the instruction as a parameter."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot, add_pairs, pair_sums
from quantkit.engine.kernels.code.emitter import I8, I16, I32, Emitter, Value, Variable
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
    widens_weights: bool = False  # The instruction takes int16 weights, but they fit int8 and are stored so.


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
            first, own = start.at_most(rows - tile.rows) * 4, range(tile.rows)
            inputs = [origin + b.offset(source_rows + first, row) for row in own]
            sums = _Sums(cpu, tile, bias, inputs, ahead, prefetch_step)
            parameters = bias + tile.dot.rows * row_size
            sums.add_steps(step_offsets, steps, parameters + PARAMETER_COUNTS[tile.form] * row_size)
            targets = [destination + b.offset(target_rows + first, row) for row in own]
            finisher.store(sums.by_row(), finisher.parameters(parameters, tile.vectors), targets, channels)


class _Sums:
    """The accumulators of one tile, and the loops that fill them."""

    def __init__(self, cpu: Cpu, tile: Tile, bias: Value, inputs: list[Value], ahead: Variable, stride: Value) -> None:
        self.b, self.cpu, self.tile = bias.b, cpu, tile
        self.ahead, self.stride, self.row_size = ahead, stride, tile.vectors * cpu.width
        # For a matrix instruction, a row without a partner takes the first.
        self.inputs = inputs + inputs[: len(inputs) % tile.dot.rows]
        load, places = self.b.load_again if cpu.family == "arm" else self.b.load, range(0, self.row_size, cpu.width)
        starts = (bias + row % tile.dot.rows * self.row_size for row in range(len(self.inputs)))
        self.totals = [[Variable(load(start + at, I32, cpu.lanes)) for at in places] for start in starts]

    def by_row(self) -> Iterator[list[Value]]:
        """The sums of each row. A matrix instruction leaves two channels of two rows in each accumulator."""
        totals = [[total.value for total in row] for row in self.totals]
        if self.tile.dot.rows == 1:
            yield from totals
            return
        for row in range(0, self.tile.rows, 2):
            pairs = list(zip(totals[row], totals[row + 1], strict=True))
            # The first row then overwrites the accumulators, which are no longer needed.
            second = [low.pick((2, 3, 6, 7), high) for low, high in pairs]
            self.b.in_order(*second)
            yield from [[low.pick((0, 1, 4, 5), high) for low, high in pairs], second][: self.tile.rows - row]

    def add_steps(self, offsets: Value, steps: Value, weights: Value) -> None:
        """All steps of a panel. An instruction that sums in int16 takes as many as it can in chains."""
        if self.tile.dot.sums_in_int16:
            self._add_chains(offsets, steps, weights)
        elif self.tile.depthwise and self.tile.dot.sums_two_in_int16:
            self._add_taps(offsets, steps, weights)
        elif self.tile.depthwise or self.tile.dot.layout is None:
            self._add_singly(offsets, steps, weights)
        else:
            self._add_bursts(offsets, steps, weights)

    def _add_bursts(self, offsets: Value, bursts: Value, weights: Value) -> None:
        """Two vectors of weights at a time, while the next two are loaded, so that a core in order never waits."""
        b, dot, vectors = self.b, self.tile.dot, self.tile.vectors
        with b.loop(bursts) as burst:
            offset, own = b.offset(offsets, burst), weights + burst * (dot.burst * self.row_size)
            self._prefetch(1)
            loaded: list[Value] = []
            for step, operands in enumerate(self._operands(offset)):
                rows, first = self.totals[step % dot.rows :: dot.rows], step * vectors
                for pair in (range(v, min(v + 2, vectors)) for v in range(0, vectors, 2)):
                    while len(loaded) < min(first + pair.stop + 2, dot.burst * vectors):
                        loaded.append(b.load(own + len(loaded) * self.cpu.width, I32, self.cpu.lanes))
                    for v, (row, x) in product(pair, zip(rows, operands, strict=True)):
                        row[v].value = dot.apply(row[v].value, x, loaded[first + v])
                    b.in_order(*(row[v].value for row in rows for v in pair), *loaded[first + pair.stop :])

    def _operands(self, offset: Value) -> Iterable[Sequence[Value]]:
        """A burst's inputs as [step][row]. A matrix instruction takes two rows, for half of the channels a step."""
        if self.tile.dot.rows == 1:
            return zip(*(self.tile.dot.operands(at + offset, self.cpu.lanes) for at in self.inputs), strict=True)
        loaded = [self.b.load(address + offset, I8, 8) for address in self.inputs]
        return [[self.b.join(loaded[at : at + 2]) for at in range(0, len(loaded), 2)]] * 2

    def _add_taps(self, offsets: Value, taps: Value, weights: Value) -> None:
        """An odd number of taps, each with a byte of weights a channel. All but the first go in pairs."""
        b, size = self.b, self.tile.vectors * self.cpu.lanes
        lanes = 8 if size <= 8 else 16

        def add(own: list[Value]) -> None:
            loaded = [(b.offset(offsets, tap), b.load(weights + tap * size, I8, lanes).to(I16)) for tap in own]
            for row, address in zip(self.totals, self.inputs, strict=True):
                first, *rest = (b.load(address + offset, I8, lanes).to(I16) * w for offset, w in loaded)
                products = sum(rest, first)
                for v, total in enumerate(row):
                    total.value += products.part(4 * v, 4).to(I32)

        add([b.constant(0)])
        with b.loop(taps - 1, 2) as tap:
            add([tap + 1, tap + 2])

    def _add_chains(self, offsets: Value, steps: Value, weights: Value) -> None:
        b = self.b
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
            offset, loaded = self.b.offset(offsets, step), self._weights(weights, step)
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
        return [*self.tile.dot.operands(address, self.cpu.lanes)] * self.tile.vectors

    def _weights(self, weights: Value, step: Value) -> list[Value]:
        if not self.tile.widens_weights:
            return self._vectors(weights + step * self.row_size)
        row, count = weights + step * (self.row_size // 2), self.cpu.width // 2
        return [self.b.load(row + v * count, I8, count).to(I16).view(I32) for v in range(self.tile.vectors)]

    def _vectors(self, address: Value) -> list[Value]:
        return [self.b.load(address + v * self.cpu.width, I32, self.cpu.lanes) for v in range(self.tile.vectors)]
