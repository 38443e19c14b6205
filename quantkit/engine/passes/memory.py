"""Where in one arena each tensor lives. A place is used again once its last reader is done."""

from bisect import insort
from collections.abc import Collection, Sequence

from quantkit.engine.kernels.steps import ALIGNMENT
from quantkit.engine.passes.fusion import replaceable_inputs
from quantkit.engine.plan import Alias, Task, Tensor


class _Arena:
    def __init__(self) -> None:
        self._taken: list[tuple[int, int]] = []

    def take(self, size: int) -> tuple[int, int]:
        """The lowest gap that is large enough."""
        start = 0
        for first, end in self._taken:
            if first - start >= size:
                break
            start = end
        place = start, start + -(-size // ALIGNMENT) * ALIGNMENT
        insort(self._taken, place)
        return place

    def release(self, place: tuple[int, int]) -> None:
        self._taken.remove(place)


def is_levels(tensor: Tensor) -> bool:
    return tensor.dtype in ("uint8", "int8")


def owners(tasks: Sequence[Task]) -> dict[Tensor, Tensor]:
    """For each tensor, the one whose bytes it is: itself, unless it is an alias."""
    owner: dict[Tensor, Tensor] = {}
    for task in tasks:
        for tensor in task.inputs:
            owner.setdefault(tensor, tensor)
        owner[task.outputs[0]] = owner[task.inputs[0]] if isinstance(task.work, Alias) else task.outputs[0]
    return owner


def plan_memory(tasks: Sequence[Task], inputs: Sequence[Tensor], kept: Collection[Tensor]) -> dict[Tensor, int]:
    """The offset of each tensor. `inputs` are written before the first task, and `kept` read after the last.

    Those among them that are not 8-bit have no offset: they are arrays of their own, as are their aliases.
    """
    owner, arena = {tensor: tensor for tensor in inputs} | owners(tasks), _Arena()
    last_read = {owner[tensor]: index for index, task in enumerate(tasks) for tensor in task.inputs}
    last_read |= {owner[tensor]: len(tasks) for tensor in kept}
    places = {tensor: arena.take(tensor.nbytes) for tensor in inputs if is_levels(tensor)}
    previous = None
    for index, task in enumerate(tasks):
        (output,) = task.outputs
        if isinstance(task.work, Alias):
            continue
        read = [owner[tensor] for tensor in task.inputs]
        finished = [tensor for tensor in dict.fromkeys(read) if last_read[tensor] == index and tensor in places]
        spare = [owner[tensor] for tensor in replaceable_inputs(task) if owner[tensor] in finished]
        in_arena = is_levels(output) or last_read[output] < len(tasks)
        if in_arena and spare and len(set(read)) == len(read):
            # Writing over what the task before wrote is what lets the kernel fuse the two.
            replaced = next((tensor for tensor in spare if tensor is previous), spare[0])
            finished.remove(replaced)
            places[output] = places[replaced]
        elif in_arena:
            places[output] = arena.take(output.nbytes)
        for tensor in finished:
            arena.release(places[tensor])
        previous = output
    return {tensor: places[source][0] for tensor, source in owner.items() if source in places}
