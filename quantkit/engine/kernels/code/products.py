"""Kernels for the product of two activations, whose right side has to be packed on every run. Pitches are in bytes."""

from collections.abc import Iterator
from dataclasses import replace

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import first_lanes, store_first, widened


def multiply_matrices(
    b: Emitter,
    cpu: Cpu,
    dot: Dot,
    in_integers: bool,
    tile_rows: int,
    vectors: int,
    *,
    left: Value,
    left_pitch: Value,
    panel: Value,
    panel_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    steps: Value,
    size: Value,
    row_terms: Value,
    scale: Value,
) -> None:
    """At least `tile_rows` rows times a panel, which gives `size` bytes of float32 a row.

    The panel has `vectors` whole vectors for each step. Integer sums start at one more such row behind them, plus
    their row's term, and are scaled at the end.
    """
    lanes = cpu.lanes

    def panel_row(step: Value, part: range = range(vectors)) -> list[Value]:
        return [b.load(panel + step * panel_pitch + v * cpu.width, I32, lanes) for v in part]

    def operands(source: Value, step: Value, dot: Dot) -> Iterator[Value]:
        if dot.depth == 4:
            yield from dot.operands(source + step * 4, lanes)
        else:
            yield b.load(source + step * 2, I16).splat(lanes).view(I8).part(0, 2 * lanes).to(I16, False).view(I32)

    def add(sums: list[list[Variable]], sources: list[Value], first: Value, count: Value, dot: Dot) -> None:
        with b.loop(count, dot.burst) as done:
            inputs = [operands(source, first + done, dot) for source in sources]
            # A burst's inputs stay in registers, which leaves room for two vectors of weights.
            together = 2 if dot.burst > 1 else vectors
            for step in range(dot.burst):
                values = list(map(next, inputs))
                for part in (range(v, min(v + together, vectors)) for v in range(0, vectors, together)):
                    weights = panel_row(first + done + step, part)
                    for totals, x in zip(sums, values, strict=True):
                        for v, weight in zip(part, weights, strict=True):
                            totals[v].value = dot.apply(totals[v].value, x, weight)
                    if dot.burst > 1:
                        b.in_order(*(totals[v].value for totals in sums for v in part))

    with b.loop(rows, tile_rows) as start:
        # The last tile overlaps the one before.
        own = [start.at_most(rows - tile_rows) + row for row in range(tile_rows)]
        sources = [left + row * left_pitch for row in own]
        if in_integers:
            sums = [[Variable(x + b.load(row_terms + row * 4, I32)) for x in panel_row(steps)] for row in own]
        else:
            sums = [[Variable(b.constant(0, I32).splat(lanes)) for _ in range(vectors)] for _ in own]
        if (burst := max(dot.bursts)) == 1:
            add(sums, sources, b.constant(0), steps, dot)
        else:
            with b.when(steps >= burst):
                add(sums, sources, b.constant(0), steps & -burst, replace(dot, burst=burst))
            with b.when((steps & (burst - 1)) > 0):
                add(sums, sources, steps & -burst, steps & (burst - 1), dot)
        for totals, row in zip(sums, own, strict=True):
            *whole, last = (
                total.value.to(F32) * b.load(scale, F32) if in_integers else total.value for total in totals
            )
            destination, done = target + row * target_pitch, len(whole) * cpu.width
            for v, values in enumerate(whole):
                b.store(destination + v * cpu.width, values)
            store_first(cpu, destination + done, last, size - done)


def pack_levels(
    b: Emitter,
    cpu: Cpu,
    dot: Dot,
    *,
    source: Value,
    pitch: Value,
    depth: Value,
    size: Value,
    panel: Value,
    terms: Value,
) -> None:
    """Rows of stored levels, less 128, as a panel with `size` bytes a step. Rows past `depth` count as zeros.

    Terms: what each column's sum is multiplied by, and what is added to it, to give the row that the sums start at.
    """
    bits, steps = 32 // dot.depth, (depth + (dot.depth - 1)) / dot.depth
    with b.loop(size, cpu.width) as column:
        total = Variable(b.constant(0, I32).splat(cpu.lanes))
        with b.loop(steps) as step:
            packed = total.value.like(0)
            for index in range(dot.depth):
                row = step * dot.depth + index
                (levels,) = widened(b, cpu, source + row.at_most(depth - 1) * pitch + (column >> 2), 1)
                levels = (row < depth).where(levels - 128, 0)
                total.value += levels
                packed |= (levels & (2**bits - 1)) << (index * bits)
            b.store(panel + step * size + column, packed)
        b.store(panel + steps * size + column, total.value * b.load(terms, I32) + b.load(terms + 4, I32))


def sum_rows(b: Emitter, cpu: Cpu, *, source: Value, rows: Value, depth: Value, target: Value, factor: Value) -> None:
    """The sum of each row's stored levels, times a factor, as int32."""
    with b.loop(rows) as row:
        total = Variable(b.constant(0, I32).splat(cpu.lanes))
        with b.loop(depth, cpu.width) as done:
            levels = first_lanes(depth - done, cpu.width).where(b.load(source + row * depth + done, I8, cpu.width), 0)
            pairs = (levels.view(I32) & 0x00FF00FF) + ((levels.view(I32) >> 8) & 0x00FF00FF)
            total.value += (pairs & 0xFFFF) + (pairs >> 16)
        summed = b.call(f"llvm.vector.reduce.add.v{cpu.lanes}i32", I32, total.value)
        b.store(target + row * 4, summed * factor.to(I32))
