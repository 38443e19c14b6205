"""Step 1: gets a model in normal form ready for its target, and says which nodes have to stay float."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from quantkit.graph.fixing import Shapes
from quantkit.graph.record import ROUNDING_KEY, TARGET_KEY
from quantkit.graph.upgrade import upgrade
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.plan.upgrades import RUN_TIME_SCALES, Kind, Upgrades, nodes_with
from quantkit.quantization.placement.exclusion import excluded_nodes
from quantkit.quantization.placement.place import place
from quantkit.targets.target import Target

_INT4_OPSET = 21


@dataclass(frozen=True)
class Placed:
    """The float model as its target wants it. `excluded` gives, by name, why a node stays float whatever else does."""

    model: ir.Model
    target: Target
    excluded: Mapping[str, str]

    @cached_property
    def plain(self) -> Placement:
        """The placement without any upgrade. No other has a quantized tensor that this one lacks."""
        return place(self.model.graph, self.target, self.excluded)

    def placement(self, upgrades: Upgrades) -> Placement:
        """The placement with these upgrades."""
        in_float = dict.fromkeys(nodes_with(upgrades, Kind.FLOAT), "float gains more there than it costs")
        scales = {name: kind for kind in RUN_TIME_SCALES for name in nodes_with(upgrades, kind)}
        if not (in_float or scales):
            return self.plain
        return place(self.model.graph, self.target, {**in_float, **self.excluded}, scales)


def place_model(
    given: ir.Model, normal: ir.Model, target: Target, options: QuantizationOptions, shapes: Shapes
) -> Placed:
    """`normal` is the normal form of the `given` model, and is rewritten in place."""

    def placed_for(target: Target, model: ir.Model) -> Placed:
        model.metadata_props.update({TARGET_KEY: target.name, ROUNDING_KEY: target.rounding})
        upgrade(model, _INT4_OPSET if options.weight_bits == 4 else target.opset)
        excluded = excluded_nodes(given, model, options, target)
        target.rewrite(model, excluded)
        return Placed(model, target, excluded)

    placed = placed_for(target.for_model(lambda each: placed_for(each, normal.clone()).plain), normal)
    placed.target.check_model(normal, placed.plain, shapes)
    return placed
