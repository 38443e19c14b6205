"""Decides how one set of input shapes runs: as a whole, or in slices of its batch."""

from collections.abc import Mapping
from functools import partial

from quantkit.engine.lowering.rules import lower
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.operator import Shape
from quantkit.engine.passes.batching import samples_are_independent
from quantkit.engine.plan import ExecutionPlan
from quantkit.engine.runtime.executable import Executable
from quantkit.engine.runtime.runners import Runner, SlicedRun, Workers
from quantkit.errors import ModelError

Shapes = Mapping[str, Shape | None]

# What the tensors of one step should fit in: a core's share of the cache, or a modest part of a GPU's memory.
_CPU_SLICE_BYTES, _GPU_SLICE_BYTES = 2**19, 2**28


def plan_for(source: Source, shapes: Shapes) -> ExecutionPlan:
    """ONNX Runtime needs no shapes ahead of time, so a model that it runs alone is planned without them."""
    return lower(source, shapes if source.runs_natively else dict.fromkeys(shapes))


def make_runner(source: Source, shapes: Shapes, workers: Workers) -> Runner:
    def executable(shapes: Shapes, threads: int) -> Executable:
        return Executable(plan_for(source, shapes), source, threads)

    def as_a_whole(executable: Executable) -> Runner:
        return Runner(partial(workers.run, executable), executable.nbytes)

    threads = workers.threads
    if not source.runs_natively:
        return as_a_whole(source.remember(Executable, partial(executable, shapes, threads)))
    whole, batch = lower(source, shapes), _shared_batch(source, shapes)
    single = _plan_for_batch(source, shapes, 1) if batch > 1 else None
    if single is not None and samples_are_independent(whole, single, batch):
        # How many slices run at once. With one, the threads share each layer, or the work of feeding a GPU.
        lanes = threads if batch >= threads and source.options.device != "gpu" else 1
        size = _slice_size(source, single, batch, lanes)
        if size < batch:
            counts = {size, batch % size} - {0}
            by_size = {count: executable(_with_batch(shapes, count), threads // lanes) for count in counts}
            return Runner(SlicedRun(workers, lanes, batch, by_size), sum(own.nbytes for own in by_size.values()))
    return as_a_whole(Executable(whole, source, threads))


def can_stack(source: Source, single: Shapes, count: int) -> bool:
    """Whether `count` samples with the shapes `single` can run as one batch."""
    if not source.runs_natively or _shared_batch(source, single) != 1:
        return False
    whole = _plan_for_batch(source, single, count)
    return whole is not None and samples_are_independent(whole, lower(source, single), count)


def _shared_batch(source: Source, shapes: Shapes) -> int:
    """The size of axis 0 if all inputs are samples and agree on it, and otherwise 0."""
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    return sizes.pop() if len(sizes) == 1 and not source.constants.feed else 0


def _with_batch(shapes: Shapes, batch: int) -> Shapes:
    return {name: shape and (batch, *shape[1:]) for name, shape in shapes.items()}


def _plan_for_batch(source: Source, shapes: Shapes, batch: int) -> ExecutionPlan | None:
    try:
        return lower(source, _with_batch(shapes, batch))
    except ModelError:  # The model is written for its one batch size.
        return None


def _slice_size(source: Source, single: ExecutionPlan, batch: int, lanes: int) -> int:
    """The largest number of samples that fits, evened out so that the lanes finish together."""
    limit = _CPU_SLICE_BYTES
    if source.options.device == "gpu":
        from quantkit.engine.kernels.gpu.device import open_device

        # Padding the channels to blocks of four may make a tensor four times as large.
        limit = min(_GPU_SLICE_BYTES, open_device().largest_buffer // 4)
    largest = max((sum(t.nbytes for t in (*step.inputs, *step.outputs)) for step in single.steps), default=0)
    fitting = max(limit // max(largest, 1), 1)
    rounds = -(-batch // (fitting * lanes))
    return -(-batch // (rounds * lanes))
