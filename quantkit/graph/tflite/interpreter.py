"""Runs a .tflite file in LiteRT, with its default delegate, XNNPACK."""

import math
from collections.abc import Mapping
from functools import cache
from threading import local
from typing import Any

import numpy as np

from quantkit.errors import ModelError
from quantkit.graph.printed import STDERR, printed_to
from quantkit.graph.tflite.flatbuffer import encode, litert
from quantkit.graph.tflite.layouts import Layout, recorded_layouts
from quantkit.graph.tflite.network import Network, Operator, Tensor
from quantkit.graph.tflite.read import TfliteFile
from quantkit.numerics.affine import Array


class Interpreter:
    """Takes and gives tensors as the file's ends say. Each thread that calls `run` gets an interpreter of its own."""

    def __init__(self, file: TfliteFile, threads: int = 1) -> None:
        self._file, self._threads, self._own = file, threads, local()
        _let_xnnpack_announce_itself()
        self._layouts = recorded_layouts(file.network.metadata)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        file = self._file
        try:
            interpreter, inputs, outputs = self._started()
            for name, end in file.inputs.items():
                interpreter.set_tensor(inputs[end.key], end.to_file(feed[name]))
            interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"LiteRT cannot run {file.name}: {error} Try --runtime engine.") from error

        def output(key: str) -> Array:
            """Without its padding."""
            y, layout = interpreter.get_tensor(outputs[key]), self._layouts.get(key, Layout())
            return np.asarray(y.take(np.arange(output(layout.count).item()), layout.padded_axis) if layout.count else y)

        return {name: end.from_file(output(end.key)) for name, end in file.outputs.items()}

    def _started(self) -> tuple[Any, dict[str, int], dict[str, int]]:
        if not hasattr(self._own, "started"):
            network = self._file.network
            interpreter = litert("interpreter").Interpreter(
                model_content=self._file.contents, num_threads=self._threads
            )
            interpreter.allocate_tensors()
            sides = (
                (network.inputs, interpreter.get_input_details()),
                (network.outputs, interpreter.get_output_details()),
            )
            places = [{key: own["index"] for key, own in zip(*side, strict=True)} for side in sides]
            self._own.started = interpreter, places[0], places[1]
        started: tuple[Any, dict[str, int], dict[str, int]] = self._own.started
        return started

    def integer_share(self, _: object = None) -> float:
        """The share of the multiply-adds, from 0 to 1, whose operands are integers."""
        operators = self._file.network.operators
        return sum(map(_macs, filter(_is_integer, operators))) / max(sum(map(_macs, operators)), 1)


@cache
def _let_xnnpack_announce_itself() -> None:
    """It does so once in a process, and nothing switches that off."""
    x, y = Tensor("x", (1,), "float32"), Tensor("y", (1,), "float32")
    contents = encode(Network({"x": x}, {"y": y}, [Operator("RELU", [x], [y])]))
    with printed_to(STDERR):
        litert("interpreter").Interpreter(model_content=contents).allocate_tensors()


def _is_integer(operator: Operator) -> bool:
    """With int8 weights, LiteRT quantizes a float input at run time."""
    return any(tensor and tensor.quantization for tensor in operator.inputs[:2])


def _macs(operator: Operator) -> int:
    shapes, result = [tensor.shape if tensor else () for tensor in operator.inputs], operator.outputs[0].shape
    if operator.kind in ("CONV_2D", "FULLY_CONNECTED"):
        return math.prod(result) * math.prod(shapes[1][1:])
    if operator.kind == "DEPTHWISE_CONV_2D":
        return math.prod(result) * math.prod(shapes[1][:3])
    if operator.kind == "TRANSPOSE_CONV":
        return math.prod(shapes[2]) * math.prod(shapes[1][:3])
    return math.prod(result) * shapes[0][-1] if operator.kind == "BATCH_MATMUL" else 0
