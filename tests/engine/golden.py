"""ACL's golden vectors as operators, with NHWC inputs and outputs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.pooling import AveragePool
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine

FOLDER = Path(__file__).parent / "acl-vectors"
BINARY = {"add": Add, "mul": Mul}
KINDS = {"conv": "convolution", "depthwise": "depthwise", "fc": "fully connected"}


@dataclass(frozen=True)
class Golden:
    name: str
    operator: object
    inputs: list
    expected: np.ndarray

    def check(self, actual):
        assert (actual.dtype, actual.shape) == (self.expected.dtype, self.expected.shape), self.name
        tolerance = 1e-5 * np.abs(self.expected).max() if actual.dtype == np.float32 else 0
        np.testing.assert_allclose(actual, self.expected, rtol=0, atol=tolerance, err_msg=self.name)


def recorded(folder):
    """Each case's description and its arrays, in ONNX order."""
    with np.load(folder / "vectors.npz") as vectors:
        for case in json.loads((folder / "cases.json").read_text()):
            yield case, {name: vectors.get(f"{case['id']}/{name}") for name in ("x", "w", "b", "y", "y_24_11")}


def golden_cases(rounding):
    """All 162 for "acl"; for "acl-24", the 152 without a float32 output."""
    output = {"acl": "y", "acl-24": "y_24_11"}[rounding]
    for case, arrays in (*recorded(FOLDER), *recorded(FOLDER / "mul-and-pool")):
        if arrays[output] is not None:
            inputs = [_nhwc(arrays[name]) for name in ("xw" if case["op"] in BINARY else "x")]
            yield Golden(case["id"], _operator(case, arrays, rounding), inputs, _nhwc(arrays[output]))


def _nhwc(array):
    return array.transpose(0, 2, 3, 1) if array.ndim == 4 else array.reshape(-1, 1, 1, array.shape[-1])


def affine_of(case, name):
    dtype = "uint8" if case[f"{name}_type"] == "QASYMM8" else "int8"
    return Affine(float(np.ravel(case[f"{name}_scale"])[0]), case[f"{name}_zero_point"], dtype)


def _operator(case, arrays, rounding):
    output = "float32" if case["y_type"] == "F32" else affine_of(case, "y")
    if case["op"] == "quantize":
        return Quantize(output, rounding=rounding)
    if case["op"] in BINARY:
        return BINARY[case["op"]](affine_of(case, "x"), affine_of(case, "w"), output, rounding=rounding)
    geometry = {name: case[name] for name in ("strides", "pads", "dilations") if name in case}
    if case["op"] == "avgpool":
        return AveragePool(affine_of(case, "x"), output, Window(case["kernel"], **geometry), rounding=rounding)
    levels = arrays["w"] if arrays["w"].ndim == 4 else arrays["w"][..., None, None]
    upper, lower = case["act_a"], case["act_b"]
    bounds = {None: (), "RELU": (0,), "BOUNDED_RELU": (0, upper), "LU_BOUNDED_RELU": (lower, upper)}
    return Convolution(
        affine_of(case, "x"),
        Weights.of(levels, case["w_scale"], case["w_zero_point"]),
        arrays["b"],
        output,
        Window(levels.shape[2:], **geometry),
        case.get("group", 1),
        Clamp(*bounds[case["activation"]]),
        rounding,
        KINDS[case["op"]],
    )
