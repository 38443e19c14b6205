"""Runs any ONNX model, with its quantized layers in the exact integer arithmetic of Arm Compute Library."""

import gc
import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.engine.inspection import Inspection, example_shapes, inspect_executable, integer_share
from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.threads import exclusively
from quantkit.engine.lowering.identities import remove_identities
from quantkit.engine.lowering.parameters import find_parameters, weight_stand_ins
from quantkit.engine.lowering.qoperators import spell_as_qdq
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.weights_only import pack_nibbles
from quantkit.engine.runtime import plan_cache
from quantkit.engine.runtime.executable import Executable
from quantkit.engine.runtime.feeds import FeedChecker, TensorInfo
from quantkit.engine.runtime.index_limits import check_indices, index_limits
from quantkit.engine.runtime.planning import can_stack, make_runner, plan_for
from quantkit.engine.runtime.runners import Runner, Workers
from quantkit.engine.runtime.watching import side_model
from quantkit.errors import OptionError, suggestion
from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.limits import check_tensor_size
from quantkit.graph.load import ModelSource, load
from quantkit.options.declare import resolve
from quantkit.options.engine import EngineOptions
from quantkit.parallel.workers import available_cores

# Plans that hold weights of their own, or a GPU's buffers, count for at least this share of the budget.
_HEAVY_PLANS_KEPT = 16


