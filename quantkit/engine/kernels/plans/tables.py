"""Table look-ups, region by region."""

from functools import cached_property
from math import gcd

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.tables import CHANNEL_BLOCK, look_up_blocks
from quantkit.engine.kernels.code.vectors import lookup_entries
from quantkit.engine.kernels.plans.calls import Call, Offsets, Span, call, constant, readable, writable
from quantkit.engine.kernels.plans.regions import Region, RegionPlan
from quantkit.engine.kernels.plans.rows import Rows, look_up_rows, shared_table, stored_entries
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.table import Table

# A block costs the same however few of its rows are used.
_FEWEST_BLOCK_ROWS = 8


def table_regions(table: Table, step: Step, cpu: Cpu) -> RegionPlan:
    """The calls for any region of a Table step."""
    channels = step.output.shape[3]
    source, target = Rows(readable(step.inputs[0]), channels), Rows(writable(step.output), channels)
    if table.per_channel:
        return _ChannelTables(table, cpu, source, target).calls
    shared = shared_table(cpu, table)

    def calls(region: Region) -> list[Call]:
        corner = region.pixels.start, region.channels.start
        return [shared(target.at(*corner), len(region.pixels), len(region.channels), source.at(*corner))]

    return calls


class _ChannelTables:
    """Whole blocks go to the vector kernel, and what is left to the scalar one."""

    def __init__(self, table: Table, cpu: Cpu, source: Rows, target: Rows) -> None:
        self.entries, self.cpu, self.source, self.target = stored_entries(table), cpu, source, target
        self.channels = len(self.entries)
        # Where the channels do not fill their last block, a few whole pixels together do.
        self.together = CHANNEL_BLOCK // gcd(self.channels, CHANNEL_BLOCK)

    def calls(self, region: Region) -> list[Call]:
        pixels, channels = region
        together = self.together if len(channels) == self.channels else 1
        rows, blocked = len(pixels) // together, len(channels) * together // CHANNEL_BLOCK * CHANNEL_BLOCK
        if rows % self.cpu.width < _FEWEST_BLOCK_ROWS:
            rows -= rows % self.cpu.width
        if not (self.cpu.has_lookup and rows and blocked):
            return [self._bytes(pixels, channels)]
        rests = (pixels[rows * together :], channels[:blocked]), (pixels, channels[blocked:])
        blocks = self._blocks(pixels.start, channels.start, rows, blocked, together * self.channels)
        return [blocks, *(self._bytes(*rest) for rest in rests if all(rest))]

    def _blocks(self, pixel: int, channel: int, rows: int, columns: int, pitch: int) -> Call:
        offsets = Offsets(np.minimum(np.arange(round_up(rows, self.cpu.width)), rows - 1) * pitch)
        return call(
            look_up_blocks,
            self.cpu,
            source=self.source.at(pixel, channel).span.holding(offsets.reach() + columns),
            target=self.target.at(pixel, channel).span.holding(offsets.reach() + columns),
            row_offsets=offsets.span,
            rows=rows,
            channels=columns,
            tables=self._vector_tables.at(channel * 256).holding(columns * 256),
        )

    def _bytes(self, pixels: range, channels: range) -> Call:
        source, target = (rows.at(pixels.start, channels.start) for rows in (self.source, self.target))
        tables = Rows(self._plain_tables, 256).at(channels.start)
        return look_up_rows(self.cpu, target, len(pixels), len(channels), source, tables)

    @cached_property
    def _vector_tables(self) -> Span:
        return constant(np.tile(lookup_entries(self.cpu, self.entries), (self.together, 1)))

    @cached_property
    def _plain_tables(self) -> Span:
        return constant(self.entries)
