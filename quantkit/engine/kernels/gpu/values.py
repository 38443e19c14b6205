"""Dispatches around a generated WGSL function, `value(index)`, that gives one float32 of a tensor."""

from collections.abc import Sequence
from math import prod

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import INPUT_BUFFERS, Dispatch, Image, Shader, ceil_div, storage_offset
from quantkit.numerics.affine import Array

LARGEST = "3.4028234e38f"
_REDUCTIONS = {"sum": ("0.0", "a + b"), "largest": (f"-{LARGEST}", "max(a, b)"), "least": (LARGEST, "min(a, b)")}


def read(input: int, dtype: str, index: str) -> str:
    """WGSL for a value of an input, as a float32."""
    buffer, bits = INPUT_BUFFERS[input], 8 * np.dtype(dtype).itemsize
    if bits == 32:
        return f"bitcast<f32>({buffer}[{index}])" if dtype == "float32" else f"f32(bitcast<i32>({buffer}[{index}]))"
    word = f"{buffer}[({index}) / {32 // bits}]"
    word = f"bitcast<i32>({word})" if dtype == "int16" else word
    return f"(f32(extractBits({word}, u32({index}) % {32 // bits}u * {bits}u, {bits}u)) - {storage_offset(dtype)}.0)"


def each_value(
    label: str, body: str, inputs: Sequence[Image], y: Image, dtype: str, tables: Array, **parameters: int
) -> Dispatch:
    """`body` returns the output's value at `index`."""
    bits, size = 8 * np.dtype(dtype).itemsize, prod(y.shape)
    shader = Shader.of("each_value", BITS=bits, OFFSET=storage_offset(dtype)).after(_function(body))
    return _dispatch(label, shader, ceil_div(size * bits, 32 * 128), inputs, y, tables, size=size, **parameters)


def reduction(
    op: str, body: str, inputs: Sequence[Image], y: Image, tables: Array, count: int, step: int = 1, **parameters: int
) -> Dispatch:
    """Each output combines `count` of the values that `body` returns, which lie `step` apart. A sum has a `divisor`."""
    (neutral, combined), size = _REDUCTIONS[op], prod(y.shape)
    shares = 256 if count > 1024 and step == 1 else 16
    code = f"fn neutral() -> f32 {{ return {neutral}; }}\nfn combine(a: f32, b: f32) -> f32 {{ return {combined}; }}\n"
    shader = Shader.of("reduce", SHARES=shares).after(code + _function(body))
    parameters = {"divisor": 1, **parameters, "size": size, "count": count, "step": step}
    return _dispatch(op, shader, ceil_div(size * shares, 256), inputs, y, tables, **parameters)


def _function(body: str) -> str:
    return f"fn value(index: i32) -> f32 {{\n{body}\n}}"


def _dispatch(
    label: str, shader: Shader, workgroups: int, inputs: Sequence[Image], y: Image, tables: Array, /, **parameters: int
) -> Dispatch:
    words = np.concatenate([tables.ravel().view(np.int32), np.zeros(4, np.int32)])
    return Dispatch(label, shader, workgroups, parameters, tuple(x.slot for x in inputs), y.slot, tables=words)
