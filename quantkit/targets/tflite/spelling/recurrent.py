"""LSTM, GRU and RNN, step by step. LiteRT's own LSTM would carry its state from one call to the next."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant
from quantkit.numerics.affine import Array
from quantkit.targets.tflite.conversion import known
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.spelling.term import Formula, Term, concatenated

_USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


@dataclass(frozen=True)
class _Cell:
    """One direction of a node. `weights` and `bias` are those for the hidden state, with a row for each gate's unit."""

    node: ir.Node
    weights: Array
    bias: Array
    activations: tuple[str, ...]

    @property
    def size(self) -> int:
        return int(self.weights.shape[1])

    def fed_back(self, hidden: Term, first: int, last: int) -> Term:
        rows = slice(first * self.size, last * self.size)
        return hidden @ self.weights[rows].T + self.bias[rows]

    def gates(self, x: Term, first: int, last: int) -> Term:
        return x.part(1, first * self.size, last * self.size)


def _lstm(cell: _Cell, x: Term, hidden: Term, memory: Term) -> list[Term]:
    squash, candidate, emit = cell.activations
    gates = x + cell.fed_back(hidden, 0, 4)
    opened = cell.gates(gates, 0, 3).op(squash)
    enter, leave, keep = (cell.gates(opened, gate, gate + 1) for gate in range(3))
    memory = keep * memory + enter * cell.gates(gates, 3, 4).op(candidate)
    return [leave * memory.op(emit), memory]


def _gru(cell: _Cell, x: Term, hidden: Term) -> list[Term]:
    squash, candidate = cell.activations
    opened = (cell.gates(x, 0, 2) + cell.fed_back(hidden, 0, 2)).op(squash)
    keep, reset = cell.gates(opened, 0, 1), cell.gates(opened, 1, 2)
    late = attribute(cell.node, "linear_before_reset")
    recalled = reset * cell.fed_back(hidden, 2, 3) if late else cell.fed_back(reset * hidden, 2, 3)
    new = (cell.gates(x, 2, 3) + recalled).op(candidate)
    return [new + keep * (hidden - new)]


def _rnn(cell: _Cell, x: Term, hidden: Term) -> list[Term]:
    return [(x + cell.fed_back(hidden, 0, 1)).op(cell.activations[0])]


_STEPS: dict[str, Callable[..., list[Term]]] = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _check(node: ir.Node, length: int, lengths: Term | None, peepholes: Term | None) -> None:
    given = np.array(length) if lengths is None else constant(lengths.value)
    require(given is not None and (given == length).all(), "its sequences have lengths of their own")
    require(peepholes is None or not known(peepholes.value).any(), "it has peepholes")
    for name in ("activation_alpha", "activation_beta", "clip", "input_forget", "layout"):
        require(not attribute(node, name), f"it has the attribute {name}")


def _unrolled(node: ir.Node, x: Term, weights: Term, recurrence: Term, *rest: Term | None) -> list[Term]:
    bias, lengths, *initial, peepholes = (*rest, *[None] * 5)[:5]
    (length, batch, _), (count, rows, size) = x.shape, recurrence.shape
    _check(node, length, lengths, peepholes)
    biases = np.zeros((count, 2 * rows), np.float32) if bias is None else known(bias.value)
    usual = _USUAL_ACTIVATIONS[node.op_type]
    names = tuple(attribute(node, "activations", usual * count))
    require({*names} <= {"Relu", "Sigmoid", "Tanh"}, "its activations are other than Relu, Sigmoid and Tanh")
    sequences, finals = [], []
    for way in range(count):
        cell = _Cell(node, known(recurrence.value)[way], biases[way, rows:], names[way * len(usual) :][: len(usual)])
        projected = x.reshaped(length * batch, -1) @ known(weights.value)[way].T + biases[way, :rows]
        state = [
            x.like(np.zeros((batch, size))) if given is None else given.part(0, way, way + 1).reshaped(batch, size)
            for given in initial[: 2 if node.op_type == "LSTM" else 1]
        ]
        order, steps = -1 if way or attribute(node, "direction") == "reverse" else 1, []
        for step in range(length)[::order]:
            state = _STEPS[node.op_type](cell, projected.part(0, step * batch, (step + 1) * batch), *state)
            steps.append(state[0])
        sequences.append(concatenated(steps[::order], 0).reshaped(length, 1, batch, size))
        finals.append([each.reshaped(1, batch, size) for each in state])
    return [concatenated(sequences, 1), *(concatenated(ways, 0) for ways in zip(*finals, strict=True))]


FORMULAS: dict[str, Formula] = dict.fromkeys(_STEPS, _unrolled)
