"""Chooses which inputs of linear layers get their scale at run time, for each call or for each token.

In a transformer a few tokens of a few samples hold values many times larger than the rest. A static scale has to cover
those, while one that is computed at run time covers only what is there.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import decibels
from quantkit.plan.placement import Placement
from quantkit.plan.plan import Plan, RunTimeScale
from quantkit.quantization import tuning
from quantkit.quantization.ranges.clipping import Seen

# A longer sum could overflow int32, with no static scale to bound it by.
_DEEPEST = 60_000


def token_inputs(placement: Placement) -> dict[ir.Value, list[Layer]]:
    """The float tensors that only linear layers on tokens read as levels, with those layers."""
    on_tokens = {
        layer.node: layer for layer in placement.layers if layer.is_on_tokens and layer.stored.shape[1] < _DEEPEST
    }
    readers = {
        layer.input: [node for node in layer.input.consumers() if node in placement.roles]
        for layer in on_tokens.values()
        if layer.input in placement.tensors and not placement.comes_as_levels(layer.input)
    }
    return {
        value: [on_tokens[n] for n in nodes] for value, nodes in readers.items() if all(n in on_tokens for n in nodes)
    }


class TokenRanges:
    """Watches the backward passes, to learn how much of a tensor's rounding noise each kind of scale leaves."""

    def __init__(self, placement: Placement, table: CalibrationTable) -> None:
        self._seen = {value: Seen.of(table.tensors[name_of(value)]) for value in token_inputs(placement)}
        self._noise: dict[ir.Value, list[tuple[float, float, float]]] = defaultdict(list)

    def see(self, value: ir.Value, gradient: Array, rows: Array) -> None:
        """Count one pass. Equalization will even out the channels, about by the square root of their ranges."""
        if value not in self._seen or not rows.size:
            return
        gradient, rows = (np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in (gradient, rows))
        extent = self._seen[value].extent
        size = np.sqrt(extent.sum(axis=0) + 1e-3 * extent.max() + 1e-30).astype(np.float32)
        weights, even = np.square(gradient * size).sum(axis=1, dtype=float), rows / size
        ends = np.maximum([-even.min(axis=1), even.max(axis=1)], 0).astype(float)
        largest = ends.max(axis=0) + 1e-30
        spans = (extent / size).max(axis=1).sum(), ends.max(axis=1).sum(), largest * (ends / largest).max(axis=1).sum()
        static, by_call, by_token = (float(np.sum(weights * span**2)) for span in spans)
        self._noise[value].append((static, by_call, by_token))

    def left(self, value: ir.Value, scale: RunTimeScale) -> float:
        """The share of the noise under a static scale that remains."""
        static, by_call, by_token = (math.fsum(own) for own in zip((0, 0, 0), *self._noise[value], strict=True))
        share = (by_call if scale == "call" else by_token) / static if static else 1.0
        return share if math.isfinite(share) and share > 0 else 1.0


def with_run_time_scales(plan: Plan, ranges: TokenRanges, work: Mapping[Layer, float], price: float) -> Plan:
    """`plan` must have been made as if each token input had a scale for each call, which costs no time."""
    inputs, noise, total = token_inputs(plan.placement), dict(plan.tensor_noise), plan.noise
    scales: dict[ir.Value, RunTimeScale] = {}

    def saved(value: ir.Value) -> float:
        return noise[value] * (1 - ranges.left(value, "token") / ranges.left(value, "call"))

    def cost(value: ir.Value) -> float:
        return sum(work[layer] * _time_added(layer) for layer in inputs[value])

    for value in sorted(inputs, key=lambda value: -saved(value) / (cost(value) + 1e-12)):
        static = noise[value] / ranges.left(value, "call")
        least_db = price * max(tuning.TOKEN_DB * cost(value), 10 * tuning.NEGLIGIBLE)
        if total > tuning.HARMLESS_NOISE and decibels(total, max(total - saved(value), 0)) > least_db:
            total -= saved(value)
            scales[value], noise[value] = "token", noise[value] - saved(value)
        # A static scale is a little faster for a Gemm, and slower for a Conv.
        elif len(plan.shapes[value]) > 2 or static - noise[value] > max(
            tuning.NEGLIGIBLE * total, tuning.HARMLESS_NOISE / len(inputs)
        ):
            scales[value] = "call"
        else:
            noise[value] = static
    return replace(plan, run_time_scales=scales, tensor_noise=noise)


def _time_added(layer: Layer) -> float:
    """By a scale for each token, as a share of the layer's time, which includes passes like those."""
    passes = float(np.sum(np.divide(tuning.TOKEN_MACS, layer.stored.shape[:2])))
    return passes / (1 + passes)
