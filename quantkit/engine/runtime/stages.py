"""The parts that a plan runs as: native programs, ONNX Runtime sessions and numpy calls.

Stages hand each other numpy arrays, each in the layout that its writer chose.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from quantkit.engine.kernels.program import Program
from quantkit.engine.kernels.threads import never_freed_in_a_child
from quantkit.engine.lowering.source import Source
from quantkit.engine.plan import Alias, FloatNodes, HostCall, Kernel, Layout, Task, Tensor
from quantkit.engine.runtime.placement import Placement, place
from quantkit.errors import ModelError
from quantkit.graph.edit import bodies
from quantkit.numerics.affine import Array

Values = dict[Tensor, Any]

# Waking a helper takes tens of microseconds, and costs the caller a few.
CYCLES_A_THREAD = 75_000
_WORTH_THREADS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "ConvInteger", "MatMulInteger", "Einsum", "LSTM", "GRU")


class Stage(Protocol):
    """`kernels` names what runs each task. The stage needs `arena_size` bytes, which are its own during `run`.

    `nbytes` is the memory that it holds for its input shapes alone.
    """

    kernels: list[str]
    arena_size: int
    nbytes: int

    def run(self, values: Values, arena: Array) -> None:
        """Read the inputs from `values`, and put the outputs there."""


def in_layout(array: Any, tensor: Tensor, layout: Layout) -> Any:
    """The array with the axes of the layout. Its elements are already in that order."""
    return array if tensor.known_shape is None else array.reshape(layout.shape(tensor.known_shape))


def useful_threads(placed: Placement, threads: int) -> int:
    """As many of these as the work pays for."""
    return max(1, min(threads, placed.cycles // CYCLES_A_THREAD))


class KernelStage:
    """Operators as one native call on the caller's arrays."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Tensor], outputs: Sequence[Tensor], threads: int, cpu: str | None
    ) -> None:
        self._inputs, self._outputs, placed = inputs, outputs, place(tasks, inputs, outputs)
        self._program = Program(placed.steps, useful_threads(placed, threads), cpu, placed.before, placed.after)
        self.nbytes, self.arena_size = self._program.nbytes, self._program.sizes[0]
        names = iter(self._program.kernels)
        self.kernels = [next(names) if isinstance(task.work, Kernel) else "none" for task in tasks]

    def run(self, values: Values, arena: Array) -> None:
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in self._outputs]
        self._program.run([arena, *(np.ascontiguousarray(values[tensor]) for tensor in self._inputs), *results])
        values.update(zip(self._outputs, results, strict=True))

    def by_name(
        self, fed: Mapping[Tensor, str], returned: Mapping[Tensor, str]
    ) -> Callable[[Mapping[str, Any], Array], dict[str, Any]]:
        """The stage as a function from a feed and an arena to outputs."""
        program, names = self._program, [fed[tensor] for tensor in self._inputs]
        outputs = [(returned[tensor], tensor.shape, np.dtype(tensor.dtype)) for tensor in self._outputs]

        def run(feed: Mapping[str, Any], arena: Array) -> dict[str, Any]:
            memories, results = [arena], {}
            for name in names:
                memories.append(feed[name])
            for name, shape, dtype in outputs:
                results[name] = result = np.empty(shape, dtype)
                memories.append(result)
            program.run(memories)
            return results

        return run


class NumpyStage:
    """Host calls, and the plain reference of each operator."""

    arena_size = nbytes = 0

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self.kernels = ["none" if isinstance(task.work, Alias) else "numpy" for task in tasks]

    def run(self, values: Values, arena: Array) -> None:
        for task in self._tasks:
            inputs = [values[tensor] for tensor in task.inputs]
            if isinstance(task.work, Kernel):
                result = task.work.operator.reference(*map(np.reshape, inputs, task.kernel_shapes))
            elif isinstance(task.work, HostCall):
                result = task.work.function(in_layout(inputs[0], task.inputs[0], task.layouts[0]))
            else:
                result = inputs[0].copy()
            values[task.outputs[0]] = np.ascontiguousarray(result)


class FloatStage:
    """One ONNX Runtime session."""

    arena_size = nbytes = 0

    def __init__(self, task: Task, nodes: FloatNodes, source: Source, threads: int) -> None:
        self.kernels = ["ONNX Runtime"]
        self._task, self._names = task, list(nodes.reads)
        self._constants = {**source.constants.feed, **nodes.constants}
        heavy = any(node.op_type in _WORTH_THREADS or any(bodies(node)) for node in nodes.reasons)
        self._session = source.session(list(nodes.reasons), [t.name for t in task.outputs], threads if heavy else 1)
        if heavy and threads > 1:
            never_freed_in_a_child.add(self._session)

    def run(self, values: Values, arena: Array) -> None:
        layout, feed = self._task.layouts[0], dict(self._constants)
        for name, tensor in zip(self._names, self._task.inputs, strict=True):
            feed[name] = in_layout(values[tensor], tensor, layout)
        results = self._session.run(feed)
        for tensor in self._task.outputs:
            values[tensor] = result = results[tensor.name]
            if tensor.known_shape is not None and result.shape != layout.shape(tensor.known_shape):
                raise ModelError(
                    f"ONNX gives tensor {tensor.name!r} the shape {list(tensor.shape)}, but ONNX Runtime computes "
                    f"{list(result.shape)}. Export the node that makes it with explicit sizes."
                )
