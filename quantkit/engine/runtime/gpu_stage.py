"""Tasks on the GPU. The CPU quantizes float inputs on the way, which leaves a quarter of the bytes to send."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quantkit.engine.kernels.gpu.device import open_device
from quantkit.engine.kernels.gpu.dispatch import Dispatch, Image, Slot
from quantkit.engine.kernels.gpu.program import GpuProgram
from quantkit.engine.kernels.gpu.schedule import GpuStep, has_shader, schedule
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution
from quantkit.engine.ops.products import FloatMatMul, MatMul
from quantkit.engine.passes.memory import is_levels, owners
from quantkit.engine.plan import Alias, Kernel, Task, Tensor
from quantkit.engine.runtime.stages import KernelStage, Values
from quantkit.numerics.affine import Array


def _operator(task: Task) -> object:
    return task.work.operator if isinstance(task.work, Kernel) else None


def _has_shader(task: Task) -> bool:
    return isinstance(task.work, Kernel) and has_shader(task.work.operator)


def runs_on_gpu(task: Task) -> bool:
    """Whether the task is worth a trip to the device by itself: it multiplies, or it works on levels alone."""
    multiplies = isinstance(_operator(task), Convolution | FloatConvolution | FloatMatMul | MatMul)
    return _has_shader(task) and (multiplies or all(map(is_levels, (*task.inputs, *task.outputs))))


def _on_device(tasks: Sequence[Task]) -> set[Task]:
    """Other float work stays on the device only where it would otherwise part one trip from the next."""
    behind: set[Tensor] = set()
    for task in tasks:
        if runs_on_gpu(task) or not task.inputs or not behind.isdisjoint(task.inputs):
            behind.update(task.outputs)
    needed: set[Tensor] = set()
    chosen = set()
    for task in reversed(tasks):
        possible = _has_shader(task) or isinstance(task.work, Alias)
        if runs_on_gpu(task) or (possible and task.outputs[0] in behind and task.outputs[0] in needed):
            needed.update(task.inputs)
            chosen.add(task)
    return chosen


def split_at_device(tasks: list[Task]) -> list[list[Task]]:
    """Parts that each make one trip to the device or none. Work on the host waits until a trip needs its result."""
    parts: list[list[Task]] = []
    trip: list[Task] = []
    after: list[Task] = []
    in_trip: set[Tensor] = set()
    on_host: set[Tensor] = set()
    on_device = _on_device(tasks)
    for task in tasks:
        quantizes = isinstance(_operator(task), Quantize) and task not in on_device
        renames = isinstance(task.work, Alias) and is_levels(task.outputs[0]) and not in_trip.isdisjoint(task.inputs)
        if not (task in on_device or renames or (quantizes and in_trip.isdisjoint(task.inputs))):
            after.append(task)
            on_host.update(task.outputs)
            continue
        if not on_host.isdisjoint(task.inputs):
            parts += [trip, after]
            trip, after, in_trip, on_host = [], [], set(), set()
        trip.append(task)
        in_trip.update(task.outputs)
    return [part for part in (*parts, trip, after) if part]


class GpuStage:
    """One trip to the device. Its buffers are made on the first run."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Tensor], outputs: Sequence[Tensor], threads: int, cpu: str | None
    ) -> None:
        quantizing = [task for task in tasks if isinstance(_operator(task), Quantize) and task.inputs[0] in inputs]
        others = [task for task in tasks if task not in quantizing]
        owner = {tensor: tensor for tensor in outputs} | owners(others)
        slots = {tensor: Slot(tensor.nbytes) for tensor in owner.values()}
        computed = {task.outputs[0] for task in others}
        sent = [tensor for tensor in slots if tensor not in computed]
        self._levels, self._floats = [x for x in sent if is_levels(x)], [x for x in sent if not is_levels(x)]
        self._sent = [slots[tensor] for tensor in (*self._levels, *self._floats)]
        self._fetched = {tensor: slots[owner[tensor]] for tensor in outputs}
        self._host = KernelStage(quantizing, inputs, self._levels, threads, cpu)
        self.arena_size, self.nbytes = self._host.arena_size, self._host.nbytes
        steps = {}
        for task in others:
            if isinstance(task.work, Kernel):
                held = (slots[owner[tensor]] for tensor in (*task.inputs, *task.outputs))
                *read, written = map(Image, held, task.kernel_shapes)
                steps[task] = GpuStep(task.work.operator, tuple(read), written)
        read_slots = {x.slot for step in steps.values() for x in step.inputs}
        last = (step for step in steps.values() if step.output.slot not in read_slots)
        self._sums = {step.output.slot: step.operator for step in last if isinstance(step.operator, Convolution)}
        planned = schedule(list(steps.values()), self._fetched.values())
        self._dispatches = [dispatch for dispatches in planned for dispatch in dispatches]
        labels = dict(zip([*quantizing, *steps], [*self._host.kernels, *map(_label, planned)], strict=True))
        self.kernels = [labels.get(task, "none") for task in tasks]

    @cached_property
    def _program(self) -> GpuProgram:
        return GpuProgram(open_device(), self._dispatches, self._sent, list(self._fetched.values()))

    def run(self, values: Values, arena: Array) -> None:
        quantized = dict(values)
        self._host.run(quantized, arena)
        sent = [*(_flipped(quantized[x].reshape(-1), x) for x in self._levels), *(values[x] for x in self._floats)]
        for (tensor, slot), data in zip(self._fetched.items(), self._program.run(sent), strict=True):
            if is_levels(tensor):
                values[tensor] = _flipped(data, tensor).view(tensor.dtype)
            elif (layer := self._sums.get(slot)) is not None:
                values[tensor] = layer.output_stage.apply(data.view(np.int32).reshape(-1, layer.output_channels))
            else:
                values[tensor] = data.view(str(tensor.dtype)).copy()


def _flipped(data: Array, tensor: Tensor) -> Array:
    """Shaders hold an int8 level plus 128."""
    return np.asarray(data.view(np.uint8) ^ np.uint8(128 * (tensor.dtype == "int8")))


def _label(dispatches: Sequence[Dispatch]) -> str:
    return f"WGSL {' + '.join(dict.fromkeys(d.label for d in dispatches))}" if dispatches else "fused"
