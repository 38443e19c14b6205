"""Weights packed for the multiply kernel, and its calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.finish import output_size
from quantkit.engine.kernels.code.floats import expand_panels
from quantkit.engine.kernels.code.sparse import multiply_sparse
from quantkit.engine.kernels.code.tile import PANEL_HEADER, Tile, multiply
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.layouts import arranged, for_tile
from quantkit.engine.kernels.plans.output import Finish
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.plans.spans import Offsets, Span, adopted, scratch
from quantkit.engine.kernels.plans.sparsity import SPARSE_ROWS, Blocks, without_zeros
from quantkit.engine.kernels.steps import allocate
from quantkit.numerics.affine import Array

_EXPANDED_BYTES = 64 * 1024


class StoredLevels(NamedTuple):
    """How float panels are held as integers, in `size` bytes each. `expand_panels` explains the rest."""

    size: int
    level_size: int
    steps_first: bool
    step_scales: Span


@dataclass(frozen=True, eq=False)
class Panels:
    """Panels of one width, in rising order of their first channels."""

    cpu: Cpu
    tile: Tile
    steps: int
    data: Span
    size: int
    first_channels: Array
    source_reach: Array
    target_reach: Array
    bounds: Span
    blocks: Blocks | None = None  # Where the weights are, if they are sparse.
    stored: StoredLevels | None = None

    def within(self, channels: range) -> range:
        """The panels that start in these channels."""
        return range(*self.first_channels.searchsorted((channels.start, channels.stop)).tolist())

    def expanded(self, chosen: range, after: Span) -> Iterator[tuple[list[Call], "Panels", range]]:
        """The chosen panels as `multiply` takes them, a few at a time, each with the calls that put them in scratch."""
        if not (stored := self.stored):
            yield [], self, chosen
            return
        steps = self.steps * self.tile.dot.burst
        for own in split(len(chosen), ceil_div(len(chosen), max(_EXPANDED_BYTES // self.size, 1))):
            first, target = chosen.start + own.start, scratch(len(own) * self.size, after)
            source = self.data.at(first * stored.size).holding(len(own) * stored.size)
            expanding = call(
                expand_panels,
                self.cpu,
                self.tile.vectors,
                stored.level_size,
                stored.steps_first,
                source=source,
                panel_count=len(own),
                step_scales=stored.step_scales.holding(4 * steps),
                steps=steps,
                target=target,
            )
            reads, writes = self.source_reach[first:], self.target_reach[first:]
            yield [expanding], replace(self, data=target, source_reach=reads, target_reach=writes), range(len(own))

    def multiply(
        self,
        chosen: range,
        source: Span,
        source_rows: Offsets,
        step_offsets: Offsets,
        target: Span,
        target_rows: Offsets,
        rows: int,
    ) -> Call:
        """A call that applies the chosen panels to the first `rows` rows."""
        last, height = chosen[-1], tile_rows(self.tile.rows, rows, self.tile.dot.rows)
        source.holding(source_rows.reach(rows) + step_offsets.reach(self.steps) + int(self.source_reach[last]))
        return call(
            multiply if self.blocks is None else multiply_sparse,
            self.cpu,
            _with_rows(self.tile, height),
            source=source,
            source_rows=source_rows.span,
            target=target.holding(target_rows.reach(rows) + int(self.target_reach[last])),
            target_rows=target_rows.span,
            rows=rows,
            step_offsets=step_offsets.span,
            steps=self.steps,
            panels=self.data.at(chosen.start * self.size).holding(len(chosen) * self.size),
            panel_count=len(chosen),
            panel_size=self.size,
            prefetch_step=ceil_div(self.size, self.steps * ceil_div(rows, height)),
            bounds=self.bounds,
            **({"blocks": self.blocks.weights, "block_steps": self.blocks.steps} if self.blocks else {}),
        )


@cache
def _with_rows(tile: Tile, rows: int) -> Tile:
    return replace(tile, rows=rows)


@lru_cache(maxsize=4096)
def tile_rows(most: int, rows: int, multiple: int = 1) -> int:
    """The tile height. Each is a kernel to compile, so there are few: a lower one only where it saves real work."""
    heights = [height for height in range(most, max(most - 3, 3), -multiple) if height <= rows]
    return min(heights, key=lambda height: round_up(rows, height) * 1.03 ** (most - height), default=1)


def panel_vectors(cpu: Cpu, channels: int) -> int:
    """The width of a layer's panels: the widest, unless one a little narrower leaves no remainder."""
    needed, widest = ceil_div(channels, cpu.lanes), len(cpu.tuning.tile_rows)
    return min(needed, widest - 1 if widest > 2 and needed % widest and not needed % (widest - 1) else widest)


