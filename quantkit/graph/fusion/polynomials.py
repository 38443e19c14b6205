"""Multiplies out a run of arithmetic nodes, so that all ways of spelling one formula come to the same terms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import constant, is_op, producer, scalar
from quantkit.numerics.affine import Array

# The coefficient of each product of variables. A variable is a letter: {"xx": 2, "mx": 1, "": 3} is 2 x^2 + m x + 3.
Polynomial = Mapping[str, Array]
# Gives a node's result from its operands, for what is no sum or product.
Substitution = Callable[[ir.Node, list[Polynomial]], Polynomial | None]

ARITHMETIC_OPS = ("Add", "Mul", "Pow", "Sub")
_MOST_NODES, _HIGHEST_DEGREE = 24, 4


def variable(letter: str) -> Polynomial:
    """The variable itself."""
    return {letter: np.ones(())}


def total(*parts: Polynomial) -> Polynomial:
    """The sum, without the terms that cancel."""
    terms: dict[str, Array] = defaultdict(lambda: np.zeros(()))
    for part in parts:
        for letters, coefficient in part.items():
            terms[letters] = terms[letters] + coefficient
    return {letters: coefficient for letters, coefficient in terms.items() if coefficient.any()}


def product(left: Polynomial, right: Polynomial) -> Polynomial:
    """The product, multiplied out."""
    return total(*({"".join(sorted(a + b)): left[a] * right[b]} for a in left for b in right))


def matches(found: Polynomial, wanted: Mapping[str, Array | float], tolerance: float) -> bool:
    """Whether the terms are the same, and their coefficients agree to this share."""
    return found.keys() == wanted.keys() and all(np.allclose(found[k], wanted[k], tolerance, 0) for k in wanted)


def nodes_before(last: ir.Node, op_types: Collection[str], stop_at: ir.Value | None = None) -> list[ir.Node]:
    """A node and the nearest of those that lead to it through these ops, nearest first."""
    nodes = [last]
    for node in nodes:
        for source in (producer(value, *op_types) for value in variables(node) if value is not stop_at):
            if source is not None and source not in nodes and len(nodes) < _MOST_NODES:
                nodes.append(source)
    return nodes


def expand(nodes: list[ir.Node], x: ir.Value, substitute: Substitution) -> Polynomial | None:
    """The result of the first of these nodes in terms of "x", if they compute it from nothing else."""
    known: dict[ir.Value | None, Polynomial | None] = {x: variable("x")}

    def of(value: ir.Value | None) -> Polynomial | None:
        if value not in known:
            node = value.producer() if value is not None else None
            if (array := constant(value)) is not None:
                known[value] = {"": array.astype(np.float64)}
            elif node is not None and node in nodes:
                operands = [terms for terms in map(of, node.inputs) if terms is not None]
                known[value] = _apply(node, operands, substitute) if len(operands) == len(node.inputs) else None
        return known.get(value)

    with np.errstate(all="ignore"):
        return of(nodes[0].outputs[0])


def _apply(node: ir.Node, operands: list[Polynomial], substitute: Substitution) -> Polynomial | None:
    if any(len(letters) > _HIGHEST_DEGREE for terms in operands for letters in terms):
        return None
    if is_op(node, "Add"):
        return total(*operands)
    if is_op(node, "Sub"):
        return total(operands[0], product(operands[1], {"": -np.ones(())}))
    if is_op(node, "Mul"):
        return product(*operands)
    if is_op(node, "Pow") and (exponent := scalar(node.inputs[1])) in (2, 3):
        return reduce(product, [operands[0]] * int(exponent))
    return substitute(node, operands)
