"""Which activations of a plan run in integers, and where channel factors are worth the nodes that they cost."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation
from quantkit.graph.edit import dims
from quantkit.numerics.affine import Array
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.activations import Form, IntegerActivation, hard_swish
from quantkit.plan.placement import Placement
from quantkit.quantization import tuning
from quantkit.quantization.equalization.channels import Channels
from quantkit.quantization.equalization.noise import ActivationNoise
from quantkit.quantization.ranges import ClippingRange
from quantkit.targets.target import Target

# A gate's bias is counted in steps of its input, and would overflow if those were tiny.
_SMALLEST_GATED_RANGE = 0.1


def activation_forms(
    placement: Placement,
    target: Target,
    options: QuantizationOptions,
    ranges: Mapping[ir.Value, ClippingRange],
    shapes: Mapping[ir.Value, tuple[int, ...]],
) -> dict[ir.Value, IntegerActivation]:
    """By output: the activations that were placed in integers, and the hard-swishes that are faster as gates."""
    # A gate has a weight scale for each channel, and an output range of [0, 1].
    allowed = options.has_channel_scales and not options.symmetric_activations
    gates = (a for a in placement.activations.values() if allowed and target.runs_as_gate(a))
    return {a.output: hard_swish(a) for a in gates if _can_gate(a, ranges, shapes)} | placement.integer_activations


def _can_gate(
    activation: Activation, ranges: Mapping[ir.Value, ClippingRange], shapes: Mapping[ir.Value, tuple[int, ...]]
) -> bool:
    shape = shapes[activation.input]
    return (
        len(shape) in (3, 4)
        and math.prod(shape[2:]) > 1
        and (dims(activation.input) or ())[1:2] == shape[1:2]
        and all(
            end in ranges and len(ranges[end].sensitivity) == shape[1] for end in (activation.input, activation.output)
        )
        and ranges[activation.input].extent.sum(axis=0).max() > _SMALLEST_GATED_RANGE
    )


def without_depthwise_factors(channels: Channels, forms: Collection[IntegerActivation]) -> Channels:
    """Under one weight scale, an activation's Conv could undo factors only roughly."""
    ends = {end for each in forms if each.form is not Form.HOMOGENEOUS for end in (each.input, each.output)}
    return channels.without(family for family in channels.families if ends.intersection(family))


def without_idle_families(
    channels: Channels,
    activations: ActivationNoise,
    factors: Array,
    placement: Placement,
    forms: Collection[IntegerActivation],
) -> tuple[Channels, Array]:
    """Factors cost a Mul next to float nodes, and a Conv before a Sigmoid. Drop those that gain nearly nothing."""
    sides = (activations.by_tensor(each) for each in (np.ones_like(factors), factors))
    plain, equalized = ({value: own.sum() for value, own in side.items()} for side in sides)
    negligible = tuning.WORTH_A_NODE * sum(equalized.values())
    gated = {
        end for each in forms if each.output not in placement.integer_activations for end in (each.input, each.output)
    }
    integer = {*placement.roles, *(node for each in forms for node in each.activation.nodes)}
    before_sigmoids = {each.input for each in forms if each.form is Form.SIGMOID_GATE}

    def costs_a_node(value: ir.Value) -> bool:
        float_readers = value.is_graph_output() or not integer.issuperset(value.consumers())
        float_source = not (placement.comes_as_levels(value) or value in placement.integer_activations)
        return value not in gated and (float_readers or float_source or value in before_sigmoids)

    idle = [
        family
        for family in channels.families
        if any(map(costs_a_node, family)) and sum(plain.get(v, 0) - equalized.get(v, 0) for v in family) < negligible
    ]
    factors = factors.copy()
    for family in idle:
        factors[np.concatenate([channels.factor_numbers[value] for value in family])] = 1
    return channels.without(idle), factors
