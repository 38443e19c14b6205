"""Finds what a runtime makes one integer op of: DequantizeLinear nodes, a node, perhaps a clamp, and quantizers."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.activations import clamp_bounds
from quantkit.graph.edit import is_op, producer, sole_consumer
from quantkit.graph.qdq import LEVEL_TYPES, is_qdq, quantizer_of
from quantkit.numerics.affine import Affine


@dataclass(frozen=True)
class Unit:
    """An integer op. `last` is the clamp that is merged into `node`, or else `node` itself."""

    node: ir.Node
    last: ir.Node

    @property
    def operands(self) -> dict[int, Affine]:
        """By position, the quantizers of the activations that the node reads."""
        return {index: own for index, value in enumerate(self.node.inputs) if (own := read_as(value))}

    @property
    def results(self) -> dict[ir.Value, Affine]:
        """The outputs, with their quantizers."""
        return {value: own for value in self.last.outputs if (own := rounded_to(value))}


def read_as(value: ir.Value | None) -> Affine | None:
    """The quantizer of an activation that has just been dequantized."""
    dequantizer = producer(value, "DequantizeLinear")
    quantizer = producer(dequantizer.inputs[0], "QuantizeLinear") if dequantizer is not None else None
    return quantizer_of(quantizer, types=LEVEL_TYPES) if quantizer is not None else None


def rounded_to(value: ir.Value) -> Affine | None:
    """The quantizer of a tensor that nothing else reads."""
    reader = sole_consumer(value)
    return quantizer_of(reader, types=LEVEL_TYPES) if reader is not None and is_op(reader, "QuantizeLinear") else None


def units(graph: ir.Graph) -> Iterator[Unit]:
    """The graph may be changed on the way."""
    for node in [node for node in graph if not is_qdq(node)]:
        reader = sole_consumer(node.outputs[0])
        unit = Unit(node, reader if reader is not None and clamp_bounds(reader) else node)
        if unit.operands and unit.results:
            yield unit
