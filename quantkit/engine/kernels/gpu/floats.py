"""The float32 operators other than formulas, and the product of two activations."""

from collections.abc import Sequence
from math import prod

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import Dispatch, Image, Shader, ceil_div, strides_of, window_parameters
from quantkit.engine.kernels.gpu.values import LARGEST, each_value, read, reduction
from quantkit.engine.ops.floats import FloatBlend, FloatConcat, FloatConvolution, FloatMean
from quantkit.engine.ops.movement import Gather
from quantkit.engine.ops.pooling import FloatMaxPool
from quantkit.engine.ops.products import FloatMatMul, MatMul

_NO_TABLES = np.zeros(0, np.int32)


def float_convolution(layer: FloatConvolution, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    (x,), (outputs, depth, *_), pixels = inputs, layer.weights.shape, prod(y.shape[:3])
    blocks, group_outputs = ceil_div(outputs, 4), outputs // layer.groups
    rows = np.vstack([layer.bias, layer.weights.transpose(2, 3, 1, 0).reshape(-1, outputs)])
    constants = np.pad(rows, ((0, 0), (0, 4 * blocks - outputs))).view(np.int32)
    parameters = window_parameters(layer.window, x, y) | {"pixels": pixels, "blocks": blocks, "depth": depth}
    parameters |= {"inputs": x.shape[3], "outputs": outputs, "group_outputs": group_outputs}
    shader = Shader.of("float_convolution", MIXED=layer.groups > 1 and group_outputs % 4 > 0)
    workgroups = ceil_div(ceil_div(pixels, 4) * blocks, 128)
    return [Dispatch("float32 convolution", shader, workgroups, parameters, (x.slot,), y.slot, constants)]


def product(operator: FloatMatMul | MatMul, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    left, right = (read(number, operator.types[number], at) for number, at in enumerate(("a + k", "b + k * p.columns")))
    term, result, terms = f"{left} * {right}", "total", np.zeros(3, np.float32)
    if isinstance(operator, MatMul):
        term = f"(i32({left}) - p.left_zero) * (i32({right}) - p.right_zero)"
        result, terms = "f32(total) * bitcast<f32>(tables[0])", np.array([operator.scale], np.float32)
    zeros = (operator.left.zero_point, operator.right.zero_point) if isinstance(operator, MatMul) else (0, 0)
    body = f"""let column = divide(index, p.columns);
        let row = divide(column.x, p.rows);
        let matrix = divide(row.x, p.matrices);
        let a = dot(matrix, vec2(p.left_outer, p.left_inner)) + row.y * p.depth;
        let b = dot(matrix, vec2(p.right_outer, p.right_inner)) + column.y;
        var total = {"0" if isinstance(operator, MatMul) else "0.0"};
        for (var k = 0; k < p.depth; k++) {{ total += {term}; }}
        return {result};"""
    sizes = {"matrices": y.shape[1], "rows": y.shape[2], "columns": y.shape[3], "depth": inputs[0].shape[3]}
    for side, x, zero in zip(("left", "right"), inputs, zeros, strict=True):
        outer, inner, *_ = strides_of(x.shape)
        sizes |= {f"{side}_outer": outer, f"{side}_inner": inner, f"{side}_zero": zero}
    return [each_value("product", body, inputs, y, "float32", terms, **sizes)]


def mean(operator: FloatMean, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    _, height, width, channels = inputs[0].shape
    body, count = f"return {read(0, 'float32', 'index')};", height * width
    return [reduction("sum", body, inputs, y, _NO_TABLES, count, channels, divisor=count)]


def max_pool(operator: FloatMaxPool, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    seen = read(0, "float32", "((image.x * p.height + at.x) * p.width + at.y) * p.channels + pixel.y")
    body = f"""let pixel = divide(index, p.channels);
        let row = divide(pixel.x, p.output_width);
        let image = divide(row.x, p.output_height);
        let corner = vec2(image.y * p.stride_down - p.top, row.y * p.stride_across - p.left);
        var largest = -{LARGEST};
        for (var tap = 0; tap < p.taps; tap++) {{
            let at = corner + divide(tap, p.kernel_width) * vec2(p.dilation_down, p.dilation_across);
            if all(at >= vec2(0)) && all(at < vec2(p.height, p.width)) {{ largest = max(largest, {seen}); }}
        }}
        return largest;"""
    sizes = window_parameters(operator.window, inputs[0], y)
    return [each_value("maximum", body, inputs, y, "float32", _NO_TABLES, channels=y.shape[3], **sizes)]


def blend(operator: FloatBlend, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    start, end = (read(0, "float32", f"(row + i32(tables[record + {i}])) * p.channels + pixel.y") for i in (0, 1))
    body = f"""let pixel = divide(index, p.channels);
        let row = divide(pixel.x, p.columns).x * p.width;
        let record = divide(pixel.x, p.columns).y * 3;
        return mix({start}, {end}, bitcast<f32>(tables[record + 2]));"""
    records = np.stack([operator.before, operator.after, operator.share.view(np.int32)], 1).astype(np.int32)
    sizes = {"channels": y.shape[3], "columns": y.shape[2], "width": inputs[0].shape[2]}
    return [each_value("blend", body, inputs, y, "float32", records, **sizes)]


def gather(operator: Gather, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    body = f"""let at = divide(index, p.columns);
        return {read(0, operator.dtype, "i32(tables[at.x] + tables[p.rows + at.y])")};"""
    offsets = np.concatenate([operator.rows, operator.columns]).astype(np.int32)
    return [each_value("gather", body, inputs, y, operator.dtype, offsets, rows=y.shape[0], columns=y.shape[3])]


def concat(operator: FloatConcat, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    lines, sizes, constants, number = ["var at = divide(index, p.columns);"], {}, [np.zeros(0, np.float32)], 0
    for place, part in enumerate(operator.parts):
        index = f"p.start{place} + at.x * p.width{place} + at.y"
        value = read(number, "float32", index) if part is None else f"bitcast<f32>(tables[{index}])"
        lines.append(f"if at.y < p.width{place} {{ return {value}; }}\nat.y -= p.width{place};")
        sizes[f"start{place}"] = 0 if part is None else sum(map(len, constants))
        sizes[f"width{place}"] = (inputs[number] if part is None else part).shape[-1]
        constants += [] if part is None else [part.ravel()]
        number += part is None
    body = "\n".join([*lines, "return 0.0;"])
    return [each_value("join", body, inputs, y, "float32", np.concatenate(constants), columns=y.shape[3], **sizes)]
