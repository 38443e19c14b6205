"""Products of two activations. A panel of the right matrix that needs packing gets it just before it is used."""

from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.products import multiply_matrices, pack_levels, sum_rows
from quantkit.engine.kernels.code.runner import FIRST_MEMORY
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, Task, call
from quantkit.engine.kernels.plans.gather import copied
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.panels import tile_rows
from quantkit.engine.kernels.plans.rows import Rows
from quantkit.engine.kernels.plans.sizes import ceil_div, split
from quantkit.engine.kernels.plans.spans import Span, constant, readable, scratch, terms, writable
from quantkit.engine.kernels.steps import Step, Tensor
from quantkit.engine.ops.products import FloatMatMul, MatMul

_CROWDING_PITCH = 1024


def plan_product(operator: FloatMatMul | MatMul, step: Step, machine: Machine) -> KernelPlan:
    """A task is one band of rows of one matrix. The calls for a band are made once, and moved to each matrix."""
    tensors, cpu = (*step.inputs, step.output), machine.cpu
    (*batch, rows, _), depth = step.output.shape, step.inputs[0].shape[3]
    product_of = _IntegerProduct(operator, cpu, depth) if isinstance(operator, MatMul) else _FloatProduct(cpu, depth)
    threads = machine.threads_for(prod(step.output.shape) / cpu.lanes * product_of.steps * product_of.dot.cycles)
    matrices = [Tensor((1, 1, *x.shape[2:]), x.dtype, 0, number) for number, x in enumerate(tensors)]
    bands = split(rows, 1 if prod(batch) % threads == 0 else threads)
    left, right, result = matrices
    by_band, tasks = [_band_task(product_of, left, right, result, band) for band in bands], []
    for outer, inner in product(*map(range, batch)):
        numbers = (outer % x.shape[0] * x.shape[1] + inner % x.shape[1] for x in tensors)
        places = [
            (x.memory, x.offset + number * own.nbytes)
            for x, own, number in zip(tensors, matrices, numbers, strict=True)
        ]
        tasks += [_moved(task, places) for task in by_band]
    return KernelPlan(f"product, {product_of.dot.name}", [tasks])


def _band_task(
    product_of: "_FloatProduct | _IntegerProduct", left: Tensor, right: Tensor, y: Tensor, band: range
) -> Task:
    cpu, (*_, rows, columns) = product_of.cpu, y.shape
    source, matrix = Rows(readable(left), left.pixel_size).at(band.start), Rows(readable(right), right.pixel_size)
    task, row_terms = product_of.row_terms(source, len(band))
    for panel in split(columns, ceil_div(columns, len(cpu.tuning.tile_rows) * cpu.lanes), cpu.lanes):
        vectors = ceil_div(len(panel), cpu.lanes)
        packed = Rows(scratch((product_of.steps + 1) * vectors * cpu.width, scratch(4 * rows)), vectors * cpu.width)
        target = Rows(writable(y), y.pixel_size).at(band.start, 4 * panel.start)
        packed, packing = product_of.packing(packed, matrix, panel)
        multiplying = call(
            multiply_matrices,
            cpu,
            product_of.dot,
            isinstance(product_of, _IntegerProduct),
            tile_rows(cpu.tuning.most_rows(vectors, bare=isinstance(product_of, _FloatProduct)), len(band)),
            vectors,
            left=source.holding(len(band), product_of.steps * (2 if product_of.dot.depth == 2 else 4)),
            left_pitch=source.pitch,
            panel=packed.holding(product_of.steps, vectors * cpu.width),
            panel_pitch=packed.pitch,
            target=target.holding(len(band), 4 * len(panel)),
            target_pitch=target.pitch,
            rows=len(band),
            steps=product_of.steps,
            size=4 * len(panel),
            row_terms=row_terms,
            scale=product_of.scale,
        )
        task += [*packing, multiplying]
    return task


def _moved(task: Task, places: Sequence[tuple[int, int]]) -> Task:
    """Matrix i was planned at the start of memory i, and `places[i]` is the memory and offset that it goes to."""

    def span(own: Span) -> Span:
        if own.owner is not None or own.base < FIRST_MEMORY:
            return own
        memory, offset = places[own.base - FIRST_MEMORY]
        return Span(FIRST_MEMORY + memory, offset + own.offset, own.size)

    return [Call(kernel, tuple([span(x) if type(x) is Span else x for x in arguments])) for kernel, arguments in task]


class _FloatProduct:
    scale = 0

    def __init__(self, cpu: Cpu, depth: int) -> None:
        self.cpu, self.dot, self.steps = cpu, cpu.float_dot, depth

    def row_terms(self, source: Rows, rows: int) -> tuple[Task, int]:
        return [], 0

    def packing(self, packed: Rows, matrix: Rows, panel: range) -> tuple[Rows, list[Call]]:
        """A panel of whole vectors is read where it lies, unless its rows would crowd into a few sets of the cache."""
        if len(panel) % self.cpu.lanes == 0 and matrix.pitch % _CROWDING_PITCH:
            return matrix.at(0, 4 * panel.start), []
        rows = np.arange(self.steps) * (matrix.pitch // 4)
        return packed, list(copied(self.cpu, packed, matrix.span, rows, np.array(panel), 4))


class _IntegerProduct:
    """With b less 128, sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a) + depth * za * zb."""

    def __init__(self, operator: MatMul, cpu: Cpu, depth: int) -> None:
        self.cpu, self.depth, self.dot = cpu, depth, next(dot for dot in cpu.lanewise_dots if not dot.sums_in_int16)
        self.steps, self.scale = ceil_div(depth, self.dot.depth), terms(operator.scale)
        left, right = (stored(own.zero_point, own.dtype) for own in (operator.left, operator.right))
        self.right_zero = right - 128
        self.terms = terms(-left - self.dot.input_offset, depth * left * self.right_zero)

    def row_terms(self, source: Rows, rows: int) -> tuple[Task, Span]:
        if not self.right_zero:
            return [], constant(np.zeros(rows, np.int32))
        held, sums = source.holding(rows, self.depth + self.cpu.width), scratch(4 * rows)
        sizes = {"rows": rows, "depth": self.depth, "factor": -self.right_zero}
        return [call(sum_rows, self.cpu, source=held, target=sums, **sizes)], sums

    def packing(self, packed: Rows, matrix: Rows, panel: range) -> tuple[Rows, list[Call]]:
        source = matrix.at(0, panel.start).holding(self.depth, len(panel) + self.cpu.lanes)
        sizes = {"pitch": matrix.pitch, "depth": self.depth, "size": packed.pitch}
        target = packed.holding(self.steps + 1, packed.pitch)
        return packed, [call(pack_levels, self.cpu, self.dot, source=source, panel=target, terms=self.terms, **sizes)]
