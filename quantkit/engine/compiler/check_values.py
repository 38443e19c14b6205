"""The inputs that the check program makes for itself, and the sums by which it knows the right outputs."""

from math import prod

import numpy as np

from quantkit.engine.compiler.templates import C_TYPES
from quantkit.engine.ops.operator import Shape
from quantkit.numerics.affine import Array


def input_formula(dtype: str) -> str:
    """Element `i`, in C. Floats have all sizes up to 128, to suit any range. Wide integers may be indices: 0 or 1."""
    if dtype.startswith("float"):
        return "(float)((int)(mixed(i) >> 24) - 128) / (float)(1 << (mixed(i) >> 20 & 15))"
    return f"({C_TYPES[dtype]})(mixed(i) >> {_shift(dtype)})"


def check_input(shape: Shape, dtype: str) -> Array:
    """What `input_formula` gives."""
    index = np.arange(prod(shape), dtype=np.uint32) * np.uint32(2654435761)
    mixed = ((index ^ index >> 15) * np.uint32(2246822519)).astype(np.int64)
    values = ((mixed >> 24) - 128) / (1 << (mixed >> 20 & 15)) if dtype.startswith("float") else mixed >> _shift(dtype)
    return np.asarray(values).astype(dtype).reshape(shape)


def checksum(output: Array) -> int:
    """As the check program computes it."""
    if output.dtype == np.float32:
        output = np.where(np.isnan(output), np.float32(np.nan), output)
    bits = output.reshape(-1).view(f"u{output.itemsize}").astype(np.uint64)
    return int((bits * np.arange(1, 2 * bits.size, 2, dtype=np.uint64)).sum())


def _shift(dtype: str) -> int:
    return {"int8": 24, "uint8": 24, "int16": 16, "uint16": 16}.get(dtype, 31)
