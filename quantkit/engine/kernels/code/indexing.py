"""Kernels that find the best values of an axis, and that follow indices. They read and write to the byte."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I32, I64, Emitter, Value, Variable

_WORST_KEY, _POSITION_BITS = -(2**63), 32


def take(
    b: Emitter,
    cpu: Cpu,
    index_size: int,
    coordinates: int,
    piece: int,
    *,
    data: Value,
    data_pitch: Value,
    indices: Value,
    indices_pitch: Value,
    sizes: Value,
    outer: Value,
    rows: Value,
    runs: Value,
    run_size: Value,
    target: Value,
) -> None:
    """A row has `runs` runs, each with its own index. They are copied in pieces of `piece` bytes."""
    with b.loop(outer) as block, b.loop(rows) as row, b.loop(runs) as run:
        index, position = indices + block * indices_pitch + (row * runs + run) * (coordinates * index_size), run * 0
        for axis in range(coordinates):
            given = b.load(index + axis * index_size, I64 if index_size == 8 else I32).to(I64)
            size = b.offset(sizes, axis)
            position = position * size + (given < 0).where(given + size, given).at_least(0).at_most(size - 1)
        source = data + block * data_pitch + (position * runs + run) * run_size
        destination = target + ((block * rows + row) * runs + run) * run_size
        with b.loop(run_size, piece) as done:
            b.store(destination + done, b.load(source + done, I8, piece))


def top_k(
    b: Emitter,
    cpu: Cpu,
    largest: bool,
    prefers_last: bool,
    single: bool,
    *,
    source: Value,
    outer: Value,
    size: Value,
    inner: Value,
    count: Value,
    heap: Value,
    target: Value,
) -> None:
    """A value and its position make one int64 key. A heap holds the best `count` keys, with the worst at its root."""
    flip = 0 if prefers_last else 2**_POSITION_BITS - 1
    with b.loop(outer) as block, b.loop(inner) as column:

        def key(position: Value) -> Value:
            bits = b.load(source + ((block * size + position) * inner + column) * 4, I32).to(I64)
            rank = (bits < 0).where((bits & 0x7FFFFFFF) * -1, bits)
            return (rank * (1 if largest else -1) << _POSITION_BITS) | (position ^ flip)

        def put(place: Value, found: Value) -> None:
            b.store(target + ((block * count + place) * inner + column) * 8, (found & (2**_POSITION_BITS - 1)) ^ flip)

        if single:
            best = Variable(b.constant(_WORST_KEY))
            with b.loop(size) as position:
                best.value = key(position).at_least(best.value)
            put(b.constant(0), best.value)
        else:
            with b.loop(count) as place:
                b.store(heap + place * 8, b.constant(_WORST_KEY))
            with b.loop(size) as position, b.when((own := key(position)) > b.load(heap, I64)):
                _replace_root(heap, count, own)
            with b.loop(count) as done:
                last = count - done - 1
                put(last, b.load(heap, I64))
                _replace_root(heap, last, b.load(heap + last * 8, I64))


def _replace_root(heap: Value, count: Value, key: Value) -> None:
    b = heap.b
    hole = Variable(b.constant(0))
    with b.leaving() as leave_unless, b.loop(_POSITION_BITS):
        left = hole.value * 2 + 1
        leave_unless(left < count)
        right = (left + 1).at_most(count - 1)
        first, second = (b.load(heap + child * 8, I64) for child in (left, right))
        leave_unless(first.at_most(second) < key)
        b.store(heap + hole.value * 8, first.at_most(second))
        hole.value = (second < first).where(right, left)
    b.store(heap + hole.value * 8, key)
