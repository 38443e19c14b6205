"""Per-layer errors, from sessions of their own, so that exposing inner tensors cannot touch the headline figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.analysis.isolation import Isolation, with_outputs
from quantkit.analysis.matching import Checkpoint, Counterpart, find_checkpoints
from quantkit.analysis.outline import Outline
from quantkit.analysis.results import LayerError
from quantkit.analysis.runtimes import Runtime
from quantkit.analysis.tensor_view import TensorView
from quantkit.data.dataset import Batch
from quantkit.graph.edit import values_by_name
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy, decibels

# Float arithmetic in another order differs by about this much.
_EXACT_DB = 90.0


@dataclass
class _Tally:
    result: Counterpart
    views: list[TensorView]
    own: ErrorEnergy = field(default_factory=ErrorEnergy)
    accumulated: ErrorEnergy = field(default_factory=ErrorEnergy)

    @property
    def own_sqnr_db(self) -> float:
        # Against the true signal: a layer whose input has been erased has none of its own, and is not at fault.
        if self.own.largest_error == float("inf"):
            return self.own.sqnr_db
        return decibels(float(max(self.accumulated.signal, self.own.signal)), float(self.own.noise))


def layer_errors(
    normalized: ir.Model, quantized: ir.Model, runtime: Runtime, batches: Sequence[Batch], step: Callable[[], None]
) -> tuple[LayerError, ...]:
    """The layers that have weights or add error, worst first. `step` is called after each batch."""
    checkpoints = find_checkpoints(normalized, quantized)
    if not checkpoints:
        return ()
    tensors = [tensor.name for point in checkpoints for tensor in (*point.before_activation, point.result)]
    exact = Session(normalized, tensors).run
    rounded = runtime.open(with_outputs(quantized, [point.result.stored for point in checkpoints])).run
    example = exact(batches[0].feed)
    checkpoints = _alike_in_shape(checkpoints, example, rounded(batches[0].feed))
    results = [point.result for point in checkpoints]
    isolation = Isolation(normalized, quantized, runtime, results, example)

    floats = values_by_name(normalized.graph)
    tallies = [
        _Tally(p.result, [TensorView(t, floats[t.name]) for t in (*p.before_activation, p.result) if t.affine])
        for p in checkpoints
    ]
    for batch in batches:
        truth, stored = exact(batch.feed), rounded(batch.feed)
        isolated = isolation.run(batch.feed, truth, results)
        for tally in tallies:
            result = tally.result
            tally.accumulated.add(batch.real(truth[result.name]), batch.real(result.decode(stored[result.stored])))
            tally.own.add(*map(batch.real, isolated.pop(result.name)))
            for view in tally.views:
                view.add(batch.real(truth[view.counterpart.name]))
        step()
    return _worst_first(tallies, Outline(normalized, quantized, results))


def _alike_in_shape(
    checkpoints: list[Checkpoint], truth: Mapping[str, Array], stored: Mapping[str, Array]
) -> list[Checkpoint]:
    """A tensor that shares only its name, and not its shape, with the float model's is another tensor."""

    def fits(tensor: Counterpart) -> bool:
        real = truth[tensor.name]
        return real.dtype == "float32" and (tensor.factors is None or tensor.factors.shape == real.shape[1:2])

    return [
        replace(point, before_activation=tuple(filter(fits, point.before_activation)))
        for point in checkpoints
        if fits(point.result) and truth[point.result.name].shape == stored[point.result.stored].shape
    ]


def _worst_first(tallies: list[_Tally], outline: Outline) -> tuple[LayerError, ...]:
    layers: list[LayerError] = []
    for tally in tallies:
        layer = outline.layer(tally.result)
        if layer.weights is None and tally.own_sqnr_db > _EXACT_DB:
            continue
        views = tuple(view.result() for view in tally.views)
        layers.append(
            LayerError(
                name=layer.name,
                ops=layer.ops,
                tensor=tally.result.name,
                depth=len(layers),
                own_sqnr_db=tally.own_sqnr_db,
                accumulated_sqnr_db=tally.accumulated.sqnr_db,
                clipped_percent=max((view.clipped_percent for view in views), default=0.0),
                option=layer.option,
                quantized_tensors=views,
                weights=layer.weights,
            )
        )
    return tuple(sorted(layers, key=lambda layer: layer.own_sqnr_db))
