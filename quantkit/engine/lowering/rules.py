"""The table of rules, and the walk over a model that applies them.

A rule adds the steps of one node. If it cannot, it raises an UnsupportedError that says why, and the node runs in
float. Any other error is a fault of the model or of the engine, and stops the lowering.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering import elementwise, images, layers, movement, products, quantizers, resizing
from quantkit.engine.lowering.floats import add_float_node, fold_from_shapes
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.lowering.weights_only import keep_weights_packed
from quantkit.engine.ops.operator import Shape, UnsupportedError, supported
from quantkit.engine.plan import ExecutionPlan, Tensor
from quantkit.errors import ModelError
from quantkit.graph.edit import name_of
from quantkit.graph.qdq import is_qdq
from quantkit.graph.traits import traits_of

Rule = Callable[[Lowering, ir.Node], None]

RULES: dict[str, Rule] = {
    "AveragePool": images.average_pool,
    "BatchNormalization": elementwise.batch_normalization,
    "Cast": quantizers.cast,
    "Concat": movement.concat,
    "Conv": layers.conv,
    "ConvInteger": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    "DepthToSpace": movement.depth_to_space,
    "DequantizeLinear": quantizers.dequantize_linear,
    "Expand": movement.expand,
    "Flatten": movement.flatten,
    "Gather": movement.gather,
    "Gemm": layers.fully_connected,
    "GlobalAveragePool": images.average_pool,
    "GlobalMaxPool": images.max_pool,
    "Identity": movement.identity,
    "MatMul": products.mat_mul,
    "MatMulInteger": layers.fully_connected,
    "MaxPool": images.max_pool,
    "Pad": movement.pad,
    "QuantizeLinear": quantizers.quantize_linear,
    "ReduceMean": images.reduce_mean,
    "Reshape": movement.reshape,
    "Resize": resizing.resize,
    "Slice": movement.slice_,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Squeeze": movement.squeeze,
    "Tile": movement.tile,
    "Transpose": movement.transpose,
    "Unsqueeze": movement.unsqueeze,
}


def lower(source: Source, shapes: Mapping[str, Shape | None], state: Lowering | None = None) -> ExecutionPlan:
    """The steps that compute the outputs from inputs of these shapes, with one step for each float node.

    A caller that wants to know what became of each node passes a fresh `state`.
    """
    state = state or Lowering(source)
    inputs = {}
    for value in source.model.graph.inputs:
        if value not in source.constants:
            name = name_of(value)
            dtype = value.type.dtype.numpy().name if isinstance(value.type, ir.TensorType) else None
            inputs[name] = Tensor(name, shapes[name], dtype)
            state.receive(value, inputs[name])
    for node in source.nodes:
        if node not in state.taken_in and not fold_from_shapes(state, node):
            _lower_node(state, node)
    outputs = {name_of(value): state.tensors[value] for value in source.outputs if value in state.tensors}
    constants = {name_of(v): np.asarray(state.known(v)) for v in source.outputs if v not in state.tensors}
    for value in source.taps:
        if value in state.tensors:
            held = state.quantized.get(value)
            outputs[name_of(value)] = held.levels if held else state.tensors[value]
        else:
            constants[name_of(value)] = np.asarray(state.known(value))
    # Lowering offers several ways to each tensor, of which few are needed.
    return ExecutionPlan(inputs, state.steps, outputs, constants).only(outputs)


def _lower_node(state: Lowering, node: ir.Node) -> None:
    rule = elementwise.elementwise if traits_of(node).elementwise else RULES.get(node.op_type)
    try:
        supported(state.source.runs_natively, "The model has no quantized activations.")
        if rule is None or (node.domain and not is_qdq(node)):
            raise UnsupportedError("The engine has no integer form of it.")
        rule(state, node)
    except UnsupportedError as refusal:
        if not keep_weights_packed(state, node):
            add_float_node(state, node, str(refusal))
    except ModelError as error:
        raise ModelError(
            f"The {node.op_type} node {node.name or name_of(node.outputs[0])!r} cannot run. {error}"
        ) from error
