"""Step 5: rounds layer after layer, each fitted on what the quantized layers before it really produce."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.graph.edit import is_op, name_of, values_leading_to, values_read
from quantkit.graph.layers import Layer
from quantkit.graph.selection import selected_values
from quantkit.graph.stages import run_in_stages
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.plan.weights import QuantizedWeights
from quantkit.quantization.calibration import Calibration
from quantkit.quantization.job import Job
from quantkit.quantization.weights.data_free import round_data_free
from quantkit.targets.qdq.writer import QdqWriter


@dataclass(frozen=True)
class Rounded:
    """A plan's QDQ model, and its layers' weights by name."""

    plan: Plan
    model: ir.Model
    weights: Mapping[str, QuantizedWeights]


def round_weights(plan: Plan, calibration: Calibration, job: Job, earlier: Rounded | None = None) -> Rounded:
    """Layers that no change since an `earlier` model reaches keep the weights that they had there."""
    qdq, layers = calibration.placed.target.writer(plan.model, plan), plan.placement.layers
    weights = {name: earlier.weights[name] for name in _untouched(plan, earlier.plan)} if earlier else {}
    if calibration.layer_targets and layers:
        rounded = _fitted(qdq, plan, calibration, job, weights)
    else:
        rounded = job.pool.map(lambda layer: round_data_free(layer, plan, calibration.table, job.effort), layers)
    for layer, own in zip(layers, rounded, strict=True):
        qdq.set_weights(layer, weights.setdefault(layer.name, own))
    return Rounded(plan, qdq.finished(), weights)


def _fitted(
    qdq: QdqWriter, plan: Plan, calibration: Calibration, job: Job, known: Mapping[str, QuantizedWeights]
) -> Iterator[QuantizedWeights]:
    """Each layer's weights, which the caller must set before asking for the next.

    Behind a threshold, TopK or NMS, a layer meets other rows than the float layer did, so those are no targets for it.
    """
    # This brings scipy, which `--effort fast` does without.
    from quantkit.quantization.weights.reconstruction import reconstruct_layer

    layers, samples, selected = plan.placement.layers, calibration.samples, selected_values(plan.model.graph)
    logits = _logits(plan) if job.effort.spares_logits else ()
    feeds, count = [batch.feed for batch in samples.used], len(samples.fitted)
    stages = run_in_stages(qdq.model.graph, list(map(qdq.stored_input, layers)), feeds, job.pool, _saturates(plan))

    def fit(layer: Layer, inputs: Sequence[Array]) -> QuantizedWeights:
        targets = (own.copied(plan.copies.get(layer.name)) for own in calibration.layer_targets[layer.name])
        pairs = list(zip(map(layer.channel_first, inputs), targets, strict=True))
        fitted, held = ([pair for pair in part if len(pair[1].places)] for part in (pairs[:count], pairs[count:]))
        if layer.input in selected or layer.output in logits or not (fitted and held):
            return round_data_free(layer, plan, calibration.table, job.effort)
        return reconstruct_layer(layer, plan, fitted, held, job.effort, job.pool)

    with threadpool_limits(1):  # scipy has a BLAS of its own, which may have been loaded only now.
        for done, (layer, inputs) in enumerate(zip(layers, stages, strict=True), 1):
            yield known.get(layer.name) or fit(layer, inputs)
            job.progress("Fitting layers", done, len(layers))


def _logits(plan: Plan) -> set[ir.Value]:
    """What a last Sigmoid reads. Least squares would serve the many values in its flat ends, and move the others."""
    graph = plan.model.graph
    inner = values_leading_to(graph, {layer.node for layer in plan.placement.layers})
    last = {node for node in graph if is_op(node, "Sigmoid") and node.outputs[0] not in inner}
    return values_leading_to(graph, last, lambda node: is_op(node, "Concat", *REARRANGING_OPS))


def _saturates(plan: Plan) -> bool:
    """Whether ONNX Runtime's fastest kernels could overflow, as they do with 8-bit signed weights on some CPUs."""
    levels = (encoding.levels for layer, encoding in plan.encodings.items() if not layer.is_depthwise)
    return any(each.dtype == "int8" and each.limit > 64 for each in levels)


def _untouched(plan: Plan, earlier: Plan) -> list[str]:
    """The names of the layers that are planned as they were, like everything before them."""
    now, before, touched = _settings(plan), _settings(earlier), set[ir.Value]()
    for node in plan.model.graph:
        if now[name_of(node)] != before.get(name_of(node)) or not touched.isdisjoint(values_read(node)):
            touched.update(node.outputs)
    return [layer.name for layer in plan.placement.layers if layer.output not in touched]


def _settings(plan: Plan) -> dict[str, tuple[object, ...]]:
    """By node name, all that the plan says of the node and of its tensors."""
    placement, settings = plan.placement, dict[str, tuple[object, ...]]()
    for node in plan.model.graph:
        tensors = [*filter(None, node.inputs), *map(placement.result, node.outputs)]
        scales = [(v.name, plan.affines.get(v), placement.run_time_scales.get(v)) for v in tensors if v in plan.affines]
        arrays = [*map(plan.factors.get, tensors), plan.copies.get(name_of(node))]
        weights = plan.encodings.get(Layer(node)), plan.stored_bits.get(name_of(node)), node in placement.rescaling
        settings[name_of(node)] = (*scales, *(np.asarray(a).tobytes() for a in arrays if a is not None), *weights)
    return settings
