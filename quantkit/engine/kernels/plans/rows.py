"""Calls of the kernels that work on rows of bytes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code import elementwise
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.staging import gather_values
from quantkit.engine.kernels.code.tables import look_up_bytes, look_up_words
from quantkit.engine.kernels.code.vectors import lookup_entries
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.spans import Offsets, Span, constant, evenly
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Array


class Rows(NamedTuple):
    """Rows that start `pitch` bytes apart."""

    span: Span
    pitch: int

    def at(self, row: int, column: int = 0) -> "Rows":
        return Rows(self.span.at(row * self.pitch + column), self.pitch)

    def holding(self, rows: int, columns: int) -> Span:
        return self.span.holding((rows - 1) * self.pitch + columns)


class ChannelTables(NamedTuple):
    """Tables of 256 bytes, and for each channel in turn the int32 offset of its own. Many channels share one."""

    entries: Span
    offsets: Span

    def arguments(self, channels: int) -> dict[str, Span]:
        """For a kernel that reads this many offsets."""
        return {"tables": self.entries, "table_offsets": self.offsets.holding(4 * channels)}

    def at(self, channel: int) -> "ChannelTables":
        return ChannelTables(self.entries, self.offsets.at(4 * channel))


class RowMap(NamedTuple):
    """An operation of code/elementwise.py with its terms."""

    cpu: Cpu
    operation: Callable[..., elementwise.Mapping]
    terms: Span | int = 0

    def call(self, target: Rows, rows: int, columns: int, first: Rows, second: Rows | None = None) -> Call:
        second = second or first
        if first.pitch == second.pitch == target.pitch == columns:
            rows, columns = 1, rows * columns
        return call(
            elementwise.map_rows,
            self.cpu,
            self.operation,
            first=first.holding(rows, columns + self.cpu.width),
            first_pitch=first.pitch,
            second=second.holding(rows, columns + self.cpu.width),
            second_pitch=second.pitch,
            target=target.holding(rows, columns),
            target_pitch=target.pitch,
            rows=rows,
            columns=columns,
            terms=self.terms,
        )


def copy_rows(cpu: Cpu, target: Rows, rows: int, columns: int, source: Rows) -> Call:
    return RowMap(cpu, elementwise.copy).call(target, rows, columns, source)


def stored_entries(table: Table) -> Array:
    """A table's entries as kernels hold levels."""
    return table.entries.view(np.uint8) ^ 128 if table.entries.dtype == np.int8 else table.entries


def shared_table(cpu: Cpu, table: Table) -> Callable[[Rows, int, int, Rows], Call]:
    """Like `copy_rows`, through one table for all channels."""
    entries = constant(lookup_entries(cpu, stored_entries(table)))

    def look_up(target: Rows, rows: int, columns: int, source: Rows) -> Call:
        if cpu.has_lookup:
            return RowMap(cpu, elementwise.look_up, entries).call(target, rows, columns, source)
        (only,) = look_up_rows(cpu, target, rows, columns, source, ChannelTables(entries, evenly(0, columns).span))
        return only

    return look_up


def look_up_rows(
    cpu: Cpu, target: Rows, rows: int, columns: int, source: Rows, tables: ChannelTables
) -> Iterator[Call]:
    """By scalar loads, with a table for each column. Only Arm has the registers to take words."""
    done = 0
    for size in (16, 8, 1) if cpu.family == "arm" and rows > 1 else (1,):
        if count := (columns - done) // size * size:
            yield call(
                *((look_up_words, cpu, size) if size > 1 else (look_up_bytes, cpu)),
                source=source.at(0, done).holding(rows, count),
                source_pitch=source.pitch,
                target=target.at(0, done).holding(rows, count),
                target_pitch=target.pitch,
                rows=rows,
                channels=count,
                **tables.at(done).arguments(count),
            )
        done += count


def gather(
    cpu: Cpu, target: Span, source: Span, rows: Offsets, columns: Offsets, size: int = 1, pitch: int = 0
) -> Call:
    """target[row, column] = the `size` bytes at source[rows[row] + columns[column]]. Rows are dense unless pitched."""
    written = Rows(target, pitch or columns.count * size)
    return call(
        gather_values,
        cpu,
        size,
        source=source.holding(rows.reach() + columns.reach() + size),
        row_offsets=rows.span,
        rows=rows.count,
        column_offsets=columns.span,
        columns=columns.count,
        target=written.holding(rows.count, columns.count * size),
        pitch=written.pitch,
    )
