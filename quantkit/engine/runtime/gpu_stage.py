"""Integer tasks on the GPU. The CPU quantizes float inputs on the way, which leaves a quarter of the bytes to send."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quantkit.engine.kernels.gpu.device import open_device
from quantkit.engine.kernels.gpu.dispatch import Dispatch, Image, Slot
from quantkit.engine.kernels.gpu.program import GpuProgram
from quantkit.engine.kernels.gpu.schedule import GpuStep, has_shader, schedule
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.passes.memory import owners
from quantkit.engine.plan import Alias, Kernel, Task, Tensor
from quantkit.engine.runtime.stages import KernelStage, Values
from quantkit.numerics.affine import Array


def _is(task: Task, operator: type) -> bool:
    return isinstance(task.work, Kernel) and isinstance(task.work.operator, operator)


def runs_on_gpu(task: Task) -> bool:
    return isinstance(task.work, Kernel) and has_shader(task.work.operator)


def split_at_device(tasks: list[Task]) -> list[list[Task]]:
    """Parts that each make one trip to the device or none. Work on the host waits until a trip needs its result."""
    parts: list[list[Task]] = []
    trip: list[Task] = []
    after: list[Task] = []
    on_device: set[Tensor] = set()
    on_host: set[Tensor] = set()
    for task in tasks:
        quantizes = _is(task, Quantize)
        if not (quantizes or runs_on_gpu(task) or isinstance(task.work, Alias)):
            after.append(task)
            on_host.update(task.outputs)
            continue
        if not on_host.isdisjoint(task.inputs) or (quantizes and not on_device.isdisjoint(task.inputs)):
            parts += [trip, after]
            trip, after, on_device, on_host = [], [], set(), set()
        trip.append(task)
        on_device.update(task.outputs)
    return [part for part in (*parts, trip, after) if part]


class GpuStage:
    """One trip to the device. Its buffers are made on the first run."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Tensor], outputs: Sequence[Tensor], threads: int, cpu: str | None
    ) -> None:
        quantizing = [task for task in tasks if _is(task, Quantize)]
        others = [task for task in tasks if not _is(task, Quantize)]
        owner = {tensor: tensor for tensor in outputs} | owners(others)
        slots = {tensor: Slot(tensor.nbytes) for tensor in owner.values()}
        computed = {task.outputs[0] for task in others}
        self._sent = {tensor: slot for tensor, slot in slots.items() if tensor not in computed}
        self._fetched = {tensor: slots[owner[tensor]] for tensor in outputs}
        self._host = KernelStage(quantizing, inputs, list(self._sent), threads, cpu)
        self.arena_size, self.nbytes = self._host.arena_size, self._host.nbytes
        steps = {}
        for task in others:
            if isinstance(task.work, Kernel):
                held = (slots[owner[tensor]] for tensor in (*task.inputs, *task.outputs))
                *read, written = map(Image, held, task.kernel_shapes)
                steps[task] = GpuStep(task.work.operator, tuple(read), written)
        self._layers = {t.outputs[0]: s.operator for t, s in steps.items() if isinstance(s.operator, Convolution)}
        planned = schedule(list(steps.values()), self._fetched.values())
        self._dispatches = [dispatch for dispatches in planned for dispatch in dispatches]
        labels = dict(zip([*quantizing, *steps], [*self._host.kernels, *map(_label, planned)], strict=True))
        self.kernels = [labels.get(task, "none") for task in tasks]

    @cached_property
    def _program(self) -> GpuProgram:
        return GpuProgram(open_device(), self._dispatches, list(self._sent.values()), list(self._fetched.values()))

    def run(self, values: Values, arena: Array) -> None:
        results = self._program.run(self._host.run_into_arena(values, arena))
        for tensor, data in zip(self._fetched, results, strict=True):
            if tensor.dtype in ("uint8", "int8"):
                values[tensor] = (data ^ np.uint8(128 * (tensor.dtype == "int8"))).view(tensor.dtype)
            else:
                layer = self._layers[tensor]
                values[tensor] = layer.output_stage.apply(data.view(np.int32).reshape(-1, layer.output_channels))


def _label(dispatches: Sequence[Dispatch]) -> str:
    return f"WGSL {' + '.join(dict.fromkeys(d.label for d in dispatches))}" if dispatches else "fused"
