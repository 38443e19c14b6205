"""The layout pass: which tensors are held channel-last, and where they are converted.

Each step offers the layouts it can work in. A backward sweep tells each tensor what its readers would like, and a
forward sweep picks for each step the layout that most of its inputs already have. Steps then change their choice for
as long as that saves a conversion. A tensor is converted once, for all the readers that need it.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import prod
from typing import cast

import numpy as np

from quantkit.engine.lowering.rearrangement import Rearrangement
from quantkit.engine.lowering.views import View
from quantkit.engine.ops.movement import Transpose
from quantkit.engine.ops.typed_map import TYPES
from quantkit.engine.plan import (
    CONVERSION_COST,
    ExecutionPlan,
    HostCall,
    Kernel,
    Layout,
    Layouts,
    Step,
    Task,
    Tensor,
    Work,
)
from quantkit.numerics.affine import Array, LevelType

_OTHER = {Layout.ORIGINAL: Layout.NHWC, Layout.NHWC: Layout.ORIGINAL}
_AS_IT_IS = Layout.ORIGINAL, Layout.ORIGINAL


class _Assignment:
    """The layout in which each tensor is written, and how many readers need each layout."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.chosen: dict[Step, Layouts] = {}
        self.written = dict.fromkeys(plan.inputs.values(), Layout.ORIGINAL)
        self._readers: dict[Layout, dict[Tensor, int]] = {layout: defaultdict(int) for layout in Layout}
        self._readers[Layout.ORIGINAL] |= dict.fromkeys(plan.outputs.values(), 1)

    def choose(self, step: Step, layouts: Layouts) -> None:
        earlier, self.chosen[step] = self.chosen.get(step), layouts
        for tensor in step.inputs:
            self._readers[layouts[0]][tensor] += 1
            if earlier:
                self._readers[earlier[0]][tensor] -= 1
        for tensor in step.outputs:
            self.written[tensor] = layouts[1]

    def cost(self, step: Step, layouts: Layouts) -> int:
        """Choose the layouts, and count the step's own cost and the conversions of its tensors."""
        self.choose(step, layouts)
        cost = step.action.choices[layouts]
        for tensor in {*step.inputs, *step.outputs}:
            if tensor.has_two_layouts and self._readers[_OTHER[self.written[tensor]]][tensor]:
                cost += CONVERSION_COST
        return cost


def _costs_downstream(plan: ExecutionPlan, steps: list[Step]) -> dict[tuple[Tensor, Layout], int]:
    """How much more its readers pay if a tensor is written in this layout: at most one conversion."""
    totals: dict[tuple[Tensor, Layout], int] = defaultdict(int)
    for tensor in plan.outputs.values():
        totals[tensor, Layout.NHWC] += CONVERSION_COST * tensor.has_two_layouts
    for step in reversed(steps):
        behind = dict.fromkeys(_OTHER, 0)
        for tensor in step.outputs:
            extra = {layout: totals[tensor, layout] - totals[tensor, other] for layout, other in _OTHER.items()}
            for layout, cost in extra.items():
                totals[tensor, layout] = min(max(cost, 0), CONVERSION_COST * tensor.has_two_layouts)
                behind[layout] += totals[tensor, layout]
        costs = [(source, own + behind[result]) for (source, result), own in step.action.choices.items()]
        for layout in _OTHER:
            cost = min([own + CONVERSION_COST * (source is not layout) for source, own in costs])
            for tensor in step.inputs:
                totals[tensor, layout] += cost
    return totals


def _settle(plan: ExecutionPlan) -> _Assignment:
    assignment, steps = _Assignment(plan), []
    # A text model has nothing to settle, and is planned for many lengths.
    if all(isinstance(step.action, Rearrangement) or _AS_IT_IS in step.action.choices for step in plan.steps):
        for step in plan.steps:
            assignment.choose(step, _AS_IT_IS)
        return assignment
    for step in plan.steps:
        if any(tensor.has_two_layouts for tensor in (*step.inputs, *step.outputs)):
            steps.append(step)
        else:
            assignment.choose(step, min(step.action.choices, key=step.action.choices.__getitem__))
    downstream = _costs_downstream(plan, steps)
    for step in steps:
        costs = {
            layouts: assignment.cost(step, layouts) + sum(downstream[tensor, layouts[1]] for tensor in step.outputs)
            for layouts in step.action.choices
        }
        assignment.choose(step, min(costs, key=costs.__getitem__))
    flexible = [step for step in steps if len(step.action.choices) > 1]
    changed = True
    while changed:
        changed = False
        for step in flexible:
            current = assignment.chosen[step]
            best = min(dict.fromkeys((current, *step.action.choices)), key=partial(assignment.cost, step))
            assignment.choose(step, best)
            changed |= best != current
    return assignment


def _transposed(order: tuple[int, ...], x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(order))


def _conversion(tensor: Tensor, target: Layout) -> Task:
    """Levels are only moved, so the copy has the scale and zero point of the original."""
    work: Work
    if tensor.dtype in ("uint8", "int8"):
        batch, channels, *image = tensor.shape
        shapes = {Layout.ORIGINAL: (batch, channels, prod(image), 1), Layout.NHWC: (batch, prod(image), 1, channels)}
        operator = Transpose(cast(LevelType, tensor.dtype), to_channels_last=target is Layout.NHWC)
        work = Kernel(operator, (shapes[_OTHER[target]], shapes[target]))
    elif tensor.dtype in TYPES:
        work = Rearrangement(View.of(tensor.shape), tensor.dtype).configure((_OTHER[target], target))
    else:
        order = Layout.NHWC.order(len(tensor.shape))
        work = HostCall(partial(_transposed, order if target is Layout.NHWC else tuple(np.argsort(order))), "layout")
    return Task(f"{tensor.name} to {target.value}", work, (tensor,), (replace(tensor),), (_OTHER[target], target))


def assign_layouts(plan: ExecutionPlan) -> tuple[list[Task], dict[str, Tensor]]:
    """The steps as tasks, with the conversions among them, and the model's outputs in their original layout."""
    assignment = _settle(plan)
    tasks: list[Task] = []
    converted: dict[Tensor, Tensor] = {}

    def held_as(tensor: Tensor, layout: Layout) -> Tensor:
        if not tensor.has_two_layouts or assignment.written[tensor] is layout:
            return tensor
        if tensor not in converted:
            tasks.append(_conversion(tensor, layout))
            converted[tensor] = tasks[-1].outputs[0]
        return converted[tensor]

    for step in plan.steps:
        layouts = assignment.chosen[step]
        inputs = tuple(held_as(tensor, layouts[0]) for tensor in step.inputs)
        tasks.append(Task(step.name, step.action.configure(layouts), inputs, step.outputs, layouts))
    return tasks, {name: held_as(tensor, Layout.ORIGINAL) for name, tensor in plan.outputs.items()}
