"""A whole model as one call table, or the reason why it cannot be one."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import C_TYPES
from quantkit.engine.kernels.call_table import CallTable
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.calls import Machine
from quantkit.engine.lowering.float_regions import NO_KERNEL, refusals, with_native_floats
from quantkit.engine.lowering.rules import lower
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.operator import Shape
from quantkit.engine.passes.fusion import in_fused_order
from quantkit.engine.plan import FloatNodes, HostCall, Tensor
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
    if any(isinstance(task.work, FloatNodes | HostCall) for task in tasks):
        raise _refusal(refusals(with_native_floats(plan, source)))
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


def _refusal(reasons: Mapping[ir.Node, str]) -> ModelError:
    """The first node of each op type. Those without a kernel lead, since the others often just follow from them."""
    by_type = dict[str, ir.Node]()
    for node in reasons:
        by_type.setdefault(node.op_type, node)
    shown = sorted(by_type.values(), key=lambda node: reasons[node] != NO_KERNEL)[:_NODES_SHOWN]
    lines = [f"  {describe(node)}: {reasons[node]}" for node in shown]
    more = [f"  and {len(reasons) - len(lines)} more"] if len(reasons) > len(lines) else []
    way_out = (
        "End the model before that with `quantkit quantize --outputs TENSOR,...` and do the rest in your own code, "
        "or export it with other ops. As it is, the file still runs in `quantkit.Engine`."
    )
    return ModelError("\n".join(["An object has no ONNX Runtime, which this model needs for:", *lines, *more, way_out]))
