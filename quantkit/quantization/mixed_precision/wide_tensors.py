"""Finds the tensors whose widening to 16 bits removes the most noise."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import onnx_ir as ir

from quantkit.plan.activations import Form
from quantkit.plan.placement import Role
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.equalization.channels import partition
from quantkit.quantization.mixed_precision.greedy import Promotion, promotions

# Tensors that have one width: those that share a scale, and the two ends of an activation.
Group = tuple[ir.Value, ...]


class Widths:
    """What widening costs in a plan that is all 8-bit.

    A node computes at one width. Next to a 16-bit tensor, its other tensors therefore get 16-bit copies, which count.
    """

    def __init__(self, plan: Plan) -> None:
        placement, self._plan = plan.placement, plan
        tied, self._nodes = [[each.input, each.output] for each in plan.activations.values()], []
        for node, role in placement.roles.items():
            operands, results = placement.operands(node), [placement.result(value) for value in node.outputs]
            if role is Role.MOVE:
                tied.append(operands + results)
            elif role is not Role.CLAMP:
                self._nodes.append((set(operands), set(results)))
        parts = partition(placement.tensors, tied)
        self.groups: list[Group] = [tuple(part) for part in parts if not any(map(placement.stays_narrow, part))]
        self._noise = {group: sum(plan.tensor_noise.get(value, 0.0) for value in group) for group in self.groups}
        self._touching = {
            group: [ends for ends in self._nodes if not (ends[0] | ends[1]).isdisjoint(group)] for group in self.groups
        }
        sizes = {value: math.prod(shape) for value, shape in plan.shapes.items()}
        # How many tensors of the file each stands for, at 8 bits and at 16.
        self._narrow, self._wide = (
            {value: 1 + _inner_tensors(plan, value, wide) for value in placement.tensors} for wide in (False, True)
        )
        self._number, size = sum(self._narrow.values()), sum(self._narrow[value] * sizes[value] for value in sizes) or 1
        self._share = {value: (1 / self._number + sizes[value] / size) / 2 for value in placement.tensors}
        self._own = {group: sum(self._wide[value] * self._share[value] for value in group) for group in self.groups}

    def share(self, groups: Sequence[Group]) -> float:
        """About the share of the activations that then have 16 bits, half by their number and half by their size."""
        return math.fsum([*map(self._own.__getitem__, groups), *map(self._share.__getitem__, self._copied(groups))])

    def share_by_number(self, groups: Sequence[Group]) -> float:
        """The same by their number alone, among those of the file."""
        tensors, copies = [value for group in groups for value in group], len(self._copied(groups))
        wide, replaced = (sum(map(counts.__getitem__, tensors)) for counts in (self._wide, self._narrow))
        return (wide + copies) / (self._number - replaced + wide + copies)

    def _copied(self, groups: Sequence[Group]) -> list[ir.Value]:
        """The 8-bit tensors that a 16-bit node reads, and those that one writes."""
        wide, nodes = set(chain(*groups)), [ends for group in groups for ends in self._touching[group]]
        return [value for side in zip(*nodes, strict=True) for value in set[ir.Value]().union(*side) - wide]

    def ranked(self) -> Iterator[Promotion[Group]]:
        """Ever larger sets of groups."""

        def noise(chosen: tuple[Group, ...]) -> float:
            return max(self._plan.noise - sum(map(self._noise.__getitem__, chosen)), 0)

        def steps(chosen: tuple[Group, ...]) -> list[tuple[Group, ...]]:
            paid = {id(ends) for group in chosen for ends in self._touching[group]}

            def promise(group: Group) -> float:
                unpaid = [ends for ends in self._touching[group] if id(ends) not in paid]
                return self._noise[group] / (len(unpaid) + 0.1) / self._own[group]

            taken = set(chosen)
            return [(group,) for group in sorted(self.groups, key=promise, reverse=True) if group not in taken]

        return promotions(steps, noise, self.share, math.inf)

    def worth_widening(self, most: float) -> tuple[Group, ...]:
        """The groups that get 16 bits unasked, with at most this share of the tensors."""

        def profit(promotion: Promotion[Group]) -> float:
            return promotion.gain_db - tuning.DB_FOR_ALL_WIDE * self.share(promotion.chosen)

        choices, noise = [Promotion[Group]((), 0.0)], self._plan.noise
        for promotion in self.ranked():
            if noise < tuning.HARMLESS_NOISE or self.share_by_number(promotion.chosen) > most:
                break
            choices.append(promotion)
            noise = self._plan.noise / 10 ** (promotion.gain_db / 10)
        return max(choices, key=profit).chosen


def _inner_tensors(plan: Plan, output: ir.Value, wide: bool) -> int:
    """The gate of the activation that makes this tensor, and the input of its Sigmoid, where the file has them."""
    form, rescaled = plan.activations[output].form if output in plan.activations else None, output in plan.factors
    return 1 + (rescaled or wide) if form is Form.SIGMOID_GATE else form is Form.HARD_GATE and rescaled
