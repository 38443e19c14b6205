"""Per-layer errors, from sessions of their own, so that exposing inner tensors cannot touch the headline figures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.analysis.hidden_factors import confirmed, suspected_factors
from quantkit.analysis.isolation import Isolation, with_outputs
from quantkit.analysis.matching import Checkpoint, Counterpart, find_checkpoints
from quantkit.analysis.outline import LayerOutline, outline_layers
from quantkit.analysis.results import LayerError
from quantkit.analysis.runtimes import Runtime
from quantkit.analysis.tally import Tally
from quantkit.data.dataset import Batch
from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array

# Float arithmetic in another order differs by about this much.
_EXACT_DB = 90.0


def layer_errors(
    normalized: ir.Model,
    quantized: ir.Model,
    runtime: Runtime,
    batches: Sequence[Batch],
    on_batch: Callable[[int], None],
) -> tuple[LayerError, ...]:
    """The layers that have weights or add error, worst first. `on_batch` is told how many batches are done."""
    checkpoints = find_checkpoints(normalized, quantized)
    if not checkpoints:
        return ()
    bench = _Bench(normalized, quantized, runtime, checkpoints, batches, on_batch)
    outlines = outline_layers(normalized, quantized, [point.result for point in bench.checkpoints])
    readers: dict[str, list[str]] = {name: [] for name in outlines}
    for name, outline in outlines.items():
        for source in outline.sources:
            readers[source].append(name)

    tallies = bench.measure({})
    if suspects := suspected_factors(tallies, readers, [name_of(value) for value in normalized.graph.outputs]):
        trial = bench.measure(suspects)
        if passing := confirmed(suspects, tallies, trial, readers):
            tallies = trial if passing == suspects.keys() else bench.measure({name: suspects[name] for name in passing})
    return _worst_first(tallies, outlines, readers)


class _Bench:
    """Both models, opened whole and cut into layers."""

    def __init__(
        self,
        normalized: ir.Model,
        quantized: ir.Model,
        runtime: Runtime,
        checkpoints: list[Checkpoint],
        batches: Sequence[Batch],
        on_batch: Callable[[int], None],
    ) -> None:
        self._floats, self._batches, self._on_batch = values_by_name(normalized.graph), batches, on_batch
        tensors = [tensor.name for point in checkpoints for tensor in (*point.before_activation, point.result)]
        self._exact = Session(normalized, tensors).run
        self._rounded = runtime.open(with_outputs(quantized, [point.result.stored for point in checkpoints])).run
        example = self._exact(batches[0].feed)
        self.checkpoints = _alike_in_shape(checkpoints, example, self._rounded(batches[0].feed))
        self._isolation = Isolation(normalized, quantized, runtime, [p.result for p in self.checkpoints], example)

    def measure(self, factors: Mapping[str, Array]) -> dict[str, Tally]:
        """One pass over the batches, with these channel factors beside the recorded ones."""
        points = [
            replace(p, result=replace(p.result, factors=factors.get(p.result.name, p.result.factors)))
            for p in self.checkpoints
        ]
        tallies = {point.result.name: Tally(point, self._floats) for point in points}
        for done, batch in enumerate(self._batches, 1):
            truth, stored = self._exact(batch.feed), self._rounded(batch.feed)
            isolated = self._isolation.run(batch.feed, truth, [point.result for point in points])
            for name, tally in tallies.items():
                tally.add(batch, truth, stored[tally.result.stored], isolated[name])
            self._on_batch(done)
        return tallies


def _alike_in_shape(
    checkpoints: list[Checkpoint], truth: Mapping[str, Array], stored: Mapping[str, Array]
) -> list[Checkpoint]:
    """A tensor that shares only its name, and not its shape, with the float model's is another tensor."""

    def fits(tensor: Counterpart) -> bool:
        real = truth[tensor.name]
        is_float = getattr(real, "dtype", None) == "float32"
        return is_float and (tensor.factors is None or tensor.factors.shape == real.shape[1:2])

    return [
        replace(point, before_activation=tuple(filter(fits, point.before_activation)))
        for point in checkpoints
        if fits(point.result) and truth[point.result.name].shape == stored[point.result.stored].shape
    ]


def _worst_first(
    tallies: Mapping[str, Tally], outlines: Mapping[str, LayerOutline], readers: Mapping[str, Collection[str]]
) -> tuple[LayerError, ...]:
    layers: list[LayerError] = []
    for name, tally in tallies.items():
        outline, views = outlines[name], tuple(view.result() for view in tally.views)
        # The error of a reader whose bias was made for another scale of this tensor is the doing of that scale.
        misled = [reader for reader in readers[name] if outlines[reader].expects_other_input_scale]
        own_sqnr_db = min(tallies[layer].own_sqnr_db for layer in (name, *misled))
        if outline.weights is None and own_sqnr_db > _EXACT_DB:
            continue
        layers.append(
            LayerError(
                name=outline.name,
                ops=outline.ops,
                tensor=name,
                depth=len(layers),
                own_sqnr_db=own_sqnr_db,
                accumulated_sqnr_db=tally.accumulated.sqnr_db,
                clipped_percent=max((view.clipped_percent for view in views), default=0.0),
                range_used_percent=min((view.range_used_percent for view in views), default=None),
                option=outline.option,
                quantized_tensors=views,
                weights=outline.weights,
            )
        )
    return tuple(sorted(layers, key=lambda layer: layer.own_sqnr_db))
