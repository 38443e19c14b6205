"""Measures how much of the noise in each channel of each tensor reaches the model's outputs.

A random direction at the outputs is passed back through the float model. The squared gradient of an element is then
an unbiased estimate of the output noise that a unit of its own noise causes, so one backward pass rates every tensor.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.data.dataset import Feed
from quantkit.evaluation.parts import Part
from quantkit.graph.edit import is_float, is_op, name_of
from quantkit.graph.gradients import Trace, Vjp, vjp_of
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.quantization import tuning
from quantkit.quantization.sensitivity.directions import Directions, deciding_tensors

# By tensor name, for each channel: the output noise, as a share of its part's energy, per unit of noise variance.
Sensitivities = dict[str, Array]
# Is shown a tensor with its gradient and its values, in each pass.
Watch = Callable[[ir.Value, Array, Array], None]

# One sample spans about this many steps of a channel's range. A smaller map has no flat regions to speak of.
_PERIODS, _SMALLEST_MAP = 128, 256


def measure_sensitivities(
    model: ir.Model,
    parts: Sequence[Part],
    feeds: Sequence[Feed],
    tensors: Collection[ir.Value],
    pool: Executor,
    watch: Watch | None = None,
) -> Sensitivities:
    """From one backward pass for each feed. Each part of the outputs counts equally, whatever its size."""
    affected, nodes = set(tensors), []
    for node in model.graph:
        if not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)
            nodes.append(node)
    everything = [name_of(value) for node in model.graph for value in node.outputs if value.name]
    starting = pool.submit(Session, model, everything, optimize=False)
    vjps = {node: vjp_of(node) for node in reversed(nodes)}
    session = starting.result()
    values = {name_of(value): value for value in affected if is_float(value) or value.type is None}
    parts = [part for part in (*parts, *deciding_tensors(model.graph)) if part.output in values]

    ends = Session(model, [part.output for part in parts], optimize=False, arena=False)
    directions = Directions(parts, pool.map(ends.run, feeds))

    def one_pass(seed: int, feed: Feed) -> Sensitivities:
        trace = Trace({**feed, **session.run(feed)}, np.random.default_rng(seed), tuning.LEAK)
        pending = {values[name]: direction for name, direction in directions.draw(trace.tensors, trace.random).items()}
        with np.errstate(all="ignore"):  # Figures that come out as NaN or infinite are not used.
            return _pass_back(trace, pending, vjps, tensors, watch)

    return _mean(list(pool.map(one_pass, range(len(feeds)), feeds)))


def sensitivity_of(value: ir.Value, energy: Array, sensitivities: Sensitivities) -> Array:
    """By channel, given their energies. Unmeasured, each channel is taken to matter as much as any."""
    sensitivity = sensitivities.get(name_of(value))
    if sensitivity is None or not np.isfinite(sensitivity).all() or not sensitivity.any():
        floored = energy + 0.1 * np.median(energy) + 1e-6 * energy.max() if energy.any() else energy + 1e30
        # No gradient came through, as behind a Relu that was never open. Only other samples could change that.
        share = tuning.LEAK**2 if sensitivity is not None and not sensitivity.any() else 1
        return np.asarray(share / floored / len(energy))
    if sensitivity.shape != energy.shape:
        return np.full(energy.shape, sensitivity.sum() / len(energy))
    return np.asarray(sensitivity + 1e-9 * sensitivity.max())


def stand_in_feeds(model: ir.Model, table: CalibrationTable, count: int) -> list[Feed]:
    """Smooth noise with the inputs' statistics. Where there are no samples, it still shows which paths amplify."""
    if not all(is_float(value) and value.name in table.tensors for value in model.graph.inputs):
        return []
    random, entries = np.random.default_rng(0), {x: table.tensors[name_of(x)] for x in model.graph.inputs}
    return [{name_of(x): _stand_in(x, entry, random) for x, entry in entries.items()} for _ in range(count)]


def _stand_in(value: ir.Value, entry: TensorRange, random: np.random.Generator) -> Array:
    """--shape may have fixed other sizes than the table's."""
    noise = random.standard_normal(value.shape.numpy() if value.shape and value.shape.is_static() else entry.shape)
    for axis in range(2, noise.ndim):
        noise = noise.cumsum(axis)
    if entry.channel_mean is not None and entry.channel_variance is not None:
        standard = (noise - noise.mean()) / (noise.std() + 1e-30)
        noise = (standard.swapaxes(1, -1) * np.sqrt(entry.channel_variance) + entry.channel_mean).swapaxes(1, -1)
    return np.asarray(np.clip(noise, entry.low, entry.high), np.float32, order="C")


def _pass_back(
    trace: Trace,
    pending: dict[ir.Value, Array],
    vjps: Mapping[ir.Node, Vjp],
    tensors: Collection[ir.Value],
    watch: Watch | None,
) -> Sensitivities:
    sensitivities: Sensitivities = {}

    def record(gradients: Mapping[ir.Value, Array]) -> None:
        for value in filter(tensors.__contains__, gradients):
            # A clamp's result is rated by its input, so its flat regions need no second look.
            values = None if is_op(value.producer(), "Relu", "Clip") else trace[value]
            sensitivities[name_of(value)] = _sensitivity(gradients[value], values)
            if watch:
                watch(value, gradients[value], trace[value])

    for node, vjp in vjps.items():
        arrived = {value: pending.pop(value) for value in node.outputs if value in pending}
        record(arrived)
        for value, gradient in vjp(trace, arrived) if any(each.size for each in arrived.values()) else ():
            if value is not None and trace[value].dtype.kind == "f":
                pending[value] = pending[value] + gradient if value in pending else gradient
    record(pending)
    return sensitivities


def _sensitivity(gradient: Array, values: Array | None) -> Array:
    """Equal values round alike, so in a flat region the errors add up instead of averaging out.

    A rounding error is a periodic function of the value. Its first harmonic shows how far they do.
    """
    shape = (*(gradient.shape[:2] if gradient.ndim > 1 else (1, 1)), -1 if gradient.size else 0)
    rows = gradient.reshape(shape)
    independent, shared = np.einsum("rcp,rcp->c", rows, rows), np.square(np.einsum("rcp->rc", rows)).sum(axis=0)
    total = independent + tuning.COHERENT_SHARE * shared
    if values is not None and rows.shape[2] >= _SMALLEST_MAP:
        values = values.reshape(shape)
        spans = np.ptp(values, axis=2)
        phases = values * (_PERIODS * 2 * np.pi / (spans[..., None] + 1e-30))
        flat = sum(np.square(np.einsum("rcp,rcp->rc", rows, wave(phases)) * spans).sum() for wave in (np.sin, np.cos))
        # By channel this would be too rough an estimate, so the whole tensor gets one multiple.
        excess = flat / (np.einsum("c,rc->", independent, np.square(spans)) / len(rows) + 1e-300) - 1
        total = total + tuning.FLAT_SHARE * np.clip(excess, 0, tuning.MOST_FLAT) * independent
    return np.asarray(total, float)


def _mean(passes: list[Sensitivities]) -> Sensitivities:
    names = dict.fromkeys(name for sensitivities in passes for name in sensitivities)
    found = {name: [sensitivities[name] for sensitivities in passes if name in sensitivities] for name in names}
    steady = {name: parts for name, parts in found.items() if len({part.shape for part in parts}) == 1}
    return {name: np.sum(parts, axis=0) / len(passes) for name, parts in steady.items()}
