"""Step 4: for any choice of upgrades, makes the plan whose estimated output noise is least."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from quantkit.graph.edit import name_of
from quantkit.numerics.affine import Array
from quantkit.plan.placement import Role
from quantkit.plan.plan import Plan
from quantkit.plan.upgrades import FREE, RUN_TIME_SCALES, Cost, Kind, Upgrade, Upgrades, nodes_with
from quantkit.quantization.calibration import Calibration
from quantkit.quantization.job import Job
from quantkit.quantization.placement.fragile import fragile_layers
from quantkit.quantization.scales import with_scales
from quantkit.quantization.sensitivity.model import Sensitivity
from quantkit.quantization.upgrades.copies import with_copies
from quantkit.quantization.upgrades.groups import rounded_together
from quantkit.quantization.upgrades.stored_bits import stored_bits

_OF_LAYERS = (Kind.FINER_WEIGHTS, Kind.COPIES, *RUN_TIME_SCALES)
# These change no scale and no factor.
_OF_WEIGHTS = (Kind.FINER_WEIGHTS, Kind.WIDE_WEIGHTS)


@dataclass(frozen=True)
class Planner:
    """All that is known of a model, from which any number of plans are made."""

    calibration: Calibration
    sensitivity: Sensitivity
    job: Job
    _scaled: dict[Upgrades, Plan] = field(default_factory=dict)

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        """What the target asks for an upgrade at a node, if it has it there and the options allow it."""
        placed, options = self.calibration.placed, self.job.options
        fits_node = kind not in _OF_LAYERS or placed.plain.roles.get(node) is Role.LAYER
        overruled = {Kind.WIDE: options.activations} | dict.fromkeys(RUN_TIME_SCALES, not options.has_usual_activations)
        is_allowed = fits_node and kind in self.job.effort.upgrades and not overruled.get(kind)
        return placed.target.cost(kind, node) if is_allowed else None

    @cached_property
    def plain(self) -> Plan:
        """The plan with only those upgrades that cost nothing, or that fragile layers need."""
        placed = self.calibration.placed
        activations = (step.activation for step in placed.plain.integer_activations.values())
        nodes = [*placed.plain.roles, *(node for activation in activations for node in activation.nodes)]
        free = {Upgrade(kind, name_of(node)) for node in nodes for kind in Kind if self.cost(kind, node) == FREE}
        wide = nodes_with(frozenset(free), Kind.WIDE)
        wide.update(fragile_layers(placed.model.graph) if placed.target.fragile is Kind.WIDE else ())
        for _, touching in rounded_together(placed.plain, through_activations=True) if wide else ():
            if any(node.name in wide for node in touching):
                free.update(Upgrade(Kind.WIDE, name_of(node)) for node in touching)
        return self._plan(frozenset(free), None)

    def plan(self, upgrades: Upgrades, earlier: Plan | None = None) -> Plan:
        """Where these upgrades change nothing, the factors are those of an `earlier` plan, or of the plain one."""
        return self._plan(upgrades | self.plain.upgrades, earlier or self.plain)

    def _plan(self, upgrades: Upgrades, earlier: Plan | None) -> Plan:
        placed, key = self.calibration.placed, frozenset(each for each in upgrades if each.kind not in _OF_WEIGHTS)
        if key not in self._scaled:
            self._scaled[key] = self._with_scales(key, earlier)
        plan, finer = self._scaled[key], placed.target.precise_weights
        encodings, noise = dict(plan.encodings), dict(plan.weight_noise)
        names = nodes_with(upgrades, Kind.FINER_WEIGHTS)
        for layer in (layer for layer in encodings if layer.name in names):
            noise[layer] *= (encodings[layer].levels.limit / finer.limit) ** 2
            encodings[layer] = replace(encodings[layer], levels=finer)
        stored = stored_bits(placed, plan.placement, nodes_with(upgrades, Kind.WIDE_WEIGHTS))
        return replace(plan, upgrades=upgrades, encodings=encodings, weight_noise=noise, stored_bits=stored)

    def _with_scales(self, upgrades: Upgrades, earlier: Plan | None) -> Plan:
        placed, table, sensitivity = self.calibration.placed, self.calibration.table, self.sensitivity
        in_float, copies = nodes_with(upgrades, Kind.FLOAT), dict[str, Array]()
        blocks = frozenset(each for each in upgrades if each.kind is Kind.COPIES and each.node not in in_float)
        if blocks and table:
            model, table, channels, copies = with_copies(self.plain, blocks, table, sensitivity.channels)
            placed, sensitivity = replace(placed, model=model), replace(sensitivity, channels=channels)
        placement = placed.placement(upgrades)
        ends_in_float = {layer: placement.result(layer.output) not in placement.tensors for layer in placement.layers}
        encodings = {
            layer: placed.target.encoding(layer, self.job.options, end) for layer, end in ends_in_float.items()
        }
        plan = Plan(placed.model, upgrades, placement, encodings, copies=copies)
        return with_scales(plan, placed.target, table, sensitivity, self.job, earlier) if table else plan
