"""Checks on a sample that rewriting kept a model's function."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import all_nodes, bodies, describe, name_of, values_by_name, values_read
from quantkit.graph.precision import uses_float16
from quantkit.graph.session import Session
from quantkit.graph.traits import is_random
from quantkit.numerics.affine import Array

_FLOAT32_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 2e-2


def _agree(expected: object, actual: object, tolerance: float) -> bool:
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return True  # A sequence or a map, which no rule touches.
    if expected.shape != actual.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(expected, actual))
    finite = np.isfinite(expected)
    wanted, found = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    # The second term is for a tensor that is all but zero, as what is left of a cancellation is.
    return bool(np.linalg.norm(wanted - found) <= tolerance * (np.linalg.norm(wanted) + 1e-3 * np.sqrt(wanted.size)))


def _random_values(graph: ir.Graph) -> set[ir.Value]:
    random: set[ir.Value] = set()
    for node in graph:
        inside = [node, *(inner for body in bodies(node) for inner in all_nodes(body))]
        if any(is_random(inner) for inner in inside) or not random.isdisjoint(values_read(node)):
            random.update(node.outputs)
    return random


def _first_fault(
    original: ir.Model, rewritten: ir.Model, sample: Mapping[str, Array], tolerance: float
) -> ir.Node | None:
    """Cut the model at each tensor that kept its name, and feed each piece what the original had there."""
    pieces, known = rewritten.clone(), values_by_name(original.graph)
    cuts = [value for node in pieces.graph for value in node.outputs if value.name in known]
    cuts = [value for value in cuts if isinstance(value.type, ir.TensorType)]
    names = [name_of(value) for value in cuts]
    expected = Session(original, names, optimize=False).run(sample)
    feed = dict(sample)
    for value in cuts:
        stand_in = ir.Value(name=f"{value.name}\0original", type=value.type)
        for reader, index in value.uses():
            reader.replace_input_with(index, stand_in)
        pieces.graph.inputs.append(stand_in)
        feed[name_of(stand_in)] = expected[name_of(value)].astype((value.dtype or ir.DataType.FLOAT).numpy())
    actual, random = Session(pieces, names, optimize=False).run(feed), _random_values(pieces.graph)
    for name, value in zip(names, cuts, strict=True):
        if value in random or _agree(expected[name], actual[name], tolerance):
            continue
        before, after = known[name].producer(), value.producer()
        assert after is not None
        if before is None or _signature(before) != _signature(after):
            return after
        # The op is the original's, so it only magnifies a rounding, unless its operands were changed.
        operands = zip(_operands(original, before, sample), _operands(pieces, after, feed), strict=True)
        if not all(_agree(wanted, found, tolerance) for wanted, found in operands):
            return after
    return None


def _signature(node: ir.Node) -> tuple[object, ...]:
    plain = [attr for _, attr in sorted(node.attributes.items()) if attr.type != ir.AttributeType.GRAPH]
    absent = [value is None for value in node.inputs]
    return node.domain, node.op_type, absent, [ir.serde.serialize_attribute(attr) for attr in plain]


def _operands(model: ir.Model, node: ir.Node, feed: Mapping[str, Array]) -> list[Array]:
    names = [name_of(value) for value in node.inputs if value is not None]
    arrays = Session(model, names, optimize=False).run(feed)
    return [arrays[name] for name in names]


def check_equivalent(
    original: ir.Model, expected: Mapping[str, Array], rewritten: ir.Model, sample: Mapping[str, Array]
) -> None:
    """Raise unless the rewritten model gives the `expected` outputs, which the original gave for the sample.

    Rounding can flip an ArgMax or a box in NMS, and random ops never repeat. So outputs that differ are not yet a
    fault: one of the rewritten pieces must differ on its own.
    """
    tolerance = _FLOAT16_TOLERANCE if uses_float16(original) else _FLOAT32_TOLERANCE
    actual = Session(rewritten, optimize=False, arena=False).run(sample)
    # A class or an empty list of boxes can be the same by luck.
    telling = all(
        isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size for array in expected.values()
    )
    if telling and all(_agree(expected[name], actual[name], tolerance) for name in expected):
        return
    if (fault := _first_fault(original, rewritten, sample, tolerance)) is not None:
        raise ModelError(
            f"Rewriting the model changed tensor {fault.outputs[0].name!r}, the output of {describe(fault)}. "
            "If a rule of yours rewrites that node, correct it; otherwise report this fault in quantkit."
        )
