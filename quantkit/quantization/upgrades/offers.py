"""Lists what a target offers for a model: each upgrade with the noise that it removes, and what it costs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer, stored_weights
from quantkit.plan.ranking import Expense, Offers, Remedy
from quantkit.plan.upgrades import RUN_TIME_SCALES, Kind, Upgrade
from quantkit.quantization import tuning
from quantkit.quantization.planning import Planner
from quantkit.quantization.upgrades.copies import blocks_of_copies
from quantkit.quantization.upgrades.groups import rounded_together

# The share of its noise that a tensor, or a layer's weights, keep with 16 bits.
_LEFT_BY_16_BITS = 4.0**-8


def offers(planner: Planner) -> Offers:
    """The upgrades beyond those of the planner's plain plan."""
    lister, plan = _Lister(planner), planner.plain
    found = (*lister.for_weights(), *lister.for_tensors(), *lister.for_channels())
    remedies = [remedy for remedy in found if remedy]
    return Offers({**plan.tensor_noise, **plan.weight_noise}, remedies, lister.expenses)


class _Lister:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._plan = planner, planner.plain
        self._target, self._work = planner.calibration.placed.target, planner.calibration.workload
        self._weights = {node: sum(w.size for w in stored_weights(node).values()) for node in self._plan.model.graph}
        self._bytes = max(sum(self._weights.values()), tuning.FEWEST_STORED)
        self.expenses: dict[Upgrade, Expense] = {}

    def for_weights(self) -> Iterator[Remedy | None]:
        """Finer weights, or a float layer, whose stored weights may then get 16 bits."""
        for layer, encoding in self._plan.encodings.items():
            node, finer = layer.node, (encoding.levels.limit / self._target.precise_weights.limit) ** 2
            in_float, rounded = self._offer(Kind.FLOAT, node), self._is_stored(node)
            if finer < 1 and self._target.activations:
                yield _remedy([self._offer(Kind.FINER_WEIGHTS, node)], {layer: finer})
            # Stored weights are rounded to their nearest levels, without error feedback.
            yield _remedy([in_float], {layer: rounded * min(finer / tuning.LEFT_BY_ERROR_FEEDBACK, 1)})
            if rounded:
                yield _remedy([in_float, self._wide_weights(node)], {layer: _LEFT_BY_16_BITS})
        # Nothing is known of the noise of weights that are stored anyway, so they come last.
        narrow = (node for node in self._plan.model.graph if self._plan.stored_bits.get(name_of(node)) == 8)
        yield from (_remedy([self._wide_weights(node)], {}) for node in narrow)

    def for_tensors(self) -> Iterator[Remedy | None]:
        """A tensor is rounded to 8 bits under one scale for as long as any node that touches it needs that."""
        placement, shares = self._plan.placement, self._planner.sensitivity.run_time_shares
        present = placement.run_time_scales
        for tensors, nodes in rounded_together(placement, through_activations=False):
            noisy = [value for value in tensors if value in self._plan.tensor_noise]
            yield _remedy([self._offer(Kind.FLOAT, node) for node in nodes], dict.fromkeys(noisy, 0))
            for kind in RUN_TIME_SCALES:
                scaled = {node: self._offer(kind, node) for node in nodes}
                if any(scaled.values()):
                    read = [name_of(Layer(node).input) for node in nodes if scaled[node] and node.inputs[0] in tensors]
                    now = max((shares.get((name_of(v), present[v]), 1) for v in tensors if v in present), default=1)
                    left = min(sum(shares.get((name, kind), 1) for name in set(read)) / now, 1)
                    needs = [scaled[node] or self._offer(Kind.FLOAT, node) for node in nodes]
                    yield _remedy(needs, dict.fromkeys(noisy, left))
        for tensors, nodes in rounded_together(placement, through_activations=True):
            if placement.narrow.isdisjoint(tensors) and self._target.wide_activations:
                noisy = [value for value in tensors if value in self._plan.tensor_noise]
                yield _remedy([self._offer(Kind.WIDE, node) for node in nodes], dict.fromkeys(noisy, _LEFT_BY_16_BITS))

    def for_channels(self) -> Iterator[Remedy | None]:
        """Each block of copies builds on those before it."""
        table, work, layers = self._planner.calibration.table, self._work, self._plan.placement.layers
        if table is None or not any(self._planner.cost(Kind.COPIES, layer.node) for layer in layers):
            return
        for group, blocks in blocks_of_copies(self._plan, table):
            cost, needs = self._planner.cost(Kind.COPIES, group.maker), list[Upgrade | None]()
            for number, (channels, left) in enumerate(blocks if cost else (), 1):
                share, names = len(channels) / group.channels, list(map(name_of, group.nodes))
                peak = max(work.alive[name] + number * share * work.values[name] for name in names)
                if not cost or (self._target.memory_cost and peak > work.peak):
                    break
                needs.append(upgrade := Upgrade(Kind.COPIES, name_of(group.maker), number, channels))
                size = sum(self._weights[node] for node in group.nodes) / self._bytes
                self.expenses[upgrade] = Expense(share * sum(work.time(name, cost) for name in names), share * size)
                yield _remedy(needs, left)

    def _offer(self, kind: Kind, node: ir.Node) -> Upgrade | None:
        if (cost := self._planner.cost(kind, node)) is None:
            return None
        upgrade, work = Upgrade(kind, name_of(node)), self._work
        # A float layer has three more bytes for each weight: once it is loaded, if not in the file.
        size = 3 * self._weights[node] * (kind is Kind.FLOAT)
        growth = {Kind.WIDE: 1, Kind.FINER_WEIGHTS: 0}.get(kind, 3) * work.values[upgrade.node]
        memory = self._target.memory_cost * max((work.alive[upgrade.node] + growth) / work.peak - 1, 0)
        expense = Expense(work.time(upgrade.node, cost), size / self._bytes, memory)
        self.expenses[upgrade] = Expense(0) if upgrade in self._plan.upgrades else expense
        return upgrade

    def _is_stored(self, node: ir.Node) -> bool:
        return bool(self._target.stored_bits) and self._weights[node] >= tuning.FEWEST_STORED

    def _wide_weights(self, node: ir.Node) -> Upgrade | None:
        if Kind.WIDE_WEIGHTS not in self._planner.job.effort.upgrades:
            return None
        upgrade, more_bytes = Upgrade(Kind.WIDE_WEIGHTS, name_of(node)), 1 if 16 in self._target.stored_bits else 3
        self.expenses[upgrade] = Expense(0, more_bytes * self._weights[node] / self._bytes)
        return upgrade


def _remedy(needs: Iterable[Upgrade | None], left: Mapping[Any, float]) -> Remedy | None:
    """None if the target lacks one of the upgrades."""
    wanted = set(needs)
    return Remedy(frozenset(filter(None, wanted)), left) if wanted and None not in wanted else None
