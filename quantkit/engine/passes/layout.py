"""The layout pass: which tensors are held channel-last, and where they are converted.

Each step offers the layouts it can work in. A backward sweep tells each tensor what its readers would like, and a
forward sweep picks for each step the layout that most of its inputs already have. Steps then change their choice for
as long as that saves a conversion. A tensor is converted once, for all the readers that need it.
"""

from collections import Counter, defaultdict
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


class _Assignment:
    """The layout in which each tensor is written, and how many readers need each layout."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.chosen: dict[Step, Layouts] = {}
        self.written = dict.fromkeys(plan.inputs.values(), Layout.ORIGINAL)
        self._readers = Counter((tensor, Layout.ORIGINAL) for tensor in plan.outputs.values())

    def choose(self, step: Step, layouts: Layouts) -> None:
        if step in self.chosen:
            self._readers.subtract((tensor, self.chosen[step][0]) for tensor in step.inputs)
        self.chosen[step] = layouts
        self._readers.update((tensor, layouts[0]) for tensor in step.inputs)
        self.written.update(dict.fromkeys(step.outputs, layouts[1]))

    def cost(self, step: Step, layouts: Layouts) -> int:
        """Choose the layouts, and count the step's own cost and the conversions of its tensors."""
        self.choose(step, layouts)
        tensors = {tensor for tensor in (*step.inputs, *step.outputs) if tensor.has_two_layouts}
        conversions = sum(self._readers[tensor, _OTHER[self.written[tensor]]] > 0 for tensor in tensors)
        return step.action.choices[layouts] + CONVERSION_COST * conversions


def _costs_downstream(plan: ExecutionPlan) -> dict[tuple[Tensor, Layout], int]:
    """How much more its readers pay if a tensor is written in this layout: at most one conversion."""
    totals: dict[tuple[Tensor, Layout], int] = defaultdict(int)
    for tensor in plan.outputs.values():
        totals[tensor, Layout.NHWC] += CONVERSION_COST
    for step in reversed(plan.steps):
        for tensor in step.outputs:
            least = min(totals[tensor, layout] for layout in Layout)
            for layout in Layout:
                totals[tensor, layout] = min(totals[tensor, layout] - least, CONVERSION_COST * tensor.has_two_layouts)
        for layout in Layout:
            cost = min(
                own + CONVERSION_COST * (source != layout) + sum(totals[tensor, result] for tensor in step.outputs)
                for (source, result), own in step.action.choices.items()
            )
            for tensor in step.inputs:
                totals[tensor, layout] += cost
    return totals


def _settle(plan: ExecutionPlan) -> _Assignment:
    assignment, downstream = _Assignment(plan), _costs_downstream(plan)
    for step in plan.steps:
        costs = {
            layouts: assignment.cost(step, layouts) + sum(downstream[tensor, layouts[1]] for tensor in step.outputs)
            for layouts in step.action.choices
        }
        assignment.choose(step, min(costs, key=costs.__getitem__))
    flexible = [step for step in plan.steps if len(step.action.choices) > 1]
    changed = True
    while changed:
        changed = False
        for step in flexible:
            current = assignment.chosen[step]
            best = min((current, *step.action.choices), key=partial(assignment.cost, step))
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
        if assignment.written[tensor] is layout or not tensor.has_two_layouts:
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
