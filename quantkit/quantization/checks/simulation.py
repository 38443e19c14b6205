"""Copies of the float model that round or clip some tensors as a plan does, to measure that noise apart."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.editor import Editor
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan

# Elementwise ops in turn, each with its constant for each channel, if it has one.
_Ops = list[tuple[str, Array | None]]


def with_rounding(plan: Plan, tensors: Iterable[ir.Value]) -> ir.Model:
    """With only these tensors quantized."""

    def ops(value: ir.Value) -> _Ops:
        affine, (low, high) = plan.affines[value], _ranges(value, plan)
        steps = affine.scale / plan.factors.get(value, np.ones(1))
        return [("Max", -low), ("Min", high), ("Div", steps), ("Round", None), ("Mul", steps)]

    return _with_ops(plan, {value: ops(value) for value in tensors})


def with_unseen_clipping(plan: Plan, extents: Mapping[str, tuple[Array, Array]]) -> ir.Model | None:
    """With the clipping that the test samples would suffer if they had not counted for the ranges; None without any.

    Every sample counts for the ranges, since any one may hold a rare large value. That spares the test samples the
    clipping that new ones meet.
    """
    ops = dict[ir.Value, _Ops]()
    for value in (value for value in plan.tensor_noise if value not in plan.placement.run_time_scales):
        ranges, sides = _ranges(value, plan), extents.get(name_of(value), np.zeros((2, 2, 1)))
        tested, others = (s if s.shape == ranges.shape else s.max(1, keepdims=True, initial=0) for s in sides)
        # A range that is narrower than what was seen has been cut on purpose, and clips the test samples as it is.
        limits = ranges - np.maximum(np.minimum(tested, 2 * ranges) - others, 0)
        if (clips := (limits < tested) & (tested <= 1.001 * ranges) & (others < tested)).any():
            below, above = np.where(clips, limits, np.inf)
            ops[value] = [(op, ends) for op, ends in (("Max", -below), ("Min", above)) if np.isfinite(ends).any()]
    return _with_ops(plan, ops) if ops else None


def _ranges(value: ir.Value, plan: Plan) -> Array:
    """[2, channels]: how far the true values may go below and above zero."""
    return np.asarray(np.abs(plan.affines[value].bounds)[:, None] / plan.factors.get(value, np.ones(1)))


def _with_ops(plan: Plan, ops: Mapping[ir.Value, _Ops]) -> ir.Model:
    model = plan.model.clone()
    editor, values = Editor(model), values_by_name(model.graph)
    for original, own in ops.items():
        changed = value = values[name_of(original)]
        uses, shape = list(value.uses()), (-1, *(1,) * (len(plan.shapes[original]) - 2))
        for op_type, array in own:
            shaped = [] if array is None else [array.astype(np.float32).reshape(shape if len(array) > 1 else ())]
            changed = editor.add(op_type, "simulated", [changed, *(editor.constant("simulated", a) for a in shaped)])
        for node, index in uses:
            node.replace_input_with(index, changed)
        if value.is_graph_output() and not value.is_graph_input():
            editor.pass_name(value, changed, "exact")
    model.graph.sort()
    return model
