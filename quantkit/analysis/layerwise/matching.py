"""Finds the tensors of the normalized float model in a quantized file, by name. These checkpoints bound the layers."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.graph.activations import activation_after, clamp_bounds, pointwise_nodes
from quantkit.graph.edit import (
    attribute,
    is_float,
    is_op,
    name_of,
    sole_consumer,
    values_by_name,
)
from quantkit.graph.levels import level_tensors
from quantkit.graph.rescaling import read_factors
from quantkit.graph.selection import selected_values
from quantkit.graph.traits import LAYER_OPS
from quantkit.numerics.affine import Affine, Array

# Past these, the two models may hold different rows of different lengths.
# Sigmoid is within half a percent of its limits beyond this, and Tanh beyond half of it.
_SIGMOID_FLAT = 5.5


@dataclass(frozen=True, eq=False)
class Counterpart:
    """The file's tensor `stored` holds the float tensor `name`, times `factors` by channel, in levels if `affine`."""

    name: str
    stored: str
    affine: Affine | None
    factors: Array | None = None

    def rescaled(self, real: Array) -> Array:
        """Float values as the file's quantizer meets them."""
        return real if self.factors is None else real * _by_channel(self.factors, real)

    def encode(self, real: Array) -> Array:
        """What the file would hold for these float values."""
        return self.affine.quantize(self.rescaled(real)) if self.affine else self.rescaled(real)

    def decode(self, stored: Array) -> Array:
        """The float values that the file's tensor stands for."""
        real = self.affine.dequantize(stored) if self.affine else stored
        return real if self.factors is None else real / _by_channel(self.factors, real)


def _by_channel(factors: Array, tensor: Array) -> Array:
    return factors.reshape((-1,) + (1,) * (tensor.ndim - 2))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The end of a layer. `before_activation` holds the layer's other quantized tensors."""

    result: Counterpart
    before_activation: tuple[Counterpart, ...] = ()

    @property
    def tensors(self) -> tuple[Counterpart, ...]:
        """All of them, in the order of execution."""
        return (*self.before_activation, self.result)


def find_checkpoints(normalized: ir.Model, quantized: ir.Model) -> list[Checkpoint]:
    """In the order of execution: each quantized tensor, each float result of a layer with weights, each output.

    An activation's input is no checkpoint, since a good quantizer clips there what the activation would flatten anyway.
    """
    graph = normalized.graph
    counterparts = _counterparts(graph, quantized)
    pointwise, merged = pointwise_nodes(graph), set[ir.Value]()
    checkpoints = {}
    for value in _comparable_tensors(graph):
        if value in merged:
            continue
        activation = None if value.is_graph_input() else activation_after(value, pointwise)
        run = [value, *(node.outputs[0] for node in activation.nodes)] if activation else [value]
        merged.update(run)
        found = [counterparts[name_of(tensor)] for tensor in run if tensor.name in counterparts]
        levels = [counterpart for counterpart in found if counterpart.affine]
        if found and (levels or run[-1].is_graph_output() or is_op(value.producer(), *LAYER_OPS)):
            checkpoints[found[-1].name] = Checkpoint(found[-1], tuple(c for c in levels if c is not found[-1]))
    return [checkpoints[name] for name in values_by_name(graph) if name in checkpoints]


def _comparable_tensors(graph: ir.Graph) -> list[ir.Value]:
    selected = selected_values(graph)
    tensors = [*graph.inputs, *(value for node in graph for value in node.outputs if value not in selected)]
    return [value for value in tensors if value.name and (is_float(value) or value.type is None)]


def _counterparts(graph: ir.Graph, quantized: ir.Model) -> dict[str, Counterpart]:
    floats, stored = values_by_name(graph), values_by_name(quantized.graph)
    factors, levels = read_factors(quantized.metadata_props), level_tensors(quantized.graph)
    found: dict[str, Counterpart] = {}
    # Where a layer computes in 16 bits and its result is then narrowed, that rounding is the layer's too.
    in_order = [(value, affine) for value, affine in levels.items() if not value.is_graph_input()][::-1]
    for value, affine in sorted(in_order, key=lambda entry: entry[1].bits):
        if name := next((name for name in _float_names(value, stored) if name in floats), None):
            found.setdefault(name, Counterpart(name, name_of(value), affine, factors.get(name)))
    for name in floats.keys() & stored.keys():
        value = stored[name]
        quantized_as = [node.outputs[0] for node in value.consumers() if node.op_type == "QuantizeLinear"]
        if levels.keys().isdisjoint([value, *quantized_as]):
            found.setdefault(name, Counterpart(name, name_of(_as_read(value)), None, factors.get(name)))
    for counterpart in list(found.values()):
        clamp = sole_consumer(floats[counterpart.name])
        if clamp and clamp.outputs[0].name not in found and _clamps_like(counterpart, clamp):
            del found[counterpart.name]
            found[name_of(clamp.outputs[0])] = replace(counterpart, name=name_of(clamp.outputs[0]))
    return found


def _as_read(value: ir.Value) -> ir.Value:
    """The tensor after a quantizer that is not one map of 8 or 16 bits, such as one by channel, which may clamp it."""
    quantizer = sole_consumer(value)
    restorer = quantizer and quantizer.op_type == "QuantizeLinear" and sole_consumer(quantizer.outputs[0])
    return restorer.outputs[0] if restorer and restorer.op_type == "DequantizeLinear" else value


def _float_names(levels: ir.Value, stored: Collection[str]) -> list[str]:
    """The names that quantizers leave around the levels of a tensor, the most telling first."""
    after = [node.outputs[0] for node in levels.consumers() if node.op_type == "DequantizeLinear"]
    source = levels.producer()
    before = source.inputs[:1] if source and source.op_type == "QuantizeLinear" else ()
    names = [name_of(value) for value in (*after, *before, levels) if value]
    # In operator form only the stem is left. Where the file still has that tensor, its levels may be of another.
    stem = name_of(levels).removesuffix("_quantized")
    return names if stem in stored else [*names, stem]


def _clamps_like(counterpart: Counterpart, node: ir.Node) -> bool:
    """Whether the tensor's quantizer has taken the place of the Relu or Clip that reads it in the float model."""
    bounds, affine = clamp_bounds(node), counterpart.affine
    if bounds is None or affine is None:
        return False
    return bounds[0] - affine.scale <= affine.bounds[0] and affine.bounds[1] <= bounds[1] + affine.scale


def live_range(value: ir.Value) -> tuple[float, float]:
    """Outside this range the tensor's readers give a constant, so that clipping there does no harm."""
    readers = value.consumers()
    op_types = sorted(node.op_type for node in readers)
    if op_types == ["HardSigmoid"] and (alpha := attribute(readers[0], "alpha", 0.2)) > 0:
        beta = attribute(readers[0], "beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    known = {
        ("HardSwish",): (-3.0, math.inf),
        ("Mul", "Sigmoid"): (-_SIGMOID_FLAT, math.inf),
        ("Sigmoid",): (-_SIGMOID_FLAT, _SIGMOID_FLAT),
        ("Tanh",): (-_SIGMOID_FLAT / 2, _SIGMOID_FLAT / 2),
    }
    return known.get(tuple(op_types)) or clamp_bounds(sole_consumer(value)) or (-math.inf, math.inf)
