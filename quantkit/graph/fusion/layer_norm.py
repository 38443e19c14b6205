"""gain (x - m) / sqrt(q - m^2 + epsilon) + bias = LayerNormalization(x), with m the mean of x and q that of x^2.

In the polynomials, s is that root and r is 1 / s. A norm over another axis than the last goes between two Transposes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, dims, is_float, is_op, rank, required_input, scalar, sole_consumer
from quantkit.graph.fusion.polynomials import (
    ARITHMETIC_OPS,
    Polynomial,
    expand,
    matches,
    nodes_before,
    product,
    total,
)
from quantkit.graph.patterns import integers, keeps_elements_in_order, permutation, precedes
from quantkit.graph.traits import RESHAPING_OPS
from quantkit.numerics.affine import Array

OPSET = 17
_MEANS = ("GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_POWERS = {"Reciprocal": -1.0, "Sqrt": 0.5}
_PARTS = (*ARITHMETIC_OPS, *_MEANS, *_POWERS, *RESHAPING_OPS, "BatchNormalization", "Div", "Relu", "Transpose")
_TOLERANCE = 1e-5


class LayerNorm(NamedTuple):
    """A spelled-out norm. The gain and the bias have the shape of the normalized axes."""

    x: ir.Value
    axes: tuple[int, ...]
    gain: Array
    bias: Array
    epsilon: float

    def build(self, node: ir.Node, build: Builder) -> ir.Value:
        """What replaces the last node."""
        x, order = self.x, (*(axis for axis in range(rank(self.x) or 0) if axis not in self.axes), *self.axes)
        if moves := list(order) != sorted(order):
            moved = (n for n in x.consumers() if is_op(n, "Transpose") and permutation(n) == order)
            x = next((n.outputs[0] for n in moved if precedes(n, node)), None) or build.op("Transpose", x, perm=order)
        settings = {"axis": -len(self.axes), "epsilon": self.epsilon}
        operands = x, self.gain, self.bias if self.bias.any() else None
        (y,) = build.node("LayerNormalization", operands, settings, successor_of=node).outputs
        return build.op("Transpose", y, perm=np.argsort(order).tolist()) if moves else y


def find(last: ir.Node) -> LayerNorm | None:
    """The norm that ends in this node, and does not go on to a gain or a bias."""
    norm = _ending_in(last)
    reader = sole_consumer(last.outputs[0]) if norm else None
    return None if reader is not None and _ending_in(reader) else norm


def _ending_in(last: ir.Node) -> LayerNorm | None:
    if not is_op(last, "Add", "BatchNormalization", "Div", "Mul", "Sub") or not is_float(last.outputs[0]):
        return None
    nodes = nodes_before(last, _PARTS)
    for mean in (node for node in nodes if is_op(node, *_MEANS)):
        moments = _Moments(required_input(mean), _axes(mean))
        if moments.axes and (terms := expand(nodes, moments.x, moments.substitute)) and (norm := moments.norm(terms)):
            spelling = nodes_before(last, _PARTS, stop_at=moments.x)
            return norm if all(map(moments.broadcasts_rightly, spelling)) else None
    return None


def _axes(mean: ir.Node) -> tuple[int, ...]:
    """The reduced axes that have more than one element."""
    shape = dims(mean.inputs[0]) or ()
    stated = range(2, len(shape)) if is_op(mean, "GlobalAveragePool") else integers(mean, 1, "axes") or ()
    return tuple(axis for axis, size in enumerate(shape) if size != 1 and {axis, axis - len(shape)} & set(stated))


@dataclass
class _Moments:
    """What the nodes that are no sum or product make of x, if it is normalized over these axes."""

    x: ir.Value
    axes: tuple[int, ...]
    epsilon: float | None = None

    def substitute(self, node: ir.Node, operands: list[Polynomial]) -> Polynomial | None:
        terms = operands[0]
        if is_op(node, *_MEANS):
            return self._reduced(node, terms)
        if is_op(node, "Pow", *_POWERS):
            return self._power(terms, _POWERS.get(node.op_type) or scalar(node.inputs[1]))
        if is_op(node, "Div"):
            inverse = self._power(operands[1], -1)
            return product(terms, inverse) if inverse else None
        if is_op(node, "BatchNormalization"):
            return self._batch_norm(node, *operands)
        if is_op(node, "Relu"):
            return terms if matches(terms, {"q": 1, "mm": -1}, _TOLERANCE) else None
        is_statistic = all("x" not in letters and coefficient.size == 1 for letters, coefficient in terms.items())
        return terms if is_statistic and keeps_elements_in_order(node) else None

    def broadcasts_rightly(self, node: ir.Node) -> bool:
        """A statistic that has lost its axes must get them back before it meets x, or a constant for each channel."""
        if not is_op(node, *ARITHMETIC_OPS, "Div"):
            return True
        if all(value in variables(node) or scalar(value) is not None for value in node.inputs) and (
            len({dims(value) for value in variables(node)}) == 1
        ):
            return True
        return all(map(self._is_aligned, (*variables(node), *node.outputs)))

    def norm(self, terms: Polynomial) -> LayerNorm | None:
        """The norm that has these terms."""
        shape, gain, bias = dims(self.x) or (), terms.get("rx", np.zeros(())), terms.get("", np.zeros(()))
        if self.epsilon is None or not matches(total(terms, {"": -bias}), {"rx": gain, "mr": -gain}, _TOLERANCE):
            return None
        widths = np.broadcast_shapes(gain.shape, bias.shape, (1,) * len(shape))
        sizes = [size if isinstance(size := shape[axis], int) else widths[axis] for axis in self.axes]
        # Over several axes, only a gain for each element marks a layer norm, as against an instance or group norm.
        if math.prod(widths) not in ((1, *sizes) if len(sizes) == 1 else (math.prod(sizes),)) or 1 in sizes:
            return None
        if len(widths) != len(shape) or any(size > 1 for axis, size in enumerate(widths) if axis not in self.axes):
            return None
        full = [sizes[self.axes.index(axis)] if axis in self.axes else 1 for axis in range(len(shape))]
        gain, bias = (np.broadcast_to(array, full).reshape(sizes).astype(np.float32) for array in (gain, bias))
        return LayerNorm(self.x, self.axes, gain, bias, self.epsilon)

    def _is_aligned(self, value: ir.Value) -> bool:
        shape, own = dims(self.x) or (), dims(value) or ()
        kept = ((own[axis], size) for axis, size in enumerate(shape) if axis not in self.axes)
        return len(own) == len(shape) and all((found == 1) == (size == 1) for found, size in kept)

    def _reduced(self, node: ir.Node, terms: Polynomial) -> Polynomial | None:
        shape = dims(self.x) or ()
        sizes = [size for axis in self.axes if isinstance(size := shape[axis], int)]
        sums = is_op(node, "ReduceSum", "ReduceSumSquare")
        terms = product(terms, terms) if is_op(node, "ReduceSumSquare") else terms
        if _axes(node) != self.axes or rank(node.inputs[0]) != len(shape) or (sums and len(sizes) < len(self.axes)):
            return None
        if any(coefficient.size > 1 or "xxx" in letters for letters, coefficient in terms.items()):
            return None
        count = math.prod(sizes) if sums else 1
        means = ((letters.replace("xx", "q").replace("x", "m"), number) for letters, number in terms.items())
        return total(*({"".join(sorted(letters)): number * count} for letters, number in means))

    def _power(self, terms: Polynomial, exponent: float | None) -> Polynomial | None:
        if exponent == -1:
            return {"r": 1 / terms["s"]} if terms.keys() == {"s"} else None
        # An unbiased variance has a factor, which goes into the gain.
        factor, offset = (terms.get(letters, np.zeros(())) for letters in ("q", ""))
        is_variance = matches(total(terms, {"": -offset}), {"q": factor, "mm": -factor}, _TOLERANCE)
        if exponent not in (0.5, -0.5) or not is_variance or factor.size * offset.size > 1 or factor <= 0:
            return None
        if self.epsilon not in (None, epsilon := float((offset / factor).item())):
            return None
        self.epsilon = epsilon
        return {"s" if exponent == 0.5 else "r": factor**exponent}

    def _batch_norm(self, node: ir.Node, x: Polynomial, *statistics: Polynomial) -> Polynomial | None:
        """Keras makes each token a channel, and normalizes those by their own statistics."""
        gain, bias, mean, variance = statistics
        root = self._power(total(variance, {"": np.array(attribute(node, "epsilon", 1e-5))}), -0.5)
        by_token = self.axes == tuple(axis for axis, size in enumerate(dims(self.x) or ()) if axis != 1 and size != 1)
        if not (root and by_token and matches(gain, {"": 1}, 0) and not total(bias)):
            return None
        return product(total(x, product(mean, {"": -np.ones(())})), root)
