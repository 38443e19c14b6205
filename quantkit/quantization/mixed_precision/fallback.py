"""Finds the layers whose return to float removes the most noise."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import onnx_ir as ir

from quantkit.graph.layers import Layer
from quantkit.numerics.metrics import decibels
from quantkit.plan.placement import Placement, Role
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.mixed_precision.greedy import CANDIDATES, Promotion, promotions

_FEW_SOURCES = 12

# The placement with these further nodes in float, each with its reason.
PlaceWith = Callable[[Mapping[str, str]], Placement]


def worth_leaving_in_float(
    place_with: PlaceWith, plan: Plan, work: Mapping[Layer, float], float_share: float
) -> tuple[Layer, ...]:
    """The few layers, if any, that cause so much of the noise that they should stay float unasked."""

    def cost(layer: Layer) -> float:
        return max(work[layer], tuning.LEAST_WORK)

    def profit(fallback: Promotion[Layer]) -> float:
        return fallback.gain_db - tuning.DB_FOR_ALL_WORK * sum(map(cost, fallback.chosen))

    if plan.noise < tuning.HARMLESS_NOISE:
        return ()
    least_db = tuning.WORTHWHILE_DB if plan.noise >= tuning.POOR_NOISE else tuning.NEARLY_ALL_DB
    largest = sorted([*plan.tensor_noise.values(), *plan.weight_noise.values()])[-_FEW_SOURCES:]
    if plan.noise < tuning.POOR_NOISE and decibels(plan.noise, max(plan.noise - sum(largest), 0)) < least_db:
        return ()
    allowance = float_share - (1 - sum(work.values()))
    # A model with no layer left in integers would be no answer.
    partial = (each for each in fallbacks(place_with, plan, cost, allowance) if len(each.chosen) < len(work))
    return max([Promotion[Layer]((), least_db), *partial], key=profit).chosen


def fallbacks(
    place_with: PlaceWith, plan: Plan, cost: Callable[[Layer], float], allowance: float
) -> Iterator[Promotion[Layer]]:
    """Ever larger sets of layers, each grown by the step that removes the most noise for its cost.

    A tensor is rounded as long as any layer next to it is an integer one, so a step may take several layers.
    """

    @lru_cache(2 * CANDIDATES)
    def placed(chosen: tuple[Layer, ...]) -> Placement:
        return place_with({layer.name: "trial" for layer in chosen}) if chosen else plan.placement

    return promotions(
        lambda chosen: _steps(plan, placed(chosen)),
        lambda chosen: _noise(plan, placed(chosen)),
        lambda chosen: sum(map(cost, chosen)),
        allowance,
    )


def _noise(plan: Plan, placement: Placement) -> float:
    tensors = sum(plan.tensor_noise.get(value, 0.0) for value in placement.tensors)
    return tensors + sum(plan.weight_noise.get(layer, 0.0) for layer in placement.layers)


def _steps(plan: Plan, placement: Placement) -> list[tuple[Layer, ...]]:
    """The layers around each tensor, and each layer alone, noisiest first."""
    steps: list[tuple[float, tuple[Layer, ...]]] = [
        (plan.weight_noise.get(layer, 0.0), (layer,)) for layer in placement.layers
    ]
    noisiest = sorted(placement.tensors, key=lambda value: -plan.tensor_noise.get(value, 0.0))[: 4 * CANDIDATES]
    steps += [(plan.tensor_noise.get(value, 0.0), _layers_around(value, placement)) for value in noisiest]
    return list(dict.fromkeys(step for _, step in sorted(steps, key=lambda entry: -entry[0]) if step))


def _layers_around(value: ir.Value, placement: Placement) -> tuple[Layer, ...]:
    source = placement.before_clamp(value).producer()
    nodes = dict.fromkeys([source] if source is not None else [])
    pending = [value]
    while pending:
        readers = [node for node in pending.pop().consumers() if node in placement.roles and node not in nodes]
        nodes.update(dict.fromkeys(readers))
        pending += [output for node in readers if placement.roles[node] is not Role.LAYER for output in node.outputs]
    return tuple(Layer(node) for node in nodes if placement.roles.get(node) is Role.LAYER)
