"""A whole model as one call table, or the reason why it cannot be one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import C_TYPES
from quantkit.engine.kernels.call_table import CallTable
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.calls import Machine
from quantkit.engine.lowering.rules import lower
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.operator import Shape
from quantkit.engine.passes.fusion import in_fused_order
from quantkit.engine.plan import FloatNodes, HostCall, Task, Tensor
from quantkit.engine.runtime.executable import as_tasks
from quantkit.engine.runtime.placement import place
from quantkit.engine.runtime.stages import useful_threads
from quantkit.errors import ModelError
from quantkit.graph.edit import describe, name_of
from quantkit.numerics.affine import Array

_NODES_SHOWN = 5


class WholeModel(NamedTuple):
    """The table's memories are the arena, the inputs and the outputs."""

    table: CallTable
    inputs: list[Port]
    outputs: list[Port]


def whole_model(source: Source, shapes: Mapping[str, Shape], cpu: Cpu, threads: int) -> WholeModel:
    """Planned as the engine plans it, for an instruction set that this machine need not have."""
    plan = lower(source, shapes)
    tasks, computed = as_tasks(plan, source)
    _require_kernels(tasks)
    results: dict[str, Tensor | Array] = {**plan.constants, **computed}
    inputs = [(value, plan.inputs[name_of(value)]) for value in source.model.graph.inputs]
    outputs = [(value, results[name_of(value)]) for value in source.outputs]
    ports = [Port.of(value, end.shape, str(end.dtype), source) for value, end in (*inputs, *outputs)]
    for port in ports:
        if port.dtype not in C_TYPES:
            raise ModelError(f"Tensor {port.name!r} is {port.dtype}, which C lacks. Export it as float32.")
    placed = place(in_fused_order(tasks, computed.values()), [x for _, x in inputs], [y for _, y in outputs])
    table = CallTable(placed.steps, Machine(cpu, useful_threads(placed, threads)), placed.before, placed.after)
    return WholeModel(table, ports[: len(inputs)], ports[len(inputs) :])


def _require_kernels(tasks: Sequence[Task]) -> None:
    lines = []
    for task in tasks:
        if isinstance(task.work, FloatNodes):
            lines += [f"{describe(node)}: {reason}" for node, reason in task.work.reasons.items()]
        elif isinstance(task.work, HostCall):
            lines.append(f"{task.name!r}: {task.work.description}")
    if lines:
        raise ModelError("\n".join(["These nodes need ONNX Runtime:", *lines[:_NODES_SHOWN]]))
