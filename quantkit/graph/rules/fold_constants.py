"""f(c1, c2, ...) = c: a node whose inputs are all constants is run once, here."""

import math

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.builder import Builder
from quantkit.graph.edit import bodies, name_of, sole_consumer
from quantkit.graph.qdq import is_qdq
from quantkit.graph.registry import ANY_OP, Refusal, Replacement, rewrite_rule
from quantkit.graph.session import Session
from quantkit.graph.traits import is_random

# A few bytes of ConstantOfShape or Expand can ask for gigabytes, so folding may add only so much to a model.
MAX_GROWTH_ELEMENTS = 2**25
_GROWTH = "quantkit.folded_elements"


@rewrite_rule(ANY_OP)
def fold_constants(node: ir.Node, build: Builder) -> Replacement:
    inputs = [value for value in node.inputs if value is not None]
    if not inputs or any(value.const_value is None for value in inputs):
        return None
    # Random ops must not freeze, and a QDQ model's weights must stay quantized.
    if is_random(node) or is_qdq(node) or node.op_type == "Identity" or any(True for _ in bodies(node)):
        return None
    outputs = [value for value in node.outputs if value.name]
    if len(outputs) != len(node.outputs) or any(value.dtype == ir.DataType.STRING for value in outputs):
        return None
    assert node.graph is not None
    added = _elements(outputs) - sum(_elements([value]) for value in inputs if sole_consumer(value) is node)
    if (growth := node.graph.meta.get(_GROWTH, 0) + added) > MAX_GROWTH_ELEMENTS and added > 0:
        raise Refusal(f"folding would add more than {MAX_GROWTH_ELEMENTS:,} elements to the model")
    try:
        results = Session.of_nodes([node], [name_of(value) for value in outputs]).run({})
    except ModelError as error:
        raise Refusal(str(error)) from error
    node.graph.meta[_GROWTH] = growth
    return [build.constant(array) for array in results.values()]


def _elements(values: list[ir.Value]) -> int:
    shapes = [value.shape.numpy() for value in values if value.shape is not None and value.shape.is_static()]
    if len(shapes) != len(values):
        raise Refusal("the size of its result is not known ahead")
    return sum(map(math.prod, shapes))
