"""A formula as dispatches: one for each reduction, and one for the result."""

from collections.abc import Sequence

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import INPUT_BUFFERS, Dispatch, Image, strides_of
from quantkit.engine.kernels.gpu.values import each_value, read, reduction
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import REDUCTIONS, Formula
from quantkit.engine.ops.operator import Shape
from quantkit.numerics.affine import Array

_PRIMITIVES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "fma": "fma({}, {}, {})",
    "abs": "abs({})",
    "sqrt": "sqrt({})",
    "max": "max({}, {})",
    "min": "min({}, {})",
    "if negative": "select({2}, {1}, {0} < 0.0)",
    "round": "round({})",
    "half power of two": "bitcast<f32>((i32(round({})) + 126) << 23u)",
    "bits": "f32(bitcast<i32>({}))",
    "level": "clamp(round({}) + {}, {}, {})",
}
_POSITION = """let pixel = divide(index, p.channels);
let row = divide(pixel.x, p.width);
let at = vec4(divide(row.x, p.height), row.y, pixel.y);"""


def fits_a_shader(operator: FloatMap) -> bool:
    """Each reduction's result takes a buffer, as an input does."""
    return len(operator.types) - 1 + sum(node.op in REDUCTIONS for node in operator.formula.parts) <= len(INPUT_BUFFERS)


def formula(operator: FloatMap, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    inputs, types, dispatches = list(inputs), list(operator.types[:-1]), []
    reduced: dict[Formula, int] = {}
    for node in (node for node in operator.formula.parts if node.op in REDUCTIONS):
        shape = FloatMap(node.operands[0], ()).output_shape(*(x.shape for x in inputs[: len(operator.types) - 1]))
        body, tables = _code(node.operands[0], inputs, types, reduced)
        result = Image.new((*shape[:3], 1), 4)
        dispatches.append(reduction(node.op, body, inputs, result, tables, shape[3], **_sizes(shape)))
        reduced[node] = len(inputs)
        inputs, types = [*inputs, result], [*types, "float32"]
    body, tables = _code(operator.formula, inputs, types, reduced)
    return [*dispatches, each_value("formula", body, inputs, y, operator.types[-1], tables, **_sizes(y.shape))]


def _sizes(shape: Shape) -> dict[str, int]:
    return {"height": shape[1], "width": shape[2], "channels": shape[3]}


def _code(end: Formula, inputs: list[Image], types: list[str], reduced: dict[Formula, int]) -> tuple[str, Array]:
    """The code holds no size or constant, so layers share it. The table has each leaf's place and strides."""
    needed = {end}
    for node in reversed(end.parts):
        if node in needed and node not in reduced:
            needed.update(node.operands)
    names = {node: f"v{number}" for number, node in enumerate(node for node in end.parts if node in needed)}
    leaves = [node for node in names if node in reduced or node.op in ("input", "constant")]
    lines, places, constants = [_POSITION], [], [np.zeros(0, np.float32)]
    for node, name in names.items():
        if node in leaves:
            number, record = reduced.get(node, node.leaf), 5 * leaves.index(node)
            strides = ", ".join(f"tables[{record + axis}]" for axis in range(1, 5))
            lines.append(f"let {name}_at = i32(tables[{record}] + dot(vec4<u32>(at), vec4({strides})));")
            if node.op == "constant":
                places += [5 * len(leaves) + sum(map(len, constants)), *strides_of(node.leaf.shape)]
                constants.append(node.leaf.ravel())
                lines.append(f"let {name} = bitcast<f32>(tables[{name}_at]);")
            else:
                places += [0, *strides_of(inputs[number].shape)]
                lines.append(f"let {name} = {read(number, types[number], f'{name}_at')};")
        elif node.op == "literal":
            lines.append(f"let {name} = f32({node.leaf!r});")
        else:
            lines.append(f"let {name} = {_PRIMITIVES[node.op].format(*(names[own] for own in node.operands))};")
    table = np.concatenate([np.array(places, np.int32), np.concatenate(constants).view(np.int32)])
    return "\n".join([*lines, f"return {names[end]};"]), table
