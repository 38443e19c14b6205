from itertools import product
from typing import get_args

import numpy as np

from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conversion import Dequantize, Quantize
from quantkit.engine.ops.movement import Concat, GatherChannels, Pad, Transpose
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Coordinates, Nearest, Resize
from quantkit.engine.ops.table import Table
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.harness import affine, check_kernel, clamp, every_cpu, levels, numbers, pick


def draws(seed, count=25):
    """A generator, a random NHWC shape and a number of threads."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        channels = pick(rng, 1, 2, 3, 4, 16, 24, int(rng.integers(5, 150)), int(rng.integers(5, 150)))
        yield rng, (pick(rng, 1, 1, 3), *numbers(rng, 1, 33, 2), channels), pick(rng, 1, 2, 3)


@every_cpu
def test_add_and_mul_with_any_broadcast(cpu):
    for rng, shape, threads in draws(1, 60):
        some = tuple(pick(rng, 1, size) for size in shape)
        shapes = [pick(rng, shape, shape, some), pick(rng, shape, (shape[0], 1, 1, shape[3]), numbers(rng, 1, 1, 4))]
        first, second, output = affine(rng), affine(rng), affine(rng, pick(rng, 0.001, 0.1, 0.2))
        operator = pick(rng, Add, Mul)(first, second, output, clamp(rng), pick(rng, "acl", "onnx"))
        inputs = [
            levels(rng, own, x.dtype) for own, x in zip(shapes[:: pick(rng, 1, -1)], (first, second), strict=True)
        ]
        check_kernel(operator, inputs, cpu, threads)


@every_cpu
def test_add_of_all_pairs_of_levels_on_both_sides_of_int16(cpu):
    """Arm adds in int16 up to ratios that sum to about 8, or to 16 if the zero points centre the sum."""
    pairs = [x.astype(np.uint8)[None, None] for x in np.meshgrid(range(256), range(256))]
    for ratio, zero_point in product((0.37, 3.99, 4.03, 7.9, 8.1), (0, 128, 255)):
        first, second = Affine(ratio * 0.9, zero_point, "uint8"), Affine(ratio * 1.1, zero_point, "uint8")
        check_kernel(Add(first, second, Affine(1, 7, "uint8")), pairs, cpu)


@every_cpu
def test_tables(cpu):
    for rng, shape, threads in draws(2):
        entries = levels(rng, pick(rng, 256, (shape[3], 256), (shape[3], 256)), pick(rng, "uint8", "int8"))
        table = Table(entries, pick(rng, "uint8", "int8"))
        check_kernel(table, [levels(rng, shape, table.input_type)], cpu, threads)


@every_cpu
def test_channel_tables_where_several_pixels_make_a_row(cpu):
    rng = np.random.default_rng(9)
    for shape in ((1, 41, 43, 16), (2, 37, 29, 7), (1, 33, 31, 96), (1, 14, 14, 200)):
        check_kernel(Table(levels(rng, (shape[3], 256), "uint8"), "int8"), [levels(rng, shape, "int8")], cpu)


@every_cpu
def test_pools(cpu):
    for rng, (batch, height, width, channels), threads in draws(3, 50):
        shape, source = (batch, height + 6, width + 6, channels), affine(rng)
        sliding = Window(
            numbers(rng, 2, 4, 2), numbers(rng, 1, 3, 2), numbers(rng, 0, 1, 4), numbers(rng, 1, 2, 2), pick(rng, 0, 1)
        )
        window = pick(rng, sliding, sliding, Window(shape[1:3]))
        # Half the scale gives exact halves, which ACL's last channels round differently.
        output, rounding = (
            pick(rng, source, affine(rng), affine(rng, source.scale / 2, source.dtype)),
            pick(rng, "acl", "onnx"),
        )
        average = AveragePool(source, output, window, pick(rng, False, True), clamp(rng), rounding, pick(rng, 0, 0, 1))
        pool = pick(rng, MaxPool(source.dtype, window), average, average)
        check_kernel(pool, [levels(rng, shape, source.dtype)], cpu, threads)


@every_cpu
def test_resize(cpu):
    for rng, shape, threads in draws(4):
        source = affine(rng)
        how = pick(rng, "nearest", "linear"), None, pick(rng, *get_args(Coordinates)), pick(rng, *get_args(Nearest))
        resize = Resize(source, pick(rng, source, affine(rng)), numbers(rng, 1, 40, 2), *how, pick(rng, "acl", "onnx"))
        check_kernel(resize, [levels(rng, shape, source.dtype)], cpu, threads)


@every_cpu
def test_concat(cpu):
    for rng, shape, threads in draws(5):
        output, axis = affine(rng), int(rng.integers(4))
        sources = (output, affine(rng), pick(rng, output, affine(rng)))
        sizes = (shape[axis], *numbers(rng, 0, 5, 2))
        inputs = [
            levels(rng, (*shape[:axis], n, *shape[axis + 1 :]), x.dtype) for n, x in zip(sizes, sources, strict=True)
        ]
        check_kernel(Concat(sources, output, axis), inputs, cpu, threads)


@every_cpu
def test_channel_gather(cpu):
    for rng, shape, threads in draws(6):
        every = np.arange(shape[3])
        wanted = pick(rng, every[len(every) // 2 :], every[::2], every[::-1], rng.integers(shape[3], size=50))
        check_kernel(GatherChannels("int8", tuple(wanted)), [levels(rng, shape, "int8")], cpu, threads)


@every_cpu
def test_pad_and_transpose(cpu):
    for rng, shape, threads in draws(7):
        x, extra = levels(rng, shape, pick(rng, "uint8", "int8")), pick(rng, 0, 3)
        level = pick(rng, 7, numbers(rng, 0, 127, shape[3] + 2 * extra))
        pad = Pad(x.dtype.name, (*numbers(rng, 0, 2, 2), extra), (*numbers(rng, 0, 2, 2), extra), level)
        check_kernel(pad, [x], cpu, threads)
        check_kernel(Transpose(x.dtype.name, pick(rng, False, True)), [x], cpu, threads)
    check_kernel(Pad("uint8", (1, 2, 0), (2, 1, 0), (1, 2, 3)), [levels(rng, (2, 2, 3001, 3), "uint8")], cpu)


@every_cpu
def test_quantize_and_dequantize(cpu):
    for rng, shape, threads in draws(8, 40):
        output, channels_first = affine(rng), pick(rng, False, True)
        gain, offset = pick(rng, ((1,), (0,)), rng.uniform(0.5, 2, (2, shape[3])))
        # Halves are where multiplying by the reciprocal and dividing differ.
        x = (rng.integers(-600, 600, shape) * output.scale / 2).astype(np.float32)
        x.flat[rng.integers(x.size, size=5)] = np.nan, np.inf, -np.inf, 1e30, -1e30
        quantize = Quantize(
            output, channels_first, pick(rng, "acl", "onnx"), tuple(gain), tuple(offset), pick(rng, 0, 1)
        )
        check_kernel(quantize, [x.transpose(0, 3, 1, 2) if channels_first else x], cpu, threads)
        check_kernel(Dequantize(output, channels_first), [levels(rng, shape, output.dtype)], cpu, threads)
