"""ONNX's own cases for its 8-bit operators, built by the installed onnx package."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as onnx_cases

from quantkit import Engine

OPS = ("QLinearConv", "ConvInteger", "QLinearMatMul", "MatMulInteger", "QuantizeLinear", "DequantizeLinear")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def eight_bit_cases():
    # Importing a module registers its cases. `collect_testcases` would build those of every op, which is slow.
    for op in OPS:
        importlib.import_module(f"{onnx_cases.__name__}.{op.lower()}")
    for case in onnx_cases._NodeTestCases:
        ((inputs, outputs),) = case.data_sets
        levels = as_array(outputs[0] if case.model.graph.node[0].op_type == "QuantizeLinear" else inputs[0])
        if case.model.graph.node[0].op_type in OPS and levels.dtype.name in ("uint8", "int8"):
            yield case


CASES = list(eight_bit_cases())


def test_every_op_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPS)


@pytest.mark.parametrize("rounding", ["onnx", "acl"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, rounding):
    ((inputs, (expected,)),) = case.data_sets
    feed = {value.name: as_array(given) for value, given in zip(case.model.graph.input, inputs, strict=True)}
    engine = Engine(case.model, 1, rounding)
    np.testing.assert_array_equal(engine.run(None, feed)[0], as_array(expected), strict=True)
    if "quantizelinear" not in case.name and "3D" not in case.name:
        assert engine.integer_share(feed) == 1
