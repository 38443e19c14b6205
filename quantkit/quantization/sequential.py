"""Fits layer after layer, each on what the quantized layers before it really produce."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_op, name_of, values_read
from quantkit.graph.session import Session
from quantkit.numerics.affine import Affine, Array
from quantkit.quantization.export import QdqModel
from quantkit.quantization.fitting import Rows, fit_layer
from quantkit.quantization.knobs import knob
from quantkit.quantization.layers import Layer
from quantkit.quantization.plan import Plan
from quantkit.quantization.windows import Window


@dataclass(frozen=True)
class Excerpt:
    """A few positions of one float layer's output on one sample."""

    shape: tuple[int, ...]
    rows: Array
    positions: Array
    values: Array
    total: Array


def take_excerpts(model: ir.Model, layers: Sequence[Layer], feeds: Sequence[Feed], pool: Executor) -> list[dict[Layer, Excerpt]]:
    session = Session(model, [name_of(layer.output) for layer in layers])
    wanted = {layer: -(-int(np.clip(knob("rowsper", 24) * layer.weights[0, 0].size, knob("rowsmin", 1024), knob("rowsmax", 8192))) // len(feeds)) for layer in layers}

    def excerpts(seed: int, feed: Feed) -> dict[Layer, Excerpt]:
        outputs, random = session.run(feed), np.random.default_rng(seed)
        return {layer: _excerpt(layer.channel_first(outputs[name_of(layer.output)]), wanted[layer], random) for layer in layers}

    return list(pool.map(excerpts, range(len(feeds)), feeds))


def _excerpt(output: Array, wanted: int, random: np.random.Generator) -> Excerpt:
    flat = output.reshape(*output.shape[:2], -1)
    available = len(flat) * flat.shape[2]
    chosen = np.arange(available) if wanted >= available else ((np.arange(wanted) + random.random(wanted)) * (available / wanted)).astype(np.int64)
    rows, positions = np.divmod(chosen, flat.shape[2])
    return Excerpt(output.shape, rows, positions, flat[rows, :, positions], np.einsum("rcp->c", flat))


def fit_in_order(qdq: QdqModel, plan: Plan, feeds: Sequence[Feed], excerpts: Sequence[Mapping[Layer, Excerpt]], held: int, pool: Executor) -> None:
    states = [dict(feed) for feed in feeds]
    stages = _stages(qdq)
    last_use = {name_of(value): index for index, (_, _, reads) in enumerate(stages) for value in reads}
    for index, (layer, nodes, _) in enumerate(stages):
        made = [name_of(v) for node in nodes for v in node.outputs if last_use.get(name_of(v), -1) >= index]
        stored = name_of(qdq.stored_inputs[layer])
        if nodes:
            needed = _with_dequantizers(nodes)
            session = Session.of_nodes(needed, made)

            def advance(state: dict[str, Array]) -> None:
                state.update({name: array.copy() for name, array in session.run(state).items()})
                for name in [name for name in state if last_use.get(name, -1) <= index and name != stored]:
                    del state[name]

            list(pool.map(advance, states))
        inputs = [layer.channel_first(state[stored]) for state in states]
        own = [sample[layer] for sample in excerpts]
        affine = plan.affines.get(layer.input) or Affine(1.0, 0, "uint8")
        n = len(feeds) - held
        mean = _mean_row(layer, plan, affine, inputs[:n], own[:n])
        fitted, kept = (_rows(layer, plan, affine, inputs[s], own[s], mean) for s in (slice(n), slice(n, None)))
        weights, bias = plan.rescaled(layer)
        qdq.set_weights(layer, fit_layer(weights, bias, plan.encodings[layer], plan.input_scale(layer), fitted, kept, mean, n))


def _with_dequantizers(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    sources = [value.producer() for node in nodes for value in values_read(node)]
    return [*dict.fromkeys(s for s in sources if s is not None and is_op(s, "DequantizeLinear")), *nodes]


def _stages(qdq: QdqModel) -> list[tuple[Layer, list[ir.Node], list[ir.Value]]]:
    order = {node: index for index, node in enumerate(qdq.model.graph)}
    done: set[ir.Node] = set()
    stages = []
    for layer, stored in qdq.stored_inputs.items():
        nodes, reads, pending = set(), [], [stored]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or node in done:
                reads.append(value)
            elif is_op(node, "DequantizeLinear"):
                pending += values_read(node)
            elif node not in nodes:
                nodes.add(node)
                pending += values_read(node)
        done |= nodes
        stages.append((layer, sorted(nodes, key=order.__getitem__), [*reads, stored]))
    return stages


def _mean_row(layer: Layer, plan: Plan, affine: Affine, inputs: Sequence[Array], excerpts: Sequence[Excerpt]) -> Rows:
    totals: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Array]] = {}
    for x, excerpt in zip(inputs, excerpts, strict=True):
        totals.setdefault((x.shape, excerpt.shape), []).append(x)
    patch = 0.0
    for shapes, alike in totals.items():
        total = np.zeros(shapes[0], np.float32)
        for x in alike:
            total += x
        patch += layer.window(*shapes).sum_by_tap(total.sum(axis=0).astype(float) - affine.zero_point * len(alike) * len(total))
    count = sum(np.prod(e.shape) // e.shape[1] for e in excerpts)
    output = np.sum([e.total for e in excerpts], axis=0, dtype=float).reshape(layer.groups, -1, 1) * plan.output_factors(layer)
    return Rows((patch * affine.scale / count).reshape(layer.groups, -1, 1).astype(np.float32), (output / count).astype(np.float32))


def _rows(layer: Layer, plan: Plan, affine: Affine, inputs: Sequence[Array], excerpts: Sequence[Excerpt], mean: Rows) -> Rows:
    windows: dict[tuple[int, ...], Window] = {}
    patches = []
    for x, excerpt in zip(inputs, excerpts, strict=True):
        window = windows.get(x.shape) or windows.setdefault(x.shape, layer.window(x.shape, excerpt.shape))
        sources = window.read_by(excerpt.positions)
        flat = x.swapaxes(0, 1).reshape(x.shape[1], -1)
        patch = flat.take(np.maximum(sources, 0) + excerpt.rows * (flat.shape[1] // len(x)), axis=1)
        if sources.min() < 0:
            patch[:, sources < 0] = affine.zero_point
        patches.append(patch)
    x = np.concatenate(patches, axis=2).reshape(layer.groups, mean.inputs.shape[1], -1) * np.float32(affine.scale)
    x -= mean.inputs + np.float32(affine.zero_point * affine.scale)
    y = np.concatenate([e.values for e in excerpts]).T.reshape(*mean.outputs.shape[:2], -1) * plan.output_factors(layer)
    return Rows(x, y - mean.outputs)
