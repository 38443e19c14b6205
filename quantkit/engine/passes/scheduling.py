"""The order of the steps: as few changes between the kernels and ONNX Runtime as the graph allows."""

from collections import defaultdict
from dataclasses import replace

from quantkit.engine.plan import ExecutionPlan, FloatNodes, Step, Tensor


def with_float_nodes_grouped(plan: ExecutionPlan) -> ExecutionPlan:
    """The plan with one step for each ONNX Runtime session."""
    if not any(isinstance(step.action, FloatNodes) for step in plan.steps):
        return plan
    rounds = _rounds(plan.steps)
    last_read = {tensor: turn for turn, steps in enumerate(rounds) for step in steps for tensor in step.inputs}
    last_read |= dict.fromkeys(plan.outputs.values(), len(rounds))
    ordered: list[Step] = []
    for turn, steps in enumerate(rounds):
        if isinstance(steps[0].action, FloatNodes):
            outputs = [tensor for step in steps for tensor in step.outputs if last_read.get(tensor, turn) > turn]
            ordered.append(_joined(steps, outputs))
        else:
            ordered += steps
    return replace(plan, steps=ordered)


def _rounds(steps: list[Step]) -> list[list[Step]]:
    """Turns of engine steps and of float nodes. Each step takes the first turn that has its inputs."""
    ready: dict[Tensor, int] = {}
    turns: dict[Step, int] = {}
    for step in steps:
        earliest = max((ready.get(tensor, 0) for tensor in step.inputs), default=0)
        turns[step] = earliest + (earliest % 2 != isinstance(step.action, FloatNodes))
        ready.update(dict.fromkeys(step.outputs, turns[step]))
    # Float nodes then wait as long as they can, which gathers the heads of a detector in one session.
    last = max(turns.values(), default=0) | 1
    due: dict[Tensor, int] = {}
    for step in reversed(steps):
        if isinstance(step.action, FloatNodes):
            latest = min(due.get(tensor, last) for tensor in step.outputs)
            turns[step] = latest - (latest % 2 == 0)
        for tensor in step.inputs:
            due[tensor] = min(due.get(tensor, last), turns[step])
    rounds = defaultdict(list)
    for step in steps:
        rounds[turns[step]].append(step)
    return [rounds[turn] for turn in sorted(rounds)]


def _joined(steps: list[Step], outputs: list[Tensor]) -> Step:
    parts = [step.action for step in steps if isinstance(step.action, FloatNodes)]
    computed = {tensor.name for step in steps for tensor in step.outputs}
    action = FloatNodes(
        {node: reason for part in parts for node, reason in part.reasons.items()},
        {name: tensor for part in parts for name, tensor in part.reads.items() if name not in computed},
        {name: array for part in parts for name, array in part.constants.items()},
        all(part.elementwise for part in parts),
    )
    return Step(steps[0].name, action, tuple(action.reads.values()), tuple(outputs))
