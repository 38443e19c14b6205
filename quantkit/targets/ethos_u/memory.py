"""Keeps the tensors that quantkit adds from raising the peak of the activations.

Two forms need more memory than the op that they stand for: a PAD before a convolution, and an activation that is
`x * gate(x)`. Each has a slower form that does not, and gets that only where it is at the peak.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from quantkit.graph.names import Names
from quantkit.graph.tflite.network import SAME, Network, Operator, Tensor, same_pads
from quantkit.targets.tflite.emitter import Emitter
from quantkit.targets.tflite.facts import live_bytes

_CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D"
_POINTWISE = "LOGISTIC", "QUANTIZE", "RESHAPE"

# Operators that follow each other, and those that compute the same.
_Change = tuple[list[Operator], list[Operator]]


def with_low_peak(network: Network) -> Network:
    """The same function, bit for bit."""
    names = Names(tensor.name for each in network.operators for tensor in (*each.inputs, *each.outputs) if tensor)
    given = set(network.operators)
    while True:
        sizes = live_bytes(network)
        highest = network.operators[int(np.argmax(sizes))]
        change = next(_changes(network, highest, names), None) if highest in given else None
        if change is None or max(live_bytes(changed := _changed(network, *change))) > max(sizes):
            return network
        network = changed


def _changed(network: Network, old: list[Operator], new: list[Operator]) -> Network:
    kept = (new if each is old[-1] else [] if each in old else [each] for each in network.operators)
    return replace(network, operators=[each for run in kept for each in run])


def _changes(network: Network, highest: Operator, names: Names) -> Iterator[_Change]:
    """Those that replace this operator."""
    uses = Counter([*network.outputs.values(), *(x for each in network.operators for x in each.inputs)])
    private = {each.outputs[0]: each for each in network.operators if uses[each.outputs[0]] == 1}
    for operator in network.operators:
        state = Emitter(names, ())
        state.stem = operator.outputs[0].name
        before = private.get(operator.inputs[0]) if operator.inputs[0] else None
        if operator.kind in _CONVOLUTIONS and before and before.kind == "PAD" and highest in (before, operator):
            yield from (([before, operator], [each]) for each in _padding_itself(state, before, operator))
        elif operator.kind == "MUL" and (gate := _gate(operator, private)) and highest in (*gate, operator):
            yield [*gate, operator], _in_halves(state, gate, operator)


def _padding_itself(state: Emitter, pad: Operator, layer: Operator) -> Iterator[Operator]:
    """With SAME padding, and taps of zero that move the kernel to where the pads would have it, if that can be."""
    (x, widths), (_, weights, bias), options = pad.inputs, layer.inputs, layer.options
    assert x and widths and widths.data is not None and weights and weights.data is not None
    strides = options["strideH"], options["strideW"]
    sizes = tuple(-(-size // stride) for size, stride in zip(x.shape[1:3], strides, strict=True))
    is_dilated = max(options["dilationHFactor"], options["dilationWFactor"]) > 1
    if is_dilated or options["padding"] == SAME or widths.data[[0, 3]].any() or sizes != layer.outputs[0].shape[1:3]:
        return
    zeros = [(0, 0)] * 4
    for axis, stride in enumerate(strides, 1):
        shifts = (same_pads(x.shape[axis], weights.shape[axis] + more, stride)[0] for more in count())
        more, shift = next((more, own) for more, own in enumerate(shifts) if own >= widths.data[axis, 0])
        zeros[axis] = shift - widths.data[axis, 0], max(more - shift + widths.data[axis, 0], 0)
        if sum(zeros[axis]) != more:
            return
    grown = state.constant(np.pad(weights.data, zeros), weights.quantization)
    yield Operator(layer.kind, [x, grown, bias], layer.outputs, options | {"padding": SAME})


def _gate(product: Operator, private: dict[Tensor, Operator]) -> list[Operator]:
    """The operators that make the second operand from the first, value by value, if that is how it is made."""
    (x, gate), chain = product.inputs, list[Operator]()
    while x and gate and gate is not x and gate in private and gate.shape[-1:] == x.shape[-1:]:
        step, weights = private[gate], (*private[gate].inputs, None)[1]
        is_linear = step.kind == "DEPTHWISE_CONV_2D" and weights and math.prod(weights.shape[:3]) == 1
        if not (is_linear or step.kind in _POINTWISE) or math.prod(gate.shape) != math.prod(x.shape):
            break
        chain, gate = [step, *chain], step.inputs[0]
    return chain if x and gate is x and math.prod(x.shape[:-1]) > 1 else []


def _in_halves(state: Emitter, gate: list[Operator], product: Operator) -> list[Operator]:
    """Of the input, the gate and the result, no more than two tensors' worth then exist at once."""
    (x, _), (result,) = product.inputs, product.outputs
    assert x
    is_image = len(x.shape) == 4 and x.shape[1] > 1
    whole = x if is_image else state.view(x, (1, math.prod(x.shape[:-1]), 1, x.shape[-1]))
    (batch, rows, *rest), halves = whole.shape, []
    for start, stop in (0, rows // 2), (rows // 2, rows):
        shape = batch, stop - start, *rest
        halves.append(state.move("SLICE", whole, [state.integers([0, start, 0, 0]), state.integers(shape)], shape))
    for index, half in enumerate(halves):
        own = half
        for step in (step for step in (*gate, product) if step.kind != "RESHAPE"):
            inputs = [half, own] if step is product else [own, *step.inputs[1:]]
            own = state.emit(step.kind, inputs, half.shape, step.outputs[0].affine or "float32", **step.options)
        # LiteRT Micro's planner can put a copy where this half was, and so out of the way of the whole result.
        halves[index] = state.move("RESHAPE", own, [state.integers(own.shape)], own.shape, newShape=list(own.shape))
    state.view(state.move("CONCATENATION", halves[0], halves[1:], whole.shape, axis=1), result.shape)
    state.operators[-1].outputs = [result]
    return state.operators
