"""Calls of the kernels that work on rows of bytes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code import elementwise
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.staging import gather_values
from quantkit.engine.kernels.code.tables import look_up_bytes
from quantkit.engine.kernels.code.vectors import lookup_entries
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.spans import Offsets, Span, constant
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
    if cpu.has_lookup:
        return RowMap(cpu, elementwise.look_up, entries).call
    return lambda target, rows, columns, source: look_up_rows(cpu, target, rows, columns, source, Rows(entries, 0))


def look_up_rows(cpu: Cpu, target: Rows, rows: int, columns: int, source: Rows, tables: Rows) -> Call:
    """One byte at a time, with a row of `tables` for each column."""
    return call(
        look_up_bytes,
        cpu,
        source=source.holding(rows, columns),
        source_pitch=source.pitch,
        target=target.holding(rows, columns),
        target_pitch=target.pitch,
        rows=rows,
        channels=columns,
        tables=tables.holding(columns, 256),
        table_pitch=tables.pitch,
    )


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
