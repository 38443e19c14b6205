"""Pooling and Resize: a record for each output pixel says which input pixels make it."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.windows import blend_corners, reduce_windows
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, Task, call
from quantkit.engine.kernels.plans.output import Finish, finish_of, stored
from quantkit.engine.kernels.plans.rows import Rows, shared_table
from quantkit.engine.kernels.plans.sizes import ceil_div, split
from quantkit.engine.kernels.plans.spans import Span, constant, readable, terms, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Array

# A call takes about 100 bytes, and the time of a few records.
_LONG_LINE_BYTES = 512


def plan_pool(pool: MaxPool | AveragePool, step: Step, machine: Machine) -> KernelPlan:
    """Windows are cut to the image, so the padding is never read."""
    _, height, width, channels = step.inputs[0].shape
    (top, rows), (left, columns) = pool.window.inside(0, height), pool.window.inside(1, width)
    fields = [(top[:, None] * width + left) * channels, rows[:, None], columns]
    steps = pool.window.dilations[0] * width * channels, pool.window.dilations[1] * channels
    parts = _parts(step, machine, prod(pool.window.kernel))
    if isinstance(pool, MaxPool):
        reducer = _Reducer(step, machine.cpu, _records(fields), steps, None)
        return KernelPlan("maximum of windows", [[reducer.calls(*part) for part in parts]])
    bias, stages = pool.averaging(height, width, channels)
    fields.append(bias[..., 0] - stored(0, pool.input.dtype) * np.outer(rows, columns))
    tasks: list[Task] = [[] for _ in parts]
    for covered, stage in stages.items():
        finish = finish_of(stage)
        parameters = [values[..., 0].view(np.int32) for values in finish.parameters]
        reducer = _Reducer(step, machine.cpu, _records([*fields, *parameters]), steps, finish)
        for task, (image, pixels, own) in zip(tasks, parts, strict=True):
            if both := range(max(own.start, covered.start), min(own.stop, covered.stop)):
                task += reducer.calls(image, pixels, both)
    return KernelPlan("average of windows", [tasks])


def plan_resize(resize: Resize, step: Step, machine: Machine) -> KernelPlan:
    """The nearest pixel is the maximum of a window of one."""
    if resize.mode == "linear":
        return KernelPlan("blend of four pixels", [list(_blend_tasks(resize, step, machine))])
    _, height, width, channels = step.inputs[0].shape
    sources = resize.nearest_sources(0, height)[:, None] * width + resize.nearest_sources(1, width)
    reducer = _Reducer(step, machine.cpu, _records([sources * channels, np.ones(1), np.ones(1)]), (0, 0), None)
    rescale, tasks = shared_table(machine.cpu, Table.rescaling(resize.input, resize.output)), []
    for image, pixels, own in _parts(step, machine, 1):
        tasks.append(reducer.calls(image, pixels, own))
        if resize.input != resize.output:
            corner = image * sources.size + pixels.start, own.start
            source, target = (Rows(span(step.output), channels).at(*corner) for span in (readable, writable))
            tasks[-1].append(rescale(target, len(pixels), len(own), source))
    return KernelPlan("copy of pixels", [tasks])


class _Lines:
    """Records [row, column, field], whose first `offsets` fields point into the source.

    Most rows are another one moved down the image, so long ones are kept once, and each is a call of its own.
    """

    def __init__(self, records: Array, offsets: int) -> None:
        self.size = records.strides[1]
        lines = records.reshape(
            len(records) if records.strides[0] >= _LONG_LINE_BYTES else 1, -1, records.shape[2]
        ).copy()
        self.length, self.shifts = lines.shape[1], lines[..., :offsets].min((1, 2))
        lines[..., :offsets] -= self.shifts[:, None, None]
        places: dict[bytes, int] = {}
        self.places = [places.setdefault(line.tobytes(), len(places) * line.nbytes) for line in lines]
        self.distinct = constant(np.frombuffer(b"".join(places), np.uint8))

    def pieces(self, pixels: range) -> Iterator[tuple[range, int, Span]]:
        """The pixels line by line, each with how far its source is moved, and its records."""
        for line in range(pixels.start // self.length, ceil_div(pixels.stop, self.length)):
            first = line * self.length
            own = range(max(first, pixels.start), min(first + self.length, pixels.stop))
            records = self.distinct.at(self.places[line] + (own.start - first) * self.size)
            yield own, int(self.shifts[line]), records.holding(len(own) * self.size)


class _Reducer:
    """Calls of `reduce_windows` with one image's records."""

    def __init__(self, step: Step, cpu: Cpu, records: Array, steps: tuple[int, int], finish: Finish | None) -> None:
        self.step, self.cpu, self.steps, self.finish = step, cpu, steps, finish
        self.lines, self.pixels = _Lines(records, 1), prod(records.shape[:2])
        self.reach = int((records[..., 0] + (records[..., 1:3].astype(np.int64) - 1) @ steps).max())

    def calls(self, image: int, pixels: range, channels: range) -> list[Call]:
        return [self._call(image, channels, *piece) for piece in self.lines.pieces(pixels)]

    def _call(self, image: int, channels: range, pixels: range, shift: int, records: Span) -> Call:
        (x,), y = self.step.inputs, self.step.output
        source = readable(x).at(image * prod(x.shape[1:]) + channels.start)
        target = Rows(writable(y), y.shape[3]).at(image * self.pixels + pixels.start, channels.start)
        # A maximum is one instruction a vector, so Arm's short ones go four at a time.
        wide = self.cpu.family == "arm" and not self.finish and len(channels) % 32 == 0
        return call(
            reduce_windows,
            self.cpu,
            gcd(len(channels), 64) // self.cpu.lanes if wide else _vectors(self.cpu, len(channels)),
            self.finish.form if self.finish else None,
            source=source.holding(self.reach + len(channels) + self.cpu.width).at(shift),
            records=records,
            pixels=len(pixels),
            row_step=self.steps[0],
            column_step=self.steps[1],
            channels=len(channels),
            target=target.holding(len(pixels), len(channels)),
            target_pitch=target.pitch,
            bounds=self.finish.bounds if self.finish else 0,
        )


