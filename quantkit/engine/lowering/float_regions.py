"""Moves float nodes from ONNX Runtime to the engine's own float32 operators, so that one native call runs them all."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from quantkit.engine.lowering import dynamic_quantizers, float_formulas, float_layers, float_reductions, resizing
from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.views import longest_merge
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.plan import ExecutionPlan, FloatNodes, Step, Tensor
from quantkit.graph.edit import is_op
from quantkit.graph.qdq import is_qdq

# A view holds coordinates for each index of an axis. With 33 million, planning took 7 s and 1 GB.
_LONGEST_VIEW = 2**22

FLOAT_RULES: dict[str, Callable[[FloatNode], list[Step]]] = {
    **dict.fromkeys(float_formulas.FORMULAS, float_formulas.elementwise),
    **dict.fromkeys(float_reductions.ALONG_ROWS, float_reductions.reduction),
    "AveragePool": float_reductions.average_pool,
    "BatchNormalization": float_formulas.batch_normalization,
    "Cast": float_formulas.cast,
    "Clip": float_formulas.clip,
    "Concat": float_layers.concat,
    "Conv": float_layers.convolution,
    "ConvTranspose": float_layers.transposed_convolution,
    "DequantizeLinear": float_formulas.quantizer,
    "DynamicQuantizeLinear": dynamic_quantizers.dynamic_quantizer,
    "Gemm": float_layers.matrix_product,
    "InstanceNormalization": float_reductions.instance_normalization,
    "LayerNormalization": float_formulas.layer_normalization,
    "MatMul": float_layers.matrix_product,
    "Pad": float_layers.pad,
    "Pow": float_formulas.power,
    "QuantizeLinear": float_formulas.quantizer,
    "Resize": resizing.resize_floats,
    "Softmax": float_formulas.softmax,
}


def with_native_floats(plan: ExecutionPlan, source: Source) -> ExecutionPlan:
    """The plan, which has a step for each float node, with those replaced that the engine has operators for."""
    if not source.has_integer_work or source.options.memory == "low":
        return plan
    sites, native = {}, {}
    for step in plan.steps:
        if isinstance(step.action, FloatNodes):
            sites[step] = FloatNode(source, next(iter(step.action.reasons)), step, step.action)
            with suppress(UnsupportedError):
                native[step] = _native_steps(sites[step])
    for step in _inside_sessions(plan.steps, native):
        del native[step]
    writers = {step.outputs[0]: sites[step] for step in native}
    for site in (site for site in writers.values() if is_op(site.node, "DynamicQuantizeLinear")):
        native |= dynamic_quantizers.by_token(site, writers)
    steps: list[Step] = []
    views = Views(steps)
    for step in plan.steps:
        steps += native.get(step, [step])
        if step in native and isinstance(step.action, FloatNodes):
            for output, changes in zip(step.outputs, step.action.changes, strict=False):
                views.rearranged(step.name, step.inputs[0], changes, output)
    return replace(plan, steps=steps).only(plan.outputs)


def _native_steps(site: FloatNode) -> list[Step]:
    """There are none for a node that only moves values, as it may merge with those before it."""
    node, tensors = site.node, (*site.step.inputs, *site.step.outputs)
    supported(
        all(x.known_shape is not None and all(x.shape) and x.dtype for x in tensors), "A shape is unknown or empty."
    )
    if site.action.changes:
        too_long = (
            is_op(node, "Flatten", "Reshape") and longest_merge(site.tensor().shape, site.output.shape) > _LONGEST_VIEW
        )
        supported(not too_long, "Its view would take too long to plan.")
        return []
    supported(node.op_type in FLOAT_RULES and (not node.domain or is_qdq(node)), "There is no operator.")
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
