"""A float32 MaxPool, in bands of rows."""

from itertools import product
from math import prod

import numpy as np

from quantkit.engine.kernels.code.float_pool import largest_floats
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine, call
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.pooling import FloatMaxPool


def plan_float_max_pool(pool: FloatMaxPool, step: Step, machine: Machine) -> KernelPlan:
    """Windows are cut to the image, so the padding is never read."""
    (x,), y, window = step.inputs, step.output, pool.window
    (batch, height, width, _), (_, rows, columns, _), size = x.shape, y.shape, x.pixel_size
    by_row, by_column = (
        constant((np.stack(window.inside(axis, x.shape[1 + axis]), 1) * (pitch, 1)).astype(np.int32))
        for axis, pitch in enumerate((width * size, size))
    )
    bands, tasks = split(rows, machine.threads_for(y.nbytes * prod(window.kernel) / machine.cpu.width)), []
    for image, band in product(range(batch), bands):
        pooling = call(
            largest_floats,
            machine.cpu,
            source=readable(x).at(image * height * width * size).holding(height * width * size),
            row_records=by_row.at(8 * band.start),
            rows=len(band),
            row_step=window.dilations[0] * width * size,
            column_records=by_column,
            columns=columns,
            column_step=window.dilations[1] * size,
            pixel_size=size,
            target=writable(y).at((image * rows + band.start) * columns * size).holding(len(band) * columns * size),
        )
        tasks.append([pooling])
    return KernelPlan("float32 maximum of windows", [tasks])