class Engine:
    """A model ready to run, from several threads at once if need be.

    `rounding` is "acl", "acl-24" or "onnx"; `device` is "cpu", "gpu" or "reference"; `memory` is "normal" or "low".
    `cpu` forces an instruction set, and `outputs` names tensors of the file to return in place of its outputs.
    """

    def __init__(
        self,
        path_or_model: ModelSource,
        threads: int | None = None,
        rounding: str | None = None,
        device: str = "cpu",
        memory: str = "normal",
        *,
        cpu: str | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        given = {"threads": threads, "rounding": rounding, "device": device, "memory": memory, "cpu": cpu}
        (self.options,) = resolve(given, EngineOptions)
        select_cpu(self.options.cpu)
        self.adapter = _gpu_adapter() if self.options.device == "gpu" else None
        self._model = model = load(path_or_model)
        own = [name_of(value) for value in model.graph.outputs]
        self._outputs = _described(model.graph, own if outputs is None else outputs)
        self._names = [info.name for info in self._outputs]
        spell_as_qdq(model)
        inner = list(dict.fromkeys(info.name for info in self._outputs if info.name not in own))
        copy = model.clone() if inner else None
        remove_identities(model.graph)
        if self.options.memory == "low":
            pack_nibbles(model.graph)
        self._checker, self._parameters = FeedChecker(model.graph.inputs), find_parameters(model.graph)
        self.source = Source(model, list(model.graph.outputs), self.options, {})
        self._index_limits = index_limits(self.source)
        if self.adapter and not self.source.runs_natively:
            raise OptionError("The model has no quantized activations, so a GPU would do nothing. Use device='cpu'.")
        self.threads = self.options.threads or available_cores()
        self._workers = Workers(self.threads)
        self._plans = plan_cache.PlanCache()
        self._watcher = None
        if copy is not None:
            side = side_model(copy, self.source, inner)
            device = "cpu" if self.adapter else self.options.device
            self._watcher = Engine(side, threads, rounding, device, memory, cpu=cpu)
            values = values_by_name(model.graph)
            self.source.taps = [values[name_of(v)] for v in side.graph.inputs if values[name_of(v)].producer()]
            self.source.taps_only = all(info.name in inner for info in self._outputs)

    def get_inputs(self) -> list[TensorInfo]:
        """What `run` must be fed."""
        return [TensorInfo.of(value) for value in self._model.graph.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        """What `run` returns, in order."""
        return list(self._outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them, as new arrays. `run_options` is there for onnxruntime's signature."""
        names = self._names if output_names is None else self._checked_names(output_names)
        feed, key = self._checker.arrays(input_feed)
        if self._index_limits:
            check_indices(feed, self._index_limits)
        if self._parameters:
            key += self._digest(feed)
        results = (self._plans.get(key) or self._new_runner(key, feed)).run(feed)
        if self._watcher is not None:
            results |= self._watcher._by_name({**feed, **results})
        if len(names) == 1:
            return [results[names[0]]]
        return [results[name].copy() if names.count(name) > 1 else results[name] for name in names]

    def takes_stacked(self, input_feed: Mapping[str, Any], count: int) -> bool:
        """Whether `count` feeds like this one, joined along axis 0, give each its own results, joined the same way."""
        feed, _ = self._checker.arrays(input_feed)
        free = all(info.shape and not isinstance(info.shape[0], int) for info in self.get_inputs())
        if not free or self._parameters or self._watcher is not None:
            return False
        return exclusively(lambda: can_stack(self.source, self._checker.shapes(feed), count))

    def inspect(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Inspection:
        """How each layer runs on inputs of these shapes. A free batch is taken as 1, and other free sizes as 224."""
        chosen = example_shapes(self.get_inputs(), shapes or {})
        stand_ins = {name: np.broadcast_to(0, shape) for name, shape in chosen.items()}

        def planned() -> Inspection:
            source = self._source_with(weight_stand_ins(self._parameters, chosen))
            plan = plan_for(source, self._checker.shapes(stand_ins))
            executable = Executable(plan, source, self.threads, keep_tasks=True)
            return inspect_executable(executable, chosen, source, self.adapter)

        return exclusively(planned)

    def integer_share(self, input_feed: Mapping[str, Any]) -> float:
        """The share, from 0 to 1, of the multiply-adds for this feed that run in the engine's integer kernels."""
        feed, _ = self._checker.arrays(input_feed)
        parameters = self._parameters_in(feed)
        plan = exclusively(lambda: plan_for(self._source_with(parameters), self._checker.shapes(feed)))
        return integer_share(plan, self.source, feed)

    def _by_name(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        results = self.run(None, {info.name: tensors[info.name] for info in self.get_inputs()})
        return {info.name: result for info, result in zip(self._outputs, results, strict=True)}

    def _checked_names(self, names: Sequence[str]) -> Sequence[str]:
        known = self._names
        if isinstance(names, str | Mapping):
            raise OptionError("The first argument of run is None or a list of output names, and the second the feed.")
        for name in names:
            if name not in known:
                raise OptionError(f"The model has no output {name!r}.{suggestion(name, known) or f' It has {known}.'}")
        return names or known

    def _digest(self, feed: Mapping[str, Any]) -> tuple[bytes, ...]:
        return tuple(hashlib.sha256(feed[name_of(value)].tobytes()).digest() for value in self._parameters)

    def _new_runner(self, key: Hashable, feed: Mapping[str, Any]) -> Runner:
        shapes = self._checker.shapes(feed)
        for name, shape in shapes.items():
            check_tensor_size(name, shape or ())
        parameters = self._parameters_in(feed)

        def planned() -> Runner:
            if (runner := self._plans.get(key)) is None:
                with _without_collections():
                    runner = make_runner(self._source_with(parameters), shapes, self._workers)
                least = plan_cache.BUDGET_BYTES // _HEAVY_PLANS_KEPT if parameters or self.adapter else 0
                self._plans.add(key, runner, max(runner.nbytes, least))
            return runner

        return exclusively(planned)

    def _parameters_in(self, feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
        return {value: feed[name_of(value)].copy() for value in self._parameters}

    def _source_with(self, given: Mapping[ir.Value, Any]) -> Source:
        if not given:
            return self.source
        source = Source(self._model, self.source.outputs, self.options, given)
        source.taps, source.taps_only = self.source.taps, self.source.taps_only
        return source


@contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes so many short-lived objects that the garbage collector would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _described(graph: ir.Graph, names: Sequence[str]) -> list[TensorInfo]:
    values = values_by_name(graph)
    for name in names:
        if name not in values:
            raise OptionError(f"The model has no tensor {name!r}.{suggestion(name, values)}")
    return [TensorInfo.of(values[name]) for name in names]


def _gpu_adapter() -> str:
    from quantkit.engine.kernels.gpu.device import open_device

    return open_device().description