def pack(
    cpu: Cpu,
    dot: Dot,
    weights: Array,
    bias: Array,
    finishes: Sequence[tuple[Finish, Array]],
    origins: Array,
    depthwise: bool = False,
    sparse: bool = False,
    taps: int = 0,
) -> list[Panels]:
    """Weights [group, channel, step] as panels, sorted by their width and by the fastest finish that suits them.

    `origins` [group, channel] is where the input of a panel that starts at that channel lies, in bytes.
    The finishes repeat if the weights have several pixels' channels side by side. `taps` is given where a step holds
    four of them, which the kernel counts one by one.
    """
    groups, channels, steps = weights.shape
    packed, indices = [], np.arange(groups * channels).reshape(groups, channels)
    for firsts, width in _panel_starts(cpu, channels):
        # A last, short panel repeats its last channel in the lanes that are never stored.
        members = indices[:, np.minimum(firsts[:, None] + np.arange(width), channels - 1)].reshape(-1, width)
        forms = np.argmax([exact.take(members, mode="wrap").all(1) for _, exact in finishes], 0)
        for form in np.unique(forms):
            own, finish = members[forms == form], finishes[form][0]
            first = own[:, 0]
            header = np.stack([origins.ravel()[first], first * output_size(finish.form), own[:, -1] + 1 - first], 1)
            parts = [values[own][:, None] for values in finish.columns(bias)]
            by_step, blocks, vectors = weights.reshape(-1, steps)[own].swapaxes(1, 2), None, width // cpu.lanes
            rows = cpu.tuning.most_rows(
                vectors, bare=finish.form == "int32" and not (depthwise or dot.flips_in_registers)
            )
            tile = Tile(dot, round_up(rows, dot.rows), vectors, finish.form, depthwise)
            if sparse:
                blocks, edges = without_zeros(cpu, arranged(by_step, dot))
                header, tile = np.concatenate([header, edges], 1), replace(tile, rows=SPARSE_ROWS)
            else:
                tile, parts[0], by_step = for_tile(tile, parts[0], by_step)
            data = laid_out(header, parts if sparse else [*parts, by_step])
            packed.append(
                replace(described(cpu, tile, taps or steps // dot.burst, data, first, finish.bounds), blocks=blocks)
            )
    return packed


def laid_out(header: Array, parts: Sequence[Array]) -> Array:
    """Rows of int32, one a panel: its header, then its share of each part [panel, row, channel]."""
    edges = np.cumsum([PANEL_HEADER // 4, *(part[0].size for part in parts)])
    data = allocate(4 * len(header) * edges[-1]).view(np.int32).reshape(len(header), -1)
    data[:, : edges[0]] = np.pad(header, ((0, 0), (0, edges[0] - header.shape[1])))
    for part, start, stop in zip(parts, edges, edges[1:], strict=False):
        data[:, start:stop].reshape(part.shape)[...] = part
    return data


def described(cpu: Cpu, tile: Tile, steps: int, data: Array, first_channels: Array, bounds: Span) -> Panels:
    """Panels whose reach is read from the very headers that the kernel will follow."""
    source, target, channels = data[:, :3].T.astype(np.int64)
    source_reach = np.maximum.accumulate(source + (tile.vectors * cpu.width if tile.depthwise else tile.dot.reach))
    target_reach = np.maximum.accumulate(target + channels * output_size(tile.form))
    return Panels(cpu, tile, steps, adopted(data), data.strides[0], first_channels, source_reach, target_reach, bounds)


def _panel_starts(cpu: Cpu, channels: int) -> list[tuple[Array, int]]:
    """(first channels, width) of a group's full panels, and of a narrower one for what remains."""
    width, needed = panel_vectors(cpu, channels) * cpu.lanes, round_up(channels, cpu.lanes)
    whole = needed - needed % width
    return [(np.arange(0, whole, width), width), *([(np.array([whole]), needed - whole)] if whole < needed else [])]
