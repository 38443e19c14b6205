"""Runs kernels on fenced memory, and makes the random operands that the property tests share."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from quantkit.engine.kernels.program import Program
from quantkit.engine.kernels.steps import Step, Tensor
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.emulator import EMULATED, TESTED_CPUS, EmulatedProgram

every_cpu = pytest.mark.parametrize("cpu", [cpu.name for cpu in TESTED_CPUS])
# The two AVX-512 sets differ only in their table look-ups.
_BY_MULTIPLIER = {(cpu.width, cpu.dots): cpu.name for cpu in reversed(TESTED_CPUS)}
every_multiplier = pytest.mark.parametrize("cpu", [*_BY_MULTIPLIER.values()])
MARGIN = 64
CANARY = 0xA5


def fenced(size):
    """Bytes that end where an unreadable page starts, so that reading past them ends the process."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    if os.name == "posix":
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    block[:pages] = CANARY
    return block[pages - size : pages]


def placed(shape, dtype, memory):
    return Tensor(tuple(shape), str(dtype), MARGIN, memory)


def run_steps(steps, feeds, cpu=None, threads=1):
    """The last output, and the program. Each tensor has its own memory, and nothing around it may change."""
    program = (EmulatedProgram if cpu in EMULATED else Program)(steps, threads, cpu)
    memories = [fenced(size) for size in program.sizes]
    for tensor, values in feeds.items():
        tensor.write(memories, values)
    program.run(memories)
    for tensor in {*feeds, *(step.output for step in steps)}:
        around = np.delete(memories[tensor.memory], np.s_[tensor.offset : tensor.offset + tensor.nbytes])
        assert (around == CANARY).all()
    return steps[-1].output.read(memories), program


def run_kernel(operator, inputs, cpu=None, threads=1):
    tensors = [placed(x.shape, x.dtype, memory) for memory, x in enumerate(inputs)]
    output = placed(operator.output_shape(*(x.shape for x in inputs)), operator.types[-1], len(inputs))
    return run_steps([Step(operator, tuple(tensors), output)], dict(zip(tensors, inputs, strict=True)), cpu, threads)


def check_kernel(operator, inputs, cpu=None, threads=1):
    """Holds the kernel to the reference, and returns the kernel's label."""
    actual, program = run_kernel(operator, inputs, cpu, threads)
    message = f"{program.kernels} on {[x.shape for x in inputs]}, {threads} threads"
    np.testing.assert_array_equal(actual, operator.reference(*inputs), message, strict=True)
    return program.kernels[0]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def levels(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def affine(rng, scale=None, dtype=None):
    dtype = dtype or pick(rng, "uint8", "int8")
    return Affine(float(np.float32(scale or rng.uniform(0.01, 0.1))), int(levels(rng, (), dtype)), dtype)


def clamp(rng):
    return pick(rng, Clamp(), Clamp(), Clamp(0), Clamp(-1, 3))


def window(rng, largest=4, **more):
    strides, dilations = numbers(rng, 1, 3, 2), pick(rng, (1, 1), numbers(rng, 1, 3, 2))
    return Window(numbers(rng, 1, largest, 2), strides, numbers(rng, 0, 2, 4), dilations, **more)


def convolution(rng, inputs, outputs, window, groups=1, weights=None, output=None, make=Convolution, **more):
    """A layer whose outputs spread over the levels. `weights` is "7-bit", "8-bit" or "asymmetric"."""
    shape, weights = (outputs, inputs // groups, *window.kernel), weights or pick(rng, "7-bit", "8-bit", "asymmetric")
    scale = rng.uniform(0.005, 0.01, outputs)
    if weights == "asymmetric":
        packed = Weights.of(levels(rng, shape, "uint8"), scale, rng.integers(100, 156, outputs))
    else:
        packed = Weights.of(levels(rng, shape, "int8") >> (weights == "7-bit"), scale)
    source = affine(rng)
    output = output or affine(rng, source.scale * np.sqrt(np.prod(shape[1:])) * 0.7)
    more.setdefault("activation", Clamp() if output == "int32" else clamp(rng))
    return make(source, packed, rng.integers(-5000, 5000, outputs, np.int32), output, window, groups, **more)
