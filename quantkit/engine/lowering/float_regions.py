"""Moves float nodes from ONNX Runtime to the engine's own float32 operators, so that one native call runs them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.engine.lowering import (
    dynamic_quantizers,
    float_formulas,
    float_layers,
    float_reductions,
    indexing,
    joining,
    resizing,
    typed_nodes,
)
from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.rules import RULES
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.floats import MAP_TYPES
from quantkit.engine.ops.operator import UnsupportedError, broadcast, supported
from quantkit.engine.ops.typed_map import OPERATIONS
from quantkit.engine.plan import ExecutionPlan, FloatNodes, Step, Tensor
from quantkit.graph.edit import is_op
from quantkit.graph.qdq import is_qdq
from quantkit.graph.traits import Kind, traits_of

BETWEEN_OTHERS = "It lies between two nodes of a session."
NO_KERNEL = "The engine has no kernel for this op."

FLOAT_RULES: dict[str, Callable[[FloatNode], list[Step]]] = {
    **dict.fromkeys(float_formulas.FORMULAS, float_formulas.elementwise),
    **dict.fromkeys(float_reductions.ALONG_ROWS, float_reductions.reduction),
    "ArgMax": indexing.arg_extreme,
    "ArgMin": indexing.arg_extreme,
    "AveragePool": float_reductions.average_pool,
    "BatchNormalization": float_formulas.batch_normalization,
    "Cast": float_formulas.cast,
    "Clip": float_formulas.clip,
    "Concat": joining.concat,
    "Conv": float_layers.convolution,
    "ConvTranspose": float_layers.transposed_convolution,
    "DequantizeLinear": float_formulas.quantizer,
    "DynamicQuantizeLinear": dynamic_quantizers.dynamic_quantizer,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "Gelu": float_formulas.gelu,
    "Gemm": float_layers.matrix_product,
    "InstanceNormalization": float_reductions.instance_normalization,
    "LayerNormalization": float_formulas.layer_normalization,
    "LogSoftmax": float_formulas.softmax,
    "LpNormalization": float_formulas.lp_normalization,
    "MatMul": float_layers.matrix_product,
    "MaxPool": float_reductions.max_pool,
    "Pad": joining.pad,
    "Pow": float_formulas.power,
    "QuantizeLinear": float_formulas.quantizer,
    "RMSNormalization": float_formulas.layer_normalization,
    "Resize": resizing.resize_floats,
    "Softmax": float_formulas.softmax,
    "TopK": indexing.top_k,
}


def with_native_floats(plan: ExecutionPlan, source: Source) -> ExecutionPlan:
    """The plan, which has a step for each float node, with those replaced that the engine has operators for."""
    if not source.runs_natively or source.options.memory == "low":
        return plan
    sites, native, left = {}, {}, {}
    expanded: dict[Tensor, Tensor] = {}
    for step in plan.steps:
        if isinstance(step.action, FloatNodes):
            sites[step] = site = FloatNode(source, next(iter(step.action.reasons)), step, step.action)
            try:
                native[step] = _native_steps(_without_expands(site, expanded))
            except UnsupportedError as refusal:
                left[step] = str(refusal)
            if is_op(site.node, "Expand") and step.action.changes:
                expanded[site.output] = site.tensor()
    for step in _inside_sessions(plan.steps, native) if left else ():
        del native[step]
        left[step] = BETWEEN_OTHERS
    writers = {step.outputs[0]: sites[step] for step in native}
    for site in (site for site in writers.values() if is_op(site.node, "DynamicQuantizeLinear")):
        native |= dynamic_quantizers.by_token(site, writers)
    steps: list[Step] = []
    views = Views(steps)
    for step in plan.steps:
        if step in left:
            steps.append(replace(step, action=replace(sites[step].action, reasons={sites[step].node: left[step]})))
        elif step in native and sites[step].action.changes:
            for output, changes in zip(step.outputs, sites[step].action.changes, strict=True):
                views.rearranged(step.name, sites[step].tensor(), changes, output)
        else:
            steps += native.get(step, [step])
    return replace(plan, steps=steps).only(plan.outputs)


def refusals(plan: ExecutionPlan) -> dict[ir.Node, str]:
    """For a result of `with_native_floats`: the nodes that need ONNX Runtime, and why the engine cannot run each."""
    reasons = (step.action.reasons.items() for step in plan.steps if isinstance(step.action, FloatNodes))
    return {node: reason for own in reasons for node, reason in own if reason != BETWEEN_OTHERS}


def _without_expands(site: FloatNode, expanded: dict[Tensor, Tensor]) -> FloatNode:
    """An op that broadcasts reads what an Expand reads, if its result keeps its shape."""
    broadcasts = traits_of(site.node).kind is Kind.BROADCASTING and site.output.known_shape
    if not broadcasts or expanded.keys().isdisjoint(site.step.inputs):
        return site
    reads = {name: expanded.get(x, x) for name, x in site.action.reads.items()}
    shorter = replace(site, action=replace(site.action, reads=reads))
    return shorter if broadcast(*(x.shape for x in shorter.operands)) == site.output.shape else site


def _native_steps(site: FloatNode) -> list[Step]:
    """There are none for a node that only moves values, as it may merge with those before it."""
    node, tensors = site.node, (*site.step.inputs, *site.step.outputs)
    has_rule = node.op_type in FLOAT_RULES or node.op_type in OPERATIONS or node.op_type in RULES
    supported(has_rule and (not node.domain or is_qdq(node)), NO_KERNEL)
    for x in tensors:
        supported(x.known_shape is not None and x.dtype, "One of its shapes depends on the data.")
        supported(all(x.shape), "One of its tensors is empty.")
    if site.action.changes:
        return []
    gives_floats = tensors[-1].dtype == "float32"
    if is_op(node, "Clip") and not gives_floats:
        return typed_nodes.integer_clip(site)
    as_formula = node.op_type in FLOAT_RULES and gives_floats and tensors[0].dtype in MAP_TYPES
    if node.op_type in OPERATIONS and not as_formula:
        return typed_nodes.typed_node(site)
    supported(node.op_type in FLOAT_RULES, site.action.reasons[node])
    return FLOAT_RULES[node.op_type](site)


def _inside_sessions(steps: Sequence[Step], native: dict[Step, list[Step]]) -> list[Step]:
    """The native steps between two of ONNX Runtime's that could be one session, as no integer step parts those."""
    depths: dict[Tensor, int] = {}
    behind: dict[Tensor, int] = {}
    floats = []
    for step in steps:
        depth = max((depths.get(x, 0) for x in step.inputs), default=0) + (not isinstance(step.action, FloatNodes))
        depths |= dict.fromkeys(step.outputs, depth)
        if isinstance(step.action, FloatNodes) and (step not in native or depth in map(behind.get, step.inputs)):
            behind |= dict.fromkeys(step.outputs, depth)
            floats.append(step)
    needed: set[Tensor] = set()
    inside = []
    for step in reversed(floats):
        if step not in native or not needed.isdisjoint(step.outputs):
            needed.update(x for x in step.inputs if behind.get(x) == behind[step.outputs[0]])
            inside += [step] * (step in native)
    return inside
