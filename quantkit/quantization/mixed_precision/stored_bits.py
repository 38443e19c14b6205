"""Chooses how many bits the weights of each float layer keep in the file."""

from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, is_float, is_op, name_of
from quantkit.graph.traits import LAYER_OPS
from quantkit.plan.placement import Placement
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning

# Fewer would save too few bytes for any added error.
_FEWEST_WEIGHTS = 8192
# Where nothing is known of their error, layers get 8 bits only if they add more than this to the integer ones.
_SLIGHT_SHARE = 0.1


def _storable(placement: Placement, exact: Container[str]) -> dict[ir.Node, int]:
    """The float layers whose weights may be rounded, with their number."""
    layers = (node for node in placement.float_reasons if is_op(node, *LAYER_OPS) and node.name not in exact)
    weights = {node: constant(node.inputs[1]) for node in layers if is_float(node.inputs[1])}
    return {
        node: w.size for node, w in weights.items() if w is not None and w.size and w.ndim > 1 and np.isfinite(w).all()
    }


def stored_bits(
    plan: Plan, weight_noise: Mapping[str, float], exact: Container[str], has_budget: bool
) -> dict[str, int]:
    """8, or 16 where the weights are the trouble. `weight_noise` is what each would cause as an integer layer."""
    sizes, in_integers = _storable(plan.placement, exact), sum(layer.stored.size for layer in plan.placement.layers)

    def bits(name: str) -> int:
        if name not in weight_noise:
            return 16 if has_budget or sum(sizes.values()) < _SLIGHT_SHARE * in_integers else 8
        return 8 if weight_noise[name] <= tuning.STORED_NOISE * plan.noise else 16

    fewest = _FEWEST_WEIGHTS if plan.placement.layers else 0
    return {name_of(n): bits(name_of(n)) for n, size in sizes.items() if size >= fewest}
