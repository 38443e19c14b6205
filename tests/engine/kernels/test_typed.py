"""The kernels for indices, typed elementwise work and float pools, against their references."""

import numpy as np
import pytest

from quantkit.engine.ops.indexing import Take, TopK
from quantkit.engine.ops.pooling import FloatMaxPool
from quantkit.engine.ops.typed_map import TYPES, TypedMap
from quantkit.engine.ops.window import Window
from tests.engine.kernels.harness import check_kernel, every_cpu, pick

ODD_FLOATS = np.float32([0, -0.0, 1.5, -1.5, 300.7, 3e9, -1e30, 1e30, np.inf, -np.inf, np.nan])


def extremes(dtype):
    if dtype in ("float32", "bool"):
        return ODD_FLOATS if dtype == "float32" else np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, -1, 2, -2, 7, -7, 100, limits.min, limits.max]).astype(dtype)


def all_pairs(dtype):
    return [extremes(dtype).reshape(1, 1, -1, 1), extremes(dtype).reshape(1, 1, 1, -1)]


@pytest.mark.parametrize("operation", ["Add", "Div", "FMod", "Max", "Min", "Mod", "Mul", "Sub"])
def test_integer_arithmetic_wraps_and_never_traps(operation):
    check_kernel(TypedMap(operation, (None, None), ("int64",) * 3), all_pairs("int64"))


def test_comparisons_with_nans_and_signed_zeros():
    for operation in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        check_kernel(TypedMap(operation, (None, None), ("float32", "float32", "bool")), all_pairs("float32"))


def test_casts():
    for source, target in (*zip(TYPES, TYPES[::-1], strict=True), ("float32", "int64"), ("uint32", "float32")):
        check_kernel(TypedMap("Cast", (None,), (source, target)), all_pairs(source)[1:])


@every_cpu
def test_a_selection_broadcasts_inputs_and_constants(cpu):
    rng = np.random.default_rng(0)
    mask, x, y = (rng.integers(-9, 9, shape, np.int8) for shape in ((2, 1, 4, 21), (1, 3, 1, 21), (2, 3, 4, 1)))
    check_kernel(TypedMap("Where", (None, x, None), ("bool", "int8", "int8")), [mask > 0, y], cpu)


@pytest.mark.parametrize(("dtype", "index_type"), [("float32", "int64"), ("int8", "int32")])
def test_indices_outside_their_axis_read_its_ends(dtype, index_type):
    rng = np.random.default_rng(0)
    for _ in range(8):
        sizes, inner = pick(rng, (6,), (2, 3)), pick(rng, 1, 4)
        data = rng.integers(-99, 99, (1, 3, 6, inner)).astype(dtype)
        indices = rng.choice(extremes(index_type), (pick(rng, 1, 3), 5, pick(rng, 1, inner), len(sizes)))
        check_kernel(Take(sizes, (None, None), (dtype, index_type, dtype)), [data, indices])
        check_kernel(Take(sizes, (data, None), (index_type, dtype)), [indices])


@pytest.mark.parametrize(("largest", "prefers_last"), [(True, False), (False, True)])
def test_top_k_with_ties(largest, prefers_last):
    x = np.random.default_rng(0).choice(ODD_FLOATS, (1, 3, 40, 2))
    for count in (1, 2, 7, 40):
        check_kernel(TopK(count, largest, prefers_last), [x], threads=2)


@every_cpu
def test_float_max_pool(cpu):
    x = np.random.default_rng(0).choice(ODD_FLOATS, (2, 9, 8, 19))
    for window in (Window((3, 2), (2, 1), (1, 0, 1, 1)), Window((2, 2), (2, 3), (0, 1, 0, 0), (2, 1), True)):
        check_kernel(FloatMaxPool(window), [x], cpu, threads=2)
