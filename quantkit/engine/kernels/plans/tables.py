"""Table look-ups, region by region."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.tables import look_up_blocks
from quantkit.engine.kernels.code.vectors import lookup_entries
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.regions import Region, RegionPlan
from quantkit.engine.kernels.plans.rows import ChannelTables, Rows, look_up_rows, shared_table, stored_entries
from quantkit.engine.kernels.plans.sharing import once
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.plans.spans import SHARED, Span, constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Array

# A block costs much the same however few of its rows are used.
_FEWEST_BLOCK_ROWS = 6
# Fetching a channel's table takes about as long as looking up this many values in it.
_TABLE_FETCH = 96


def table_regions(table: Table, step: Step, cpu: Cpu) -> RegionPlan:
    """The calls for any region of a Table step."""
    channels = step.output.shape[3]
    source, target = Rows(readable(step.inputs[0]), channels), Rows(writable(step.output), channels)
    if table.per_channel:
        return _ByChannel(table, cpu, source, target).calls
    shared = shared_table(cpu, table)

    def calls(region: Region) -> list[Call]:
        corner = region.pixels.start, region.channels.start
        return [shared(target.at(*corner), len(region.pixels), len(region.channels), source.at(*corner))]

    return calls


class _ByChannel:
    """Blocks go to the vector kernel, and a few pixels to the scalar one."""

    def __init__(self, table: Table, cpu: Cpu, source: Rows, target: Rows) -> None:
        self.table, self.cpu, self.source, self.target = table, cpu, source, target

    def calls(self, region: Region) -> list[Call]:
        (pixels, channels), width = region, self.cpu.width
        if not self.cpu.tuning.transposes_for_tables or len(pixels) < _FEWEST_BLOCK_ROWS:
            return self._bytes(pixels, channels)

        def cost(together: int) -> int:
            return round_up(len(channels) * together, width) * (round_up(len(pixels) // together, width) + _TABLE_FETCH)

        # Where the channels do not fill their last vector, a few whole pixels make one row.
        whole = len(channels) == self.source.pitch and len(channels) % width
        together = min((count for count in (1, 2, 4, 8, 16) if count <= len(pixels)), key=cost) if whole else 1
        rows, rest = divmod(len(pixels), together)
        blocks = self._blocks(pixels.start, channels.start, rows, len(channels) * together, together)
        return [blocks, *self._bytes(pixels[-rest:], channels)] if rest else [blocks]

    def _blocks(self, pixel: int, channel: int, rows: int, columns: int, together: int) -> Call:
        pitch, filled = together * self.source.pitch, round_up(columns, self.cpu.width)
        return call(
            look_up_blocks,
            self.cpu,
            source=self.source.at(pixel, channel).span.holding((rows - 1) * pitch + filled),
            target=self.target.at(pixel, channel).span.holding((rows - 1) * pitch + columns),
            pitch=pitch,
            rows=rows,
            channels=columns,
            **once(_vector_tables, self.table, self.cpu, together).at(channel).arguments(filled + self.cpu.width),
        )

    def _bytes(self, pixels: range, channels: range) -> list[Call]:
        source, target = (rows.at(pixels.start, channels.start) for rows in (self.source, self.target))
        tables = once(_plain_tables, self.table).at(channels.start)
        return list(look_up_rows(self.cpu, target, len(pixels), len(channels), source, tables))


def _distinct(table: Table) -> tuple[Array, Array]:
    """The different rows of a table, and for each channel where its own starts among them."""
    places: dict[bytes, int] = {}
    offsets = [places.setdefault(row.tobytes(), 256 * len(places)) for row in stored_entries(table)]
    return np.frombuffer(b"".join(places), np.uint8).reshape(-1, 256), np.array(offsets, np.int32)


def _vector_tables(table: Table, cpu: Cpu, together: int) -> ChannelTables:
    offsets = np.resize(once(_distinct, table)[1], len(table.entries) * together + 2 * cpu.width)
    return ChannelTables(once(_vector_entries, table, cpu), constant(offsets, SHARED))


def _vector_entries(table: Table, cpu: Cpu) -> Span:
    return constant(lookup_entries(cpu, once(_distinct, table)[0]), SHARED)


def _plain_tables(table: Table) -> ChannelTables:
    return ChannelTables(*(constant(part, SHARED) for part in once(_distinct, table)))
