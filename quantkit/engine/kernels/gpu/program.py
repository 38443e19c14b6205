"""Dispatches with their buffers on a device. Tensors stay there from the first dispatch to the last."""

from collections.abc import Sequence
from itertools import accumulate, chain, islice, repeat
from threading import Lock
from typing import Any

import numpy as np

from quantkit.engine.kernels.gpu.device import Device
from quantkit.engine.kernels.gpu.dispatch import INPUT_BUFFERS, Dispatch, Slot, ceil_div
from quantkit.numerics.affine import Array

_GRAIN = 16


def _rounded(size: int) -> int:
    return ceil_div(size, _GRAIN) * _GRAIN


def share_buffers(dispatches: Sequence[Dispatch], inputs: Sequence[Slot], outputs: Sequence[Slot]) -> list[list[Slot]]:
    """Slots that are never needed at the same time, in lists that each get one buffer."""
    last_read = {slot: index for index, dispatch in enumerate(dispatches) for slot in dispatch.inputs}
    last_read |= dict.fromkeys(outputs, len(dispatches))
    buffers = [[slot] for slot in inputs]
    held, free = {slots[0]: slots for slots in buffers}, list[list[Slot]]()
    for index, dispatch in enumerate(dispatches):
        if not free:
            buffers.append([])
            free.append(buffers[-1])
        held[dispatch.output] = free.pop()
        held[dispatch.output].append(dispatch.output)
        free += [held.pop(slot) for slot in dict.fromkeys(dispatch.inputs) if last_read[slot] == index]
    return buffers


class GpuProgram:
    """Runs of one program take turns, since they share its buffers."""

    def __init__(
        self, device: Device, dispatches: Sequence[Dispatch], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self._device, self._inputs, self._outputs, self._turn = device, inputs, outputs, Lock()
        self._starts = [0, *accumulate(_rounded(slot.size) for slot in outputs)]
        self._buffers: dict[Slot, Any] = {}
        with device.reporting():
            for slots in share_buffers(dispatches, inputs, outputs):
                buffer = self._empty(max(slot.size for slot in slots), "STORAGE|COPY_SRC|COPY_DST")
                self._buffers |= dict.fromkeys(slots, buffer)
            self._results = self._empty(self._starts[-1], "MAP_READ|COPY_DST")
            self._calls = [self._call(dispatch) for dispatch in dispatches]
            self._commands = self._encoded()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The bytes of each output, from those of each input."""
        queue = self._device.native.queue
        with self._turn, self._device.reporting():
            for slot, data in zip(self._inputs, inputs, strict=True):
                queue.write_buffer(self._buffers[slot], 0, _whole_words(data))
            commands, self._commands = self._commands or self._encoded(), None
            queue.submit([commands])
            mapping = self._results.map_async("READ")
            try:
                # Commands can be submitted only once, so the next run's are encoded while the device is busy.
                self._commands = self._encoded()
            finally:
                mapping.sync_wait()
                data = np.frombuffer(self._results.read_mapped(), np.uint8)
                self._results.unmap()
        return [data[start : start + slot.size] for slot, start in zip(self._outputs, self._starts, strict=False)]

    def _empty(self, size: int, usage: str) -> Any:
        self._device.check_size(_rounded(size))
        return self._device.native.create_buffer(size=_rounded(size), usage=usage)

    def _filled(self, array: Array, usage: str = "STORAGE") -> Any:
        buffer = self._empty(array.nbytes, f"{usage}|COPY_DST")
        self._device.native.queue.write_buffer(buffer, 0, _whole_words(array))
        return buffer

    def _call(self, dispatch: Dispatch) -> tuple[Any, Any, tuple[int, int]]:
        rows = ceil_div(dispatch.workgroups, self._device.widest_dispatch)
        in_row = ceil_div(dispatch.workgroups, rows)
        parameters = dispatch.parameters | {"groups_in_row": in_row, "workgroups": dispatch.workgroups}
        constants, tables = map(self._filled, (dispatch.constants, dispatch.tables))
        buffers = (
            self._filled(np.array(list(parameters.values()), np.int32), "UNIFORM"),
            *islice(chain(map(self._buffers.get, dispatch.inputs), repeat(tables)), len(INPUT_BUFFERS)),
            constants,
            tables,
            self._buffers[dispatch.output],
        )
        entries = [{"binding": index, "resource": {"buffer": buffer}} for index, buffer in enumerate(buffers)]
        group = self._device.native.create_bind_group(layout=self._device.bindings, entries=entries)
        return self._device.pipeline(dispatch.shader, list(parameters)), group, (in_row, rows)

    def _encoded(self) -> Any:
        encoder = self._device.native.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, workgroups in self._calls:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()
        for slot, start in zip(self._outputs, self._starts, strict=False):
            encoder.copy_buffer_to_buffer(self._buffers[slot], 0, self._results, start, _rounded(slot.size))
        return encoder.finish()


def _whole_words(array: Array) -> Array:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
