"""A square of bytes, as many each way as a vector holds, turned between a vector a row and a vector a column."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, Value
from quantkit.engine.kernels.code.staging import transposed
from quantkit.engine.kernels.code.vectors import store_each


class Square:
    """Rows `first` on of a matrix with `rows` rows, of which the last repeats. It is held half turned, on the stack.

    Columns come and go in sets: set `turn`, from 0 to 15, has the columns turn, turn + 16 and so on.
    """

    def __init__(self, cpu: Cpu, first: Value, rows: Value) -> None:
        self.b, self.cpu, self.first, self.rows = first.b, cpu, first, rows
        self._held = self.b.stack(cpu.width**2)

    def load(self, source: Value, pitch: Value) -> None:
        """Read a vector from each row."""
        with self.b.loop((self.rows - self.first).at_most(self.cpu.width), 16) as group:
            self._store(self._sixteen(group), transposed(self._load(self._rows(source, pitch, group))))

    def store(self, target: Value, pitch: Value, count: Value) -> None:
        """Write no more than `count` bytes to each row."""
        with self.b.loop((self.rows - self.first).at_most(self.cpu.width), 16) as group:
            store_each(self.cpu, self._rows(target, pitch, group), transposed(self._load(self._sixteen(group))), count)

    def columns(self, turn: Value) -> list[Value]:
        return _parts_transposed(self._load(self._set(turn)))

    def set_columns(self, turn: Value, columns: list[Value]) -> None:
        self._store(self._set(turn), _parts_transposed(columns))

    def _rows(self, start: Value, pitch: Value, group: Value) -> list[Value]:
        return [start + (self.first + group + row).at_most(self.rows - 1) * pitch for row in range(16)]

    def _sixteen(self, group: Value) -> list[Value]:
        return [self._held + (group + index) * self.cpu.width for index in range(16)]

    def _set(self, turn: Value) -> list[Value]:
        return [self._held + (turn + part) * self.cpu.width for part in range(0, self.cpu.width, 16)]

    def _load(self, addresses: list[Value]) -> list[Value]:
        return [self.b.load(address, I8, self.cpu.width) for address in addresses]

    def _store(self, addresses: list[Value], vectors: list[Value]) -> None:
        for address, vector in zip(addresses, vectors, strict=True):
            self.b.store(address, vector)


def _parts_transposed(vectors: list[Value]) -> list[Value]:
    """Part j of vector i as part i of vector j, where a part is 16 bytes."""
    count = len(vectors)
    evens, odds = np.arange(32 * count).reshape(count, 2, 16).swapaxes(0, 1).reshape(2, -1)
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [low.pick(half, high) for half in (evens, odds) for low, high in pairs]
    return vectors
