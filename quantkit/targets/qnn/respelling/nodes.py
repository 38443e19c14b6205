"""Goes through a quantized model whose shapes are fixed."""

from collections.abc import Callable

import onnx_ir as ir

from quantkit.graph.edit import is_op, is_used, remove_unused, required_input
from quantkit.graph.editor import Editor
from quantkit.graph.shapes import infer_node, infer_shapes
from quantkit.numerics.affine import Affine
from quantkit.targets.qdq.activations import SIGMOID_RANGES
from quantkit.targets.qdq.units import units
from quantkit.targets.qdq.weight_nodes import round_trip
from quantkit.targets.qnn.respelling import filters, floats, movement, pools, resizing
from quantkit.targets.qnn.respelling.chain import Chain

Respelling = Callable[[Chain], None]


def _part_from_product(chain: Chain) -> None:
    """The NPU fuses x * Sigmoid(x), and at 16 bits garbles some sizes, such as 10x10. A Convert parts them."""
    node, x, affine = chain.node, required_input(chain.node), chain.affine
    if affine and affine.bits == 16 and any(is_op(reader, "Mul") for reader in x.consumers()):
        logit = Affine.covering(*SIGMOID_RANGES[16], affine.dtype)
        node.replace_input_with(0, round_trip(chain.editor, x, logit, f"{node.name}_logit")[1])


_OF_ANY: dict[str, Respelling] = {
    "ArgMax": movement.arg_extreme,
    "ArgMin": movement.arg_extreme,
    "AveragePool": pools.pool,
    "Conv": filters.convolution,
    "ConvTranspose": filters.transposed_convolution,
    "Gather": movement.gather,
    "MaxPool": pools.pool,
    "Pad": movement.pad,
    "Resize": resizing.resize,
    "Sigmoid": _part_from_product,
}
_OF_FLOATS: dict[str, Respelling] = {
    "Conv": floats.weighted_sum,
    "LayerNormalization": floats.layer_norm,
    "Sub": floats.subtraction,
}


def respell(model: ir.Model) -> None:
    """In place."""
    editor, integer = Editor(model), {unit.node for unit in units(model.graph)}
    for node in [node for node in model.graph if not node.domain]:
        # Sizes that a pool has left open are known once it is respelled.
        infer_node(node, model.opset_imports)
        for respellings in (_OF_ANY,) if node in integer else (_OF_FLOATS, _OF_ANY):
            if node.op_type in respellings and is_used(node.outputs[0]):
                respellings[node.op_type](Chain(editor, node, node in integer))
    remove_unused(model.graph)
    floats.part_inputs(model.graph, editor)
    model.graph.sort()
    infer_shapes(model)
