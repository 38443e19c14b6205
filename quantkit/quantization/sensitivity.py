"""Measures how much of the noise in each channel of each tensor reaches the model's outputs.

A random direction at the outputs is passed back through the float model. The squared gradient of an element is then
an unbiased estimate of the output noise that a unit of its own noise causes, so one backward pass rates every tensor.
"""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_used, name_of
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.quantization.adjoints import Trace, adjoint_of

# By tensor name, for each channel: the output noise, as a share of the output's energy, per unit of noise variance.
Gains = dict[str, Array]


def measure_gains(
    model: ir.Model, feeds: Sequence[Feed], tensors: Collection[ir.Value], pool: Executor
) -> Gains:
    """The gains of the tensors, from one backward pass for each feed. Each output counts equally, whatever its size."""
    graph = model.graph
    affected = set(tensors)
    nodes = []
    for node in graph:
        if not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)
            nodes.append(node)
    adjoints = {node: adjoint_of(node) for node in reversed(nodes)}
    session = Session(model, [name_of(v) for node in graph for v in node.outputs if v.name], optimize=False)
    energies = _output_energies(model, feeds, pool)

    def backward(seed: int, feed: Feed) -> Gains:
        trace = Trace({**feed, **session.run(feed)}, np.random.default_rng(seed))
        pending = {
            value: trace.random.standard_normal(trace[value].shape, np.float32) * np.float32(energies[value] ** -0.5)
            for value in energies
        }
        gains = {}
        with np.errstate(all="ignore"):
            for node, adjoint in adjoints.items():
                if pending.keys().isdisjoint(node.outputs) or any(np.size(trace[v]) == 0 for v in node.outputs if v.name):
                    continue
                gains |= {name_of(v): _energy_by_channel(pending[v]) for v in node.outputs if v in pending and v in tensors}
                gradients = [pending.pop(v) if v in pending else np.zeros(np.shape(trace[v]), "f") for v in node.outputs if v.name]
                for value, gradient in adjoint(trace, gradients):
                    if value in affected and trace[value].dtype.kind == "f":
                        pending[value] = pending[value] + gradient if value in pending else gradient
        return gains | {name_of(value): _energy_by_channel(gradient) for value, gradient in pending.items()}

    return _mean(list(pool.map(backward, range(len(feeds)), feeds)))


def _output_energies(model: ir.Model, feeds: Sequence[Feed], pool: Executor) -> dict[ir.Value, float]:
    results = list(pool.map(Session(model, optimize=False).run, feeds))
    energies = {}
    for value in model.graph.outputs:
        arrays = [result[name_of(value)] for result in results]
        if all(isinstance(array, np.ndarray) and array.dtype.kind == "f" for array in arrays):
            energies[value] = float(np.mean([np.square(array, dtype=np.float64).sum() for array in arrays]))
    return {value: energy for value, energy in energies.items() if 0 < energy < np.inf}


def _energy_by_channel(gradient: Array) -> Array:
    rows = gradient.reshape(*(gradient.shape[:2] if gradient.ndim > 1 else (1, 1)), -1 if gradient.size else 0)
    return np.asarray(np.einsum("rcp,rcp->c", rows, rows), np.float64)


def _mean(passes: list[Gains]) -> Gains:
    names = dict.fromkeys(name for gains in passes for name in gains)
    found = {name: [gains[name] for gains in passes if name in gains] for name in names}
    return {
        name: np.sum(parts, axis=0) / len(passes)
        for name, parts in found.items()
        if len({part.shape for part in parts}) == 1
    }
