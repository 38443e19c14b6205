"""Models of one node, and tables of several, against what real Arm NN computed."""

import numpy as np
import pytest

from quantkit import Engine
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.numerics.affine import Affine
from tests.engine.golden import FOLDER, affine_of, recorded
from tests.engine.models import integers
from tests.graph.support import parse

CASES = list(recorded(FOLDER / "arm-nn"))


def one_node_model(case):
    nodes = {
        "add": "Add(a, b)",
        "mul": "Mul(a, b)",
        "mean": "ReduceMean(a, axes)",
        "requantize": "Identity(a)",
        "Clip": "Clip(a, zero, six)",
        "LeakyRelu": f"LeakyRelu<alpha={case.get('alpha')}>(a)",
        "resize": f'Resize<mode="linear", coordinate_transformation_mode="{case.get("coordinates")}">(a, , , size)',
    }
    binary = "w_type" in case
    constants = {"zero": np.float32(0), "six": np.float32(6), "axes": integers(*case.get("axes", ()))}
    for name in "xwy" if binary else "xy":
        affine = affine_of(case, name)
        constants |= {f"{name}_s": np.float32(affine.scale), f"{name}_z": np.int8(affine.zero_point)}
    text = f"""(int8[N, C, H, W] x {", int8[N, C, H, W] w" * binary}) => (int8[] y) {{
        a = DequantizeLinear(x, x_s, x_z)  {"b = DequantizeLinear(w, w_s, w_z)" * binary}
        c = {nodes.get(case["op"], case["op"] + "(a)")}  y = QuantizeLinear(c, y_s, y_z)
    }}"""
    return text, constants


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_single_operators_equal_arm_nn(device):
    wrong = {}
    for case, arrays in CASES:
        (text, constants), expected = one_node_model(case), arrays["y_24_11"]
        model = parse(text, 19, size=integers(*expected.shape), **constants)
        feed = {name: arrays[name] for name in "xw" if arrays[name] is not None}
        (actual,) = Engine(model, 1, "acl-24", device).run(None, feed)
        wrong[case["id"]] = int((actual != expected).sum())
    assert {name: count for name, count in wrong.items() if count} == {}


@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
def test_a_table_of_several_nodes_equals_them_one_by_one(rounding):
    """SiLU as ACL spells it, then a Mul and an Add with quantized constants."""
    x, gate, silu, scaled, y = (
        Affine(s, z, "int8") for s, z in ((0.07, 9), (2**-8, -128), (0.04, -99), *[(0.1, 3)] * 2)
    )
    factor, factors = Affine(0.01, -7, "int8"), np.array([90, -3, 127], np.int8).reshape(3, 1, 1)
    affines = {"x": x, "g": gate, "s": silu, "k": factor, "t": scaled, "y": y}
    constants = {f"{name}_s": np.float32(own.scale) for name, own in affines.items()}
    constants |= {f"{name}_z": np.int8(own.zero_point) for name, own in affines.items()}
    text = """(int8[1, 3, 16, 16] x) => (int8[] y) {
        a = DequantizeLinear(x, x_s, x_z)  k = DequantizeLinear(factors, k_s, k_z)
        b = Sigmoid(a)  c = QuantizeLinear(b, g_s, g_z)  d = DequantizeLinear(c, g_s, g_z)
        e = Mul(a, d)  f = QuantizeLinear(e, s_s, s_z)  g = DequantizeLinear(f, s_s, s_z)
        h = Mul(k, g)  i = QuantizeLinear(h, t_s, t_z)  j = DequantizeLinear(i, t_s, t_z)
        l = Add(j, k)  y = QuantizeLinear(l, y_s, y_z)
    }"""
    engine = Engine(parse(text, 19, factors=factors, **constants), 1, rounding)
    levels = np.tile(np.arange(-128, 128, dtype=np.int8), 3).reshape(1, 3, 16, 16)
    expected = Mul(x, gate, silu).reference(levels, gate.quantize(1 / (1 + np.exp(-x.dequantize(levels)))))
    expected = Add(scaled, factor, y).reference(Mul(factor, silu, scaled).reference(factors, expected), factors)
    np.testing.assert_array_equal(engine.run(None, {"x": levels})[0], expected)
    assert [step.operator for step in engine.inspect().other_steps].count("Table") == 1