def _blend_tasks(resize: Resize, step: Step, machine: Machine) -> Iterator[Task]:
    (x,), y, cpu = step.inputs, step.output, machine.cpu
    _, height, width, channels = x.shape
    (*rows, down), (*columns, across) = resize.linear_sources(0, height), resize.linear_sources(1, width)
    corners = [(row[:, None] * width + column) * channels for row in rows for column in columns]
    records = _records([*corners, across.view(np.int32), down.view(np.int32)[:, None]])
    lines, reach = _Lines(records, 4), int(records[..., :4].max()) + channels + cpu.width
    zeros = (stored(0 if resize.follows_acl else own.zero_point, own.dtype) for own in (resize.input, resize.output))
    numbers, count = terms(*zeros, resize.ratio), prod(records.shape[:2])

    def blend(image: int, pixels: range, shift: int, own: Span) -> Call:
        return call(
            blend_corners,
            cpu,
            _vectors(cpu, channels),
            resize.follows_acl,
            source=readable(x).at(image * height * width * channels).holding(reach).at(shift),
            records=own,
            pixels=len(pixels),
            channels=channels,
            target=writable(y).at((image * count + pixels.start) * channels).holding(len(pixels) * channels),
            terms=numbers,
        )

    for image, band in product(range(x.shape[0]), split(count, machine.threads)):
        yield [blend(image, *piece) for piece in lines.pieces(band)]


def _records(fields: Sequence[Array]) -> Array:
    return np.stack(np.broadcast_arrays(*fields), -1, dtype=np.int32, casting="unsafe")


def _vectors(cpu: Cpu, channels: int) -> int:
    return 1 if channels <= cpu.lanes else 2 if channels <= 2 * cpu.lanes else 4


def _parts(step: Step, machine: Machine, taps: int) -> list[tuple[int, range, range]]:
    """(image, pixels, channels) for each task. A global pool has only its channels to share."""
    batch, height, width, channels = step.output.shape
    threads = machine.threads_for(step.output.nbytes * (taps + 2) / machine.cpu.lanes)
    bands = split(height * width, threads)
    shares = split(channels, threads // len(bands), machine.cpu.width)
    return [(image, band, own) for image in range(batch) for band in bands for own in shares]
