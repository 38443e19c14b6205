"""Products of two activations. A panel of the right matrix that needs packing gets it just before it is used."""

from itertools import product
from math import prod

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.products import multiply_matrices, pack_levels, sum_rows
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, Task, call
from quantkit.engine.kernels.plans.gather import copied
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.panels import tile_rows
from quantkit.engine.kernels.plans.rows import Rows
from quantkit.engine.kernels.plans.sizes import ceil_div, split
from quantkit.engine.kernels.plans.spans import Span, constant, readable, scratch, terms, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.products import FloatMatMul, MatMul

_CROWDING_PITCH = 1024


def plan_product(operator: FloatMatMul | MatMul, step: Step, machine: Machine) -> KernelPlan:
    """A task is one band of rows of one matrix."""
    (left, right), y, cpu = step.inputs, step.output, machine.cpu
    (*batch, rows, columns), depth = y.shape, left.shape[3]
    product_of = _IntegerProduct(operator, cpu, depth) if isinstance(operator, MatMul) else _FloatProduct(cpu, depth)
    panels = split(columns, ceil_div(columns, len(cpu.tuning.tile_rows) * cpu.lanes), cpu.lanes)
    threads = machine.threads_for(prod(y.shape) / cpu.lanes * product_of.steps * product_of.dot.cycles)
    bands, tasks = split(rows, 1 if prod(batch) % threads == 0 else threads), []
    for (number, place), band in product(enumerate(np.ndindex(*batch)), bands):
        first, second = (int(np.ravel_multi_index(place, x.shape[:2], mode="clip")) for x in (left, right))
        source = Rows(readable(left), left.pixel_size).at(first * rows + band.start)
        matrix = Rows(readable(right), right.pixel_size).at(second * depth)
        task, row_terms = product_of.row_terms(source, len(band))
        for panel in panels:
            vectors = ceil_div(len(panel), cpu.lanes)
            packed = Rows(scratch((product_of.steps + 1) * vectors * cpu.width, scratch(4 * rows)), vectors * cpu.width)
            target = Rows(writable(y), y.pixel_size).at(number * rows + band.start, 4 * panel.start)
            packed, packing = product_of.packing(packed, matrix, panel)
            multiplying = call(
                multiply_matrices,
                cpu,
                product_of.dot,
                isinstance(operator, MatMul),
                tile_rows(cpu.tuning.tile_rows[vectors - 1], len(band)),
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
        tasks.append(task)
    return KernelPlan(f"product, {product_of.dot.name}", [tasks])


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
        self.cpu, self.depth, self.dot = cpu, depth, next(dot for dot in cpu.depthwise_dots if dot.takes_any_bytes)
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
