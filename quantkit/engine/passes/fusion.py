"""Puts each table and residual Add right behind its convolution, where the kernel applies it to the finished tile.

Every value is still rounded to 8 bits between the two, so fusion changes no result.
"""

from collections import Counter
from collections.abc import Collection

from quantkit.engine.ops.arithmetic import Binary
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution, FloatMap
from quantkit.engine.ops.table import Table
from quantkit.engine.plan import Kernel, Task, Tensor


def replaceable_inputs(task: Task) -> list[Tensor]:
    """The inputs that the task's output may be written over."""
    if not isinstance(task.work, Kernel) or not isinstance(task.work.operator, Table | Binary | FloatMap):
        return []
    (y,), (*shapes, own) = task.outputs, task.kernel_shapes
    return [x for x, shape in zip(task.inputs, shapes, strict=True) if shape == own and x.nbytes == y.nbytes]


def in_fused_order(tasks: list[Task], kept: Collection[Tensor]) -> list[Task]:
    """A convolution waits until the other operands of what follows it are there. `kept` tensors stay whole."""
    readers = Counter([*(tensor for task in tasks for tensor in task.inputs), *kept])
    chains: dict[Tensor, list[Task]] = {}
    open_since: dict[Tensor, int] = {}
    for position, task in enumerate(tasks):
        ends = [tensor for tensor in replaceable_inputs(task) if tensor in open_since and readers[tensor] == 1]
        chain = chains.pop(max(ends, key=open_since.__getitem__)) if ends else []
        chain.append(task)
        chains[task.outputs[0]] = chain
        if isinstance(chain[0].work, Kernel) and isinstance(chain[0].work.operator, Convolution | FloatConvolution):
            open_since[task.outputs[0]] = position
    return [task for chain in chains.values() for task in chain]
