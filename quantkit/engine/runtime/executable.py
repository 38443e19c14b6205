"""A plan made ready to run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from quantkit.engine.lowering.float_regions import with_native_floats
from quantkit.engine.lowering.source import Source
from quantkit.engine.passes.float_fusion import with_formulas_fused
from quantkit.engine.passes.fusion import in_fused_order
from quantkit.engine.passes.layout import assign_layouts
from quantkit.engine.passes.scheduling import with_float_nodes_grouped
from quantkit.engine.plan import Alias, ExecutionPlan, FloatNodes, HostCall, Layout, Task, Tensor
from quantkit.engine.runtime.stages import FloatStage, KernelStage, NumpyStage, Stage, in_layout
from quantkit.graph.edit import name_of
from quantkit.numerics.affine import Array

Outputs = dict[str, Any]
Run = Callable[[Mapping[str, Any], Array], Outputs]

# Roughly, the Python objects that are kept.
_STAGE_BYTES, _TASK_BYTES = 4096, 256


def as_tasks(plan: ExecutionPlan, source: Source) -> tuple[list[Task], dict[str, Tensor]]:
    """The plan after the passes, and the tensor of each output that is not a constant."""
    plan = with_native_floats(plan, source)
    if source.taps_only:
        plan = plan.only([name_of(value) for value in source.taps])
    tasks, outputs = assign_layouts(with_float_nodes_grouped(plan))
    return with_formulas_fused(tasks, outputs.values()), outputs


class Executable:
    """Holds nothing that a run changes, so several threads may run it at once, each with its own arena.

    `run` takes a feed and an arena, and returns arrays that share memory with nothing else.
    """

    def __init__(self, plan: ExecutionPlan, source: Source, threads: int, keep_tasks: bool = False) -> None:
        """`groups` has the tasks of each stage if they are to be kept. They take far more memory than the stages."""
        self._inputs, self._constants, self._source, self._threads = plan.inputs, plan.constants, source, threads
        tasks, self._outputs = as_tasks(plan, source)
        groups = self._grouped(tasks)
        last_read = {tensor: turn for turn, group in enumerate(groups) for t in group for tensor in t.inputs}
        last_read |= dict.fromkeys(self._outputs.values(), len(groups))
        self.stages: list[Stage] = []
        self._finished: dict[int, list[Tensor]] = defaultdict(list)
        for turn, group in enumerate(groups):
            written = dict.fromkeys(tensor for task in group for tensor in task.outputs)
            inputs = list(dict.fromkeys(tensor for task in group for tensor in task.inputs if tensor not in written))
            outputs = [tensor for tensor in written if last_read.get(tensor, turn) > turn]
            group[:] = in_fused_order(group, outputs)
            self.stages.append(self._stage(group, inputs, outputs))
            self._finished[turn] = [tensor for tensor in (*inputs, *written) if last_read.get(tensor, turn) == turn]
        self.arena_size = max((stage.arena_size for stage in self.stages), default=0)
        self.groups = groups if keep_tasks else []
        self.nbytes = sum(stage.nbytes + _STAGE_BYTES for stage in self.stages) + _TASK_BYTES * len(tasks)
        tensors = list(self._outputs.values())
        self._shared = {t for t in tensors if t in plan.inputs.values() or tensors.count(t) > 1}
        self._one_call = self._as_one_call()

    def _as_one_call(self) -> Run | None:
        """Most models are one native call on the caller's arrays. For the smallest, any more Python would show."""
        if len(self.stages) != 1 or not isinstance(stage := self.stages[0], KernelStage) or self._constants:
            return None
        fed, returned = ({tensor: name for name, tensor in own.items()} for own in (self._inputs, self._outputs))
        return None if self._shared else stage.by_name(fed, returned)

    def run(self, feed: Mapping[str, Any], arena: Array) -> Outputs:
        if self._one_call is not None:
            return self._one_call(feed, arena)
        values = {tensor: feed[name] for name, tensor in self._inputs.items()}
        for turn, stage in enumerate(self.stages):
            stage.run(values, arena)
            if turn < len(self.stages) - 1:
                for tensor in self._finished[turn]:
                    values.pop(tensor, None)
        results = {name: array.copy() for name, array in self._constants.items()}
        for name, tensor in self._outputs.items():
            result = in_layout(values[tensor], tensor, Layout.ORIGINAL)
            results[name] = result.copy() if tensor in self._shared else result
        return results

    def _grouped(self, tasks: list[Task]) -> list[list[Task]]:
        """Runs of operators. Every other task stands alone, as does each one on the reference device."""
        alone = self._source.options.device == "reference"
        runs = groupby(tasks, lambda task: task if alone or isinstance(task.work, FloatNodes | HostCall) else None)
        groups = [list(run) for _, run in runs]
        if self._source.options.device == "gpu":
            from quantkit.engine.runtime.gpu_stage import split_at_device

            return [part for group in groups for part in split_at_device(group)]
        return groups

    def _stage(self, tasks: list[Task], inputs: list[Tensor], outputs: list[Tensor]) -> Stage:
        work, device, cpu = tasks[0].work, self._source.options.device, self._source.options.cpu
        if isinstance(work, FloatNodes):
            return FloatStage(tasks[0], work, self._source, self._threads)
        if isinstance(work, HostCall) or device == "reference" or all(isinstance(t.work, Alias) for t in tasks):
            return NumpyStage(tasks)
        if device == "gpu":
            from quantkit.engine.runtime.gpu_stage import GpuStage, runs_on_gpu

            if any(map(runs_on_gpu, tasks)):
                return GpuStage(tasks, inputs, outputs, self._threads, cpu)
        return KernelStage(tasks, inputs, outputs, self._threads, cpu)
