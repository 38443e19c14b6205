"""The parts that a plan runs as: native programs, ONNX Runtime sessions and numpy calls.

Stages hand each other numpy arrays, each in the layout that its writer chose.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, Protocol

import numpy as np

from quantkit.engine.kernels import steps as native
from quantkit.engine.kernels.program import Program
from quantkit.engine.kernels.threads import never_freed_in_a_child
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution
from quantkit.engine.passes.memory import is_levels, owners, plan_memory
from quantkit.engine.plan import Alias, FloatNodes, HostCall, Kernel, Layout, Task, Tensor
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


class KernelStage:
    """Operators as one native call. Tensors live in the arena, except the inputs and outputs that are not 8-bit."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Tensor], outputs: Sequence[Tensor], threads: int, cpu: str | None
    ) -> None:
        offsets = plan_memory(tasks, inputs, outputs)
        self._wide_inputs = [tensor for tensor in inputs if not is_levels(tensor)]
        owner = {tensor: tensor for tensor in inputs} | owners(tasks)
        wide = [tensor for tensor in outputs if not is_levels(tensor)]
        # Of outputs that are the same bytes, one is written and the others are copies.
        written_as = {owner[tensor]: tensor for tensor in (*wide, *self._wide_inputs)}
        self._wide_outputs = [tensor for tensor in wide if written_as[owner[tensor]] is tensor]
        self._copies = {x: written_as[owner[x]] for x in wide if x not in self._wide_outputs}
        indices = {owner[tensor]: index for index, tensor in enumerate([*self._wide_inputs, *self._wide_outputs], 1)}
        memories = {tensor: indices[own] for tensor, own in owner.items() if own in indices}

        def place(tensor: Tensor, shape: tuple[int, ...]) -> native.Tensor:
            return native.Tensor(shape, str(tensor.dtype), offsets.get(tensor, 0), memories.get(tensor, 0))

        steps = []
        for task in tasks:
            if isinstance(task.work, Kernel):
                *read, written = map(place, (*task.inputs, *task.outputs), task.kernel_shapes)
                steps.append(native.Step(task.work.operator, tuple(read), written))
        self._written = [(tensor, place(tensor, tensor.shape)) for tensor in inputs if is_levels(tensor)]
        self._read = [(tensor, place(tensor, tensor.shape)) for tensor in outputs if is_levels(tensor)]
        self._program = Program(steps, max(1, min(threads, sum(map(_cycles, steps)) // CYCLES_A_THREAD)), cpu)
        self.nbytes = self._program.nbytes
        names = iter(self._program.kernels)
        self.kernels = [next(names) if isinstance(task.work, Kernel) else "none" for task in tasks]
        ends = [held.offset + held.nbytes for _, held in (*self._written, *self._read)]
        self.arena_size = max([self._program.sizes[0], *ends])

    def run(self, values: Values, arena: Array) -> None:
        self._compute(values, arena)
        for tensor, held in self._read:
            values[tensor] = held.read([arena])

    def run_into_arena(self, values: Values, arena: Array) -> list[Array]:
        """The stored bytes of each 8-bit output, which are valid until the arena's next use."""
        self._compute(values, arena)
        return [arena[held.offset : held.offset + held.nbytes] for _, held in self._read]

    def by_name(
        self, fed: Mapping[Tensor, str], returned: Mapping[Tensor, str]
    ) -> Callable[[Mapping[str, Any], Array], dict[str, Any]] | None:
        """The stage as a function from a feed and an arena to outputs, unless some tensor has to be copied."""
        if self._written or self._read or self._copies:
            return None
        program, names = self._program, [fed[tensor] for tensor in self._wide_inputs]
        outputs = [(returned[tensor], tensor.shape, np.dtype(tensor.dtype)) for tensor in self._wide_outputs]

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

    def _compute(self, values: Values, arena: Array) -> None:
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in self._wide_outputs]
        memories = [arena, *(values[tensor] for tensor in self._wide_inputs), *results]
        for tensor, held in self._written:
            held.write(memories, values[tensor].reshape(held.shape))
        self._program.run(memories)
        values.update(zip(self._wide_outputs, results, strict=True))
        values.update({tensor: values[same].copy() for tensor, same in self._copies.items()})


def _cycles(step: native.Step) -> int:
    """Roughly, on a fast core."""
    layer = step.operator if isinstance(step.operator, Convolution | FloatConvolution) else None
    multiplies = prod(step.output.shape[:3]) * prod(layer.weights.shape) if layer else 0
    return multiplies // 128 + sum(tensor.nbytes for tensor in (*step.inputs, step.output)) // 16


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
