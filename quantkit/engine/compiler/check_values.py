"""The inputs that the check program makes for itself, and the sums by which it knows the right outputs."""

from collections.abc import Sequence

import numpy as np

from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import C_TYPES
from quantkit.numerics.affine import Array


def check_feed(inputs: Sequence[Port]) -> dict[str, Array]:
    """What `input_formula` gives."""
    return {port.name: _values(port).astype(port.dtype).reshape(port.shape) for port in inputs}


def input_formula(port: Port) -> str:
    """Element `i`, in C. Floats have all sizes up to 128, to suit any range. Wide integers may be indices."""
    if port.dtype.startswith("float"):
        return "(float)((int)(mixed(i) >> 24) - 128) / (float)(1 << (mixed(i) >> 20 & 15))"
    return f"({C_TYPES[port.dtype]})(mixed(i) >> {_shift(port)})"


def checksum(output: Array) -> int:
    """As the check program computes it."""
    if output.dtype == np.float32:
        output = np.where(np.isnan(output), np.float32(np.nan), output)
    bits = output.reshape(-1).view(f"u{output.itemsize}").astype(np.uint64)
    return int((bits * np.arange(1, 2 * bits.size, 2, dtype=np.uint64)).sum())


def _values(port: Port) -> Array:
    index = np.arange(port.count, dtype=np.uint32) * np.uint32(2654435761)
    mixed = ((index ^ index >> 15) * np.uint32(2246822519)).astype(np.int64)
    if port.dtype.startswith("float"):
        return np.asarray(((mixed >> 24) - 128) / (1 << (mixed >> 20 & 15)))
    return mixed >> _shift(port)


def _shift(port: Port) -> int:
    return {"int8": 24, "uint8": 24, "int16": 16, "uint16": 16}.get(port.dtype, 31)
