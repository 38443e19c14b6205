"""Fits layer after layer, each on what the quantized layers before it really produce."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

from threadpoolctl import threadpool_limits

from quantkit.graph.layers import Layer
from quantkit.graph.selection import selected_values
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.plan.weights import QuantizedWeights
from quantkit.quantization.effort import Effort
from quantkit.quantization.samples import Samples
from quantkit.quantization.weights.im2col import Pair
from quantkit.quantization.weights.layer_targets import LayerTarget, LayerTargets
from quantkit.quantization.weights.reconstruction import reconstruct_layer
from quantkit.quantization.weights.stages import run_in_stages
from quantkit.targets.qdq.writer import QdqWriter


def reconstruct_in_order(
    qdq: QdqWriter, plan: Plan, samples: Samples, layer_targets: LayerTargets, effort: Effort, pool: Executor
) -> Iterator[tuple[Layer, QuantizedWeights | None]]:
    """Each layer's weights, which the caller must set before asking for the next. None where it cannot be fitted.

    Behind a threshold, TopK or NMS, a layer meets other rows than the float layer did, so those are no targets for it.
    """
    layers, count = plan.placement.layers, len(samples.fitted)
    feeds = [batch.feed for batch in samples.used]
    stages = run_in_stages(qdq.model.graph, list(map(qdq.stored_input, layers)), feeds, pool)

    selected = selected_values(layers[0].node.graph or qdq.model.graph)

    def fit(layer: Layer, inputs: list[Array]) -> QuantizedWeights | None:
        if layer.input in selected:
            return None
        fitted, held = (
            _pairs(layer, inputs[part], layer_targets[layer][part]) for part in (slice(count), slice(count, None))
        )
        return reconstruct_layer(layer, plan, fitted, held, effort, pool) if fitted and held else None

    with threadpool_limits(1):  # scipy has a BLAS of its own, which may have been loaded only now.
        for layer in layers:
            yield layer, fit(layer, next(stages))


def _pairs(layer: Layer, inputs: Sequence[Array], layer_targets: Sequence[LayerTarget]) -> list[Pair]:
    return [(layer.channel_first(x), e) for x, e in zip(inputs, layer_targets, strict=True) if len(e.places)]
