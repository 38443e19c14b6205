"""Einsum, as transposes, sums and products of matrices."""

import math
from collections import Counter

import onnx_ir as ir

from quantkit.graph.edit import attribute
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.spelling.term import Formula, Term

# Names for the axes that an ellipsis stands for.
_UNNAMED = "01234567"


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = []
    for letters, rank in zip(left.split(","), ranks, strict=True):
        count = rank - len(letters.replace("...", ""))
        operands.append(letters.replace("...", _UNNAMED[len(_UNNAMED) - count :]))
    counts = Counter("".join(operands))
    unnamed = "".join(letter for letter in _UNNAMED if letter in counts)
    once = "".join(sorted(letter for letter, count in counts.items() if count == 1 and letter not in _UNNAMED))
    return operands, right.replace("...", unnamed) if arrow else unnamed + once


def _arranged(x: Term, letters: str, wanted: str) -> Term:
    """Summed over the axes that are not wanted."""
    if summed := [axis for axis, letter in enumerate(letters) if letter not in wanted]:
        x, letters = x.reduced("ReduceSum", summed, keepdims=0), "".join(filter(wanted.__contains__, letters))
    return x if letters == wanted else x.transposed(*map(letters.index, wanted))


def _product(a: Term, first: str, b: Term, second: str, later: str) -> tuple[Term, str]:
    """With the axes that are needed `later`."""
    sizes = dict(zip(first, a.shape, strict=True))
    require(all(sizes.get(letter, n) == n for letter, n in zip(second, b.shape, strict=True)), "it broadcasts")
    sizes |= dict(zip(second, b.shape, strict=True))
    batch = "".join(letter for letter in first if letter in second and letter in later)
    inner = "".join(letter for letter in first if letter in second and letter not in later)
    rows = "".join(letter for letter in first if letter not in second and letter in later)
    columns = "".join(letter for letter in second if letter not in first and letter in later)

    def matrices(x: Term, letters: str, *groups: str) -> Term:
        shape = (math.prod(sizes[letter] for letter in group) for group in groups)
        return _arranged(x, letters, "".join(groups)).reshaped(*shape)

    product = matrices(a, first, batch, rows, inner) @ matrices(b, second, batch, inner, columns)
    return product.reshaped(*(sizes[letter] for letter in batch + rows + columns)), batch + rows + columns


def _einsum(node: ir.Node, *operands: Term) -> Term:
    names, wanted = _subscripts(attribute(node, "equation"), [len(x.shape) for x in operands])
    require(all(len(set(letters)) == len(letters) for letters in names), "it takes a diagonal")
    x, letters = operands[0], names[0]
    for place in range(1, len(operands)):
        x, letters = _product(x, letters, operands[place], names[place], "".join(names[place + 1 :]) + wanted)
    return _arranged(x, letters, wanted)


FORMULAS: dict[str, Formula] = {"Einsum": _einsum}
