"""Float reductions, pools and InstanceNormalization on the engine's float32 operators."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.windows import pool_window
from quantkit.engine.ops import functions
from quantkit.engine.ops.floats import FloatConvolution, FloatMap, FloatMean
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.ops.pooling import FloatMaxPool
from quantkit.engine.plan import NEEDS_ORIGINAL, Kernel, Layout, Operation, Step, Tensor, four_axes
from quantkit.graph.edit import attribute, is_op, is_used

_FLOATS = "float32", "float32"

# Each takes the values, and their number.
ALONG_ROWS: dict[str, Callable[[Formula, int], Formula]] = {
    "GlobalAveragePool": functions.mean,
    "GlobalMaxPool": lambda x, _: apply("largest", x),
    "ReduceL1": lambda x, _: apply("sum", apply("abs", x)),
    "ReduceL2": lambda x, _: apply("sqrt", apply("sum", x * x)),
    "ReduceMax": lambda x, _: apply("largest", x),
    "ReduceMean": functions.mean,
    "ReduceMin": lambda x, _: apply("least", x),
    "ReduceSum": lambda x, _: apply("sum", x),
    "ReduceSumSquare": lambda x, _: apply("sum", x * x),
}


def reduction(site: FloatNode) -> list[Step]:
    """Along rows where a layout puts the axes last, by a mean where it makes them neighbours, or else after a copy."""
    x, y, axes = _input(site), site.output, _axes(site)
    count = prod(x.shape[axis] for axis in axes)
    inner = {layout: size for layout in Layout if (size := _behind(layout, x.shape, axes))}
    along_rows = {(layout, Layout.ORIGINAL): 0 for layout, size in inner.items() if size == 1}
    sums = is_op(site.node, "GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum")
    # A convolution leaves an image with its channels last, where a mean takes it as it is.
    if along_rows and not (sums and inner.get(Layout.NHWC, 1) > 1 and len(axes) > 1):
        operator = FloatMap(ALONG_ROWS[site.node.op_type](Formula.input(0), count), _FLOATS)
        shapes = ((1, 1, prod(y.shape), count), (1, 1, prod(y.shape), 1))
        return [Step(site.step.name, Operation.of(operator, along_rows, shapes), (x,), (y,))]
    if not (inner and sums):
        return site.along(axes, ALONG_ROWS[site.node.op_type])
    layout = max(inner, key=inner.__getitem__)
    rows = x.shape[min(axes, key=layout.order(len(x.shape)).index)] if len(axes) > 1 else 1
    outer, size = prod(y.shape) // inner[layout], inner[layout]
    kernel = Kernel(FloatMean(), ((outer, rows, count // rows, size), (outer, 1, 1, size)))
    action = Operation({(layout, Layout.ORIGINAL): 0}, lambda _: kernel)
    if is_op(site.node, "GlobalAveragePool", "ReduceMean"):
        return [Step(site.step.name, action, (x,), (y,))]
    squares, mean, total = Tensor(x.name, x.shape, x.dtype), Tensor(y.name, y.shape, y.dtype), np.float32(count)
    if is_op(site.node, "ReduceSum"):
        return [Step(site.step.name, action, (x,), (mean,)), site.mapped(Formula.__mul__, [mean, np.array(total)])]
    return [
        site.mapped(lambda x: x * x, [x], output=squares),
        Step(site.step.name, action, (squares,), (mean,)),
        site.mapped(lambda mean, count: apply("sqrt", mean * count), [mean, np.array(total)]),
    ]


def average_pool(site: FloatNode) -> list[Step]:
    """A depthwise convolution with ones, over the number of values in each window."""
    x, y = _input(site), site.output
    window, channels = pool_window(site.node, x.shape), x.shape[1]
    # A last window that `ceil_mode` adds reads more padding.
    image, sizes = (1, *x.shape[2:])[-2:], (1, *y.shape[2:])[-2:]
    reach = ((sizes[axis] - 1) * window.strides[axis] + window.span(axis) - window.pads[axis] for axis in (0, 1))
    after = (max(end - size, pad) for end, size, pad in zip(reach, image, window.pads[2:], strict=True))
    whole = replace(window, pads=(*window.pads[:2], *after), ceil_mode=False)
    supported(whole.output_size(*image) == sizes, "Its last window lies in the padding.")
    layer = site.source.remember(
        (site.node, whole, channels),
        lambda: FloatConvolution(np.ones((channels, 1, *window.kernel)), np.zeros(channels), whole, channels),
    )
    with_padding = bool(attribute(site.node, "count_include_pad"))
    rows, columns = (window.inside(axis, size, with_padding)[1] for axis, size in enumerate(image))
    counts = np.outer(rows, columns).reshape(y.shape[2:]).astype(np.float32)
    sums = Tensor(y.name, y.shape, y.dtype)
    dividing = site.mapped(Formula.__truediv__, [sums, counts if np.ptp(counts) else np.array(counts.flat[0])])
    return [Step(site.step.name, Operation.of(layer), (x,), (sums,)), dividing]


def max_pool(site: FloatNode) -> list[Step]:
    supported(not any(map(is_used, site.node.outputs[1:])), "Its indices are used.")
    x, y = _input(site), site.step.outputs[0]
    pool = FloatMaxPool(pool_window(site.node, x.shape))
    pool.output_shape(four_axes(Layout.NHWC.shape(x.shape)))
    return [Step(site.step.name, Operation.of(pool), (x,), (y,))]


def instance_normalization(site: FloatNode) -> list[Step]:
    x, count = _input(site), prod(site.tensor().shape[2:])
    gain, bias = (Formula.constant(np.reshape(np.asarray(site.constant(index)), (-1, 1))) for index in (1, 2))
    normal = functions.standardized(Formula.input(0), count, attribute(site.node, "epsilon", 1e-5))
    kernel = Kernel(FloatMap(apply("fma", normal, gain, bias), _FLOATS), ((x.shape[0], 1, x.shape[1], count),) * 2)
    return [Step(site.step.name, Operation(NEEDS_ORIGINAL, lambda _: kernel), (x,), (site.output,))]


def _input(site: FloatNode) -> Tensor:
    supported(site.tensor().dtype == "float32" and site.tensor().shape, "It is a scalar, or is not in float32.")
    return site.tensor()


def _axes(site: FloatNode) -> list[int]:
    rank = len(site.tensor().shape)
    if site.node.op_type.startswith("Global"):
        supported(rank > 2, "It has no image.")
        return list(range(2, rank))
    listed = attribute(site.node, "axes", ()) if (given := site.constant(1)) is None else given.tolist()
    supported(listed or not attribute(site.node, "noop_with_empty_axes"), "It reduces nothing.")
    return sorted({axis % rank for axis in listed} or range(rank))


def _behind(layout: Layout, shape: Shape, axes: list[int]) -> int | None:
    """How many values lie inside the axes in memory, if those are neighbours there and the others keep their order."""
    order = list(layout.order(len(shape)))
    places = sorted(map(order.index, axes))
    others = [axis for axis in order if axis not in axes and shape[axis] > 1]
    suits = places[-1] - places[0] < len(axes) and others == sorted(others)
    return prod(shape[axis] for axis in order[places[-1] + 1 :]) if suits else None
