"""Products of two activations. Each panel of the right matrix is copied to scratch, where it is aligned and padded."""

from itertools import product
from math import prod

import numpy as np

from quantkit.engine.kernels.code.floats import multiply_matrices
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine, Task, call, readable, scratch, writable
from quantkit.engine.kernels.plans.gather import copied
from quantkit.engine.kernels.plans.panels import tile_rows
from quantkit.engine.kernels.plans.rows import Rows
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.floats import FloatMatMul


def plan_product(operator: FloatMatMul, step: Step, machine: Machine) -> KernelPlan:
    """A task is one band of rows of one matrix."""
    (left, right), y, cpu = step.inputs, step.output, machine.cpu
    (*batch, rows, columns), depth = y.shape, left.shape[3]
    panels = split(columns, ceil_div(columns, len(cpu.tile_rows) * cpu.lanes), cpu.lanes)
    threads = machine.threads_for(prod(y.shape) * depth / cpu.lanes / 2)
    bands, tasks = split(rows, 1 if prod(batch) % threads == 0 else threads), []
    for (number, place), band in product(enumerate(np.ndindex(*batch)), bands):
        first, second = (int(np.ravel_multi_index(place, x.shape[:2], mode="clip")) for x in (left, right))
        source = Rows(readable(left), 4 * depth).at(first * rows + band.start)
        task: Task = []
        for panel in panels:
            pitch, vectors = 4 * round_up(len(panel), cpu.lanes), ceil_div(len(panel), cpu.lanes)
            packed, starts = Rows(scratch(depth * pitch), pitch), (second * depth + np.arange(depth)) * columns
            target = Rows(writable(y), 4 * columns).at(number * rows + band.start, 4 * panel.start)
            task += copied(cpu, packed, readable(right), starts, np.array(panel), 4)
            multiplying = call(
                multiply_matrices,
                cpu,
                tile_rows(cpu.tile_rows[vectors - 1], len(band)),
                vectors,
                left=source.holding(len(band), source.pitch),
                left_pitch=source.pitch,
                right=packed.holding(depth, pitch),
                right_pitch=pitch,
                target=target.holding(len(band), 4 * len(panel)),
                target_pitch=target.pitch,
                rows=len(band),
                depth=depth,
                size=4 * len(panel),
            )
            task.append(multiplying)
        tasks.append(task)
    return KernelPlan("float32 product", [tasks])
