"""Fits layer after layer, each on what the quantized layers before it really produce."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

from threadpoolctl import threadpool_limits

from quantkit.graph.layers import Layer
from quantkit.graph.selection import selected_values
from quantkit.numerics.affine import Array
from quantkit.quantization.effort import Effort
from quantkit.quantization.excerpts import Excerpt, Excerpts
from quantkit.quantization.export import QdqModel
from quantkit.quantization.fitting import fit_layer
from quantkit.quantization.plan import Plan
from quantkit.quantization.rows import Pair
from quantkit.quantization.samples import Samples
from quantkit.quantization.stages import run_in_stages
from quantkit.quantization.weights import QuantizedWeights


def fit_in_order(
    qdq: QdqModel, plan: Plan, samples: Samples, excerpts: Excerpts, effort: Effort, pool: Executor
) -> Iterator[tuple[Layer, QuantizedWeights | None]]:
    """Each layer's weights, which the caller must set before asking for the next. None where it cannot be fitted.

    Behind a threshold, TopK or NMS, a layer meets other rows than the float layer did, so those are no targets for it.
    """
    layers, count = plan.placement.layers, len(samples.fitted)
    feeds = [batch.feed for batch in samples.all]
    stages = run_in_stages(qdq.model.graph, list(map(qdq.stored_input, layers)), feeds, pool)

    selected = selected_values(layers[0].node.graph or qdq.model.graph)

    def fit(layer: Layer, inputs: list[Array]) -> QuantizedWeights | None:
        if layer.input in selected:
            return None
        fitted, held = (
            _pairs(layer, inputs[part], excerpts[layer][part]) for part in (slice(count), slice(count, None))
        )
        return fit_layer(layer, plan, fitted, held, effort, pool) if fitted and held else None

    with threadpool_limits(1):  # scipy has a BLAS of its own, which may have been loaded only now.
        for layer in layers:
            yield layer, fit(layer, next(stages))


def _pairs(layer: Layer, inputs: Sequence[Array], excerpts: Sequence[Excerpt]) -> list[Pair]:
    return [(layer.channel_first(x), e) for x, e in zip(inputs, excerpts, strict=True) if len(e.places)]
