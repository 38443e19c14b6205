"""What a user needs to know to ship a .tflite file: its ends, the runtimes that take it, and the memory it needs."""

import math
from collections import Counter
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from quantkit.graph.tflite.flatbuffer import encode
from quantkit.graph.tflite.layouts import Layout, recorded_layouts
from quantkit.graph.tflite.network import Network, Tensor
from quantkit.options.quantization import IoType
from quantkit.targets.file import File, Port
from quantkit.targets.tflite.support import SUPPORT

_ALIGNMENT = 16
_MOST_NAMED = 6


def obstacles(network: Network) -> dict[str, list[str]]:
    """For each runtime, what it lacks for the file, the most frequent first. An Ethos-U leaves that to the CPU."""
    found = {name: Counter(filter(None, map(each.obstacle, network.operators))) for name, each in SUPPORT.items()}
    return {"LiteRT": []} | {name: [text for text, _ in counts.most_common()] for name, counts in found.items()}


def peak_bytes(network: Network) -> int:
    """The most that the tensors which are needed at one time take, with inputs and outputs but without constants."""
    return max(live_bytes(network))


def live_bytes(network: Network) -> list[int]:
    """The same while each operator runs."""
    first = dict.fromkeys(network.inputs.values(), 0)
    last = dict(first)
    for step, operator in enumerate(network.operators):
        first |= dict.fromkeys(operator.outputs, step)
        last |= {tensor: step for tensor in (*operator.inputs, *operator.outputs) if tensor and tensor in first}
    last |= dict.fromkeys(network.outputs.values(), len(network.operators))
    changes = [0] * (len(network.operators) + 2)
    for tensor, step in first.items():
        size = math.ceil(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize / _ALIGNMENT) * _ALIGNMENT
        changes[step] += size
        changes[last[tensor] + 1] -= size
    return list(accumulate(changes))[: max(len(network.operators), 1)]


def file_of(model: ir.Model, network: Network, io_type: IoType = "float32") -> File:
    """The file for the network that was written from this model."""
    layouts, ends = recorded_layouts(network.metadata), network.inputs | network.outputs
    inputs, outputs = (
        tuple(_port(name, tensor, layouts.get(name, Layout())) for name, tensor in side.items())
        for side in (network.inputs, network.outputs)
    )
    notes = [
        f"The size of {name!r} depends on the data, so it is padded along axis {layout.padded_axis}, and "
        f"{layout.count!r} says how much of it counts."
        for name, layout in layouts.items()
        if layout.count
    ]
    if io_type != "float32" and (kept := [name for name, tensor in ends.items() if tensor.dtype == "float32"]):
        notes.append(f"{', '.join(map(repr, kept))} must stay float32, since float nodes compute there.")
    if any(tensor.dtype == "int64" for tensor in network.outputs.values()):
        notes.append("Only LiteRT makes int64. With --io-type int8 or uint8, class numbers and indices are int32.")
    rows = (*_verdicts(network), ("Memory", f"{peak_bytes(network):,} bytes of activations at their peak"))
    return File(model, inputs, outputs, encode(network), rows, tuple(notes))


def _port(name: str, tensor: Tensor, layout: Layout) -> Port:
    levels = (tensor.affine.scale, tensor.affine.zero_point) if tensor.affine else (None, None)
    return Port(name, tensor.shape, tensor.dtype, layout.file, *levels)


def _verdicts(network: Network) -> list[tuple[str, str]]:
    """Runtimes with the same obstacles share a line."""
    runtimes: dict[tuple[str, ...], list[str]] = {}
    for name, lacking in obstacles(network).items():
        runtimes.setdefault(tuple(lacking), []).append(name)
    rows = [("Runs in", ", ".join(runtimes.pop(())))]
    for place, (found, names) in enumerate(runtimes.items()):
        more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        rows.append(("" if place else "Not in", f"{', '.join(names)}: no {', '.join(found[:_MOST_NAMED])}{more}"))
    return rows
