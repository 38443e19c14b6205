"""Finds the tensors whose widening to 16 bits removes the most noise."""

import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from quantkit.plan.activations import Form
from quantkit.plan.placement import Role
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.equalization.channels import partition
from quantkit.quantization.mixed_precision.greedy import Promotion, promotions

# Tensors that have one width: those that share a scale, and the two ends of an activation.
Group = tuple[ir.Value, ...]

# The tensors that a gate adds to the file, at most.
_INNER_TENSORS = {Form.HARD_GATE: 1, Form.SIGMOID_GATE: 2}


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
        self.groups: list[Group] = list(map(tuple, partition(placement.tensors, tied)))
        self._noise = {group: sum(plan.tensor_noise.get(value, 0.0) for value in group) for group in self.groups}
        self._touching = {
            group: [ends for ends in self._nodes if not (ends[0] | ends[1]).isdisjoint(group)] for group in self.groups
        }
        counts = dict.fromkeys(placement.tensors, 1)
        counts |= {value: 1 + _INNER_TENSORS.get(each.form, 0) for value, each in plan.activations.items()}
        sizes = {value: math.prod(shape) for value, shape in plan.shapes.items()}
        number, size = sum(counts.values()), sum(counts[value] * sizes[value] for value in counts) or 1
        self._share = {value: (1 / number + sizes[value] / size) / 2 for value in counts}
        self._own = {group: sum(counts[value] * self._share[value] for value in group) for group in self.groups}

    def share(self, groups: Iterable[Group]) -> float:
        """The share of the activations that then have 16 bits, half by their number and half by their size."""
        wide, read, written, own = set[ir.Value](), set[ir.Value](), set[ir.Value](), 0.0
        for group in groups:
            wide.update(group)
            own += self._own[group]
            for operands, results in self._touching[group]:
                read |= operands
                written |= results
        return own + math.fsum(self._share[value] for copied in (read, written) for value in copied - wide)

    def ranked(self, allowance: float) -> Iterator[Promotion[Group]]:
        """Ever larger sets of groups, up to this share."""

        def noise(chosen: tuple[Group, ...]) -> float:
            return max(self._plan.noise - sum(map(self._noise.__getitem__, chosen)), 0)

        def steps(chosen: tuple[Group, ...]) -> list[tuple[Group, ...]]:
            paid = {id(ends) for group in chosen for ends in self._touching[group]}

            def promise(group: Group) -> float:
                unpaid = [ends for ends in self._touching[group] if id(ends) not in paid]
                return self._noise[group] / (len(unpaid) + 0.1) / self._own[group]

            taken = set(chosen)
            return [(group,) for group in sorted(self.groups, key=promise, reverse=True) if group not in taken]

        return promotions(steps, noise, self.share, allowance)

    def worth_widening(self, allowance: float) -> tuple[Group, ...]:
        """The groups that get 16 bits unasked."""

        def profit(promotion: Promotion[Group]) -> float:
            return promotion.gain_db - tuning.DB_FOR_ALL_WIDE * self.share(promotion.chosen)

        if self._plan.noise < tuning.HARMLESS_NOISE:
            return ()
        return max([Promotion((), 0.0), *self.ranked(allowance)], key=profit).chosen
