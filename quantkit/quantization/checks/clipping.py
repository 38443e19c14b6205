"""The clipping that the test samples would suffer if they had not counted for the ranges.

Every sample counts for the ranges, since any one may hold a rare large value. That spares the test samples the clipping
that new ones meet, so it is measured apart, in the float model, and added to their error.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.editor import Editor
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.quantization.calibration import Calibration


def with_unseen_clipping(plan: Plan, calibration: Calibration) -> ir.Model | None:
    """A copy of the float model that clips as the plan would have without the test samples; None if it would not."""
    limits = {value: own for value in plan.affines if (own := _limits(value, plan, calibration)) is not None}
    if not limits:
        return None
    model = plan.model.clone()
    editor, values = Editor(model), values_by_name(model.graph)
    for original, (below, above) in limits.items():
        clipped = value = values[name_of(original)]
        uses, shape = list(value.uses()), (-1, *(1,) * (len(plan.shapes[original]) - 2))
        for op_type, ends in (("Max", -below), ("Min", above)):
            if np.isfinite(ends).any():
                bound = editor.constant("bound", ends.astype(np.float32).reshape(shape if len(ends) > 1 else ()))
                clipped = editor.add(op_type, "clipped", [clipped, bound])
        for node, index in uses:
            node.replace_input_with(index, clipped)
        if value.is_graph_output() and not value.is_graph_input():
            editor.pass_name(value, clipped, "unclipped")
    model.graph.sort()
    return model


def _limits(value: ir.Value, plan: Plan, calibration: Calibration) -> Array | None:
    """[2, channels]: each range, less what the test samples added to it. Infinite where that clips nothing more."""
    extents, factors = calibration.extents.get(name_of(value)), plan.factors.get(value, np.ones(1))
    if extents is None or not plan.placement.rounds(value) or value in plan.placement.run_time_scales:
        return None
    tested, others = (
        side if side.shape[1] == len(factors) else side.max(1, keepdims=True, initial=0) for side in extents
    )
    ranges = np.abs(np.sort(np.array(plan.affines[value].bounds)[:, None] / factors, axis=0))
    limits = ranges - np.maximum(tested - others, 0)
    # A range that is narrower than what was seen has been cut on purpose, and clips the test samples as it is.
    clips = (limits < tested) & (tested <= 1.001 * ranges) & (others < tested)
    return np.where(clips, limits, np.inf) if clips.any() else None
