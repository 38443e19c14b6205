from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantkit.engine.kernels.plans.spans import writable
from quantkit.engine.kernels.program import Program
from quantkit.engine.kernels.steps import Step, Tensor, allocate
from quantkit.engine.ops.pooling import MaxPool
from quantkit.engine.ops.window import Window
from quantkit.errors import ModelError, OptionError
from tests.engine.kernels.harness import convolution, levels

POOL = MaxPool("uint8", Window((2, 2)))
SOURCE = Tensor((1, 4, 4, 8), "uint8")


def test_callers_on_several_threads_share_one_threaded_program():
    rng = np.random.default_rng(0)
    layer = convolution(rng, 64, 64, Window((3, 3), pads=(1, 1, 1, 1)), weights="7-bit")
    pool = MaxPool(layer.output.dtype, Window((3, 3)))
    x, y = Tensor((1, 20, 20, 64), layer.input.dtype), Tensor((1, 20, 20, 64), pool.dtype, memory=1)
    z = Tensor((1, 18, 18, 64), pool.dtype)
    program = Program([Step(layer, (x,), y), Step(pool, (y,), z)], threads=3)

    def run(values):
        memories = [allocate(size) for size in program.sizes]
        x.write(memories, values)
        program.run(memories)
        return z.read(memories)

    inputs = [levels(rng, x.shape, x.dtype) for _ in range(4)]
    expected = [pool.reference(layer.reference(values)) for values in inputs]
    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_array_equal(list(callers.map(run, inputs * 25)), expected * 25)


def test_a_step_must_fit_its_operator():
    with pytest.raises(ModelError, match="gives shape"):
        Step(POOL, (SOURCE,), Tensor((1, 2, 2, 8), "uint8", memory=1))
    with pytest.raises(ModelError, match="takes and gives"):
        Step(POOL, (SOURCE,), Tensor((1, 3, 3, 8), "int8", memory=1))
    with pytest.raises(ModelError, match="overwrite its input"):
        Program([Step(POOL, (SOURCE,), Tensor((1, 3, 3, 8), "uint8", 64))])


def test_a_memory_must_be_large_enough_contiguous_and_writable():
    program = Program([Step(POOL, (SOURCE,), Tensor((1, 3, 3, 8), "uint8", memory=1))])
    source, size = allocate(program.sizes[0]), program.sizes[1]
    for target in (allocate(size - 1), allocate(2 * size)[::2], np.frombuffer(bytes(size), np.uint8)):
        with pytest.raises(OptionError, match="Memory 1 must be"):
            program.run([source, target])


def test_a_span_refuses_any_reach_past_its_tensor():
    span = writable(SOURCE)
    assert span.at(100).holding(28).offset == 100
    for reach in (lambda: span.at(100).holding(29), lambda: span.at(-1), lambda: span.at(129)):
        with pytest.raises(IndexError):
            reach()
