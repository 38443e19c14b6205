"""Images on which offsets are written at run time, and rows of records are shared."""

import numpy as np
import pytest

from quantkit.engine.kernels.call_table import CallTable
from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.plans.calls import Machine
from quantkit.engine.kernels.steps import Step, Tensor
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.harness import check_kernel, convolution, levels

SHAPE, LEVELS, PADDED = (2, 67, 131, 6), Affine(0.1, 7, "uint8"), Window((3, 3), (2, 2), (1, 1, 1, 1))
RNG = np.random.default_rng(0)
OPERATORS = {
    "pointwise": convolution(RNG, 6, 10, Window((1, 1))),
    "windowed": convolution(RNG, 6, 10, PADDED),
    "transposed": convolution(RNG, 6, 10, PADDED, make=ConvTranspose),
    "maximum": MaxPool("uint8", PADDED),
    "average": AveragePool(LEVELS, LEVELS, PADDED),
    "nearest": Resize(LEVELS, LEVELS, (134, 262), "nearest"),
    "linear": Resize(LEVELS, LEVELS, (134, 262), "linear"),
}


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_threads_may_cut_a_row_anywhere(operator):
    check_kernel(operator, [levels(np.random.default_rng(1), SHAPE, operator.types[0])], threads=5)


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_tables_take_far_less_than_an_offset_a_pixel(operator):
    x, y = Tensor(SHAPE, operator.types[0]), Tensor(operator.output_shape(SHAPE), operator.types[1], memory=1)
    table = CallTable([Step(operator, (x,), y)], Machine(select_cpu(), 1))
    assert sum(array.nbytes for array in table.constants) < 2 * np.prod(y.shape[:3])
