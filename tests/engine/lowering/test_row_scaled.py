"""Layers with a scale for each token or image, against ONNX Runtime running the nodes that spell them."""

import numpy as np
import pytest

from quantkit import Engine
from quantkit.graph.row_scales import IMAGE_AXES, TOKEN_AXES, round_rows
from tests.engine.models import check, dyadic, qdq_model, sessions, steps, weights
from tests.graph.support import random_feed


def row_scaled(shape, nodes, axes, first="Identity", **constants):
    """`nodes` read `rounded`, which is made of `r`, the result of the `first` op."""
    lines = [f"r = {first}(x)"]

    def add_node(op_type, *operands):
        names = [x if isinstance(x, str) else f"k{len(lines)}_{i}" for i, x in enumerate(operands)]
        constants.update({name: x for name, x in zip(names, operands, strict=True) if not isinstance(x, str)})
        lines.append(f"v{len(lines)} = {op_type}({', '.join(names)})")
        return f"v{len(lines) - 1}"

    nodes = nodes.replace("rounded", round_rows(add_node, "r", axes))
    return qdq_model(f"(float{shape} x) => (y) {{ {' '.join(lines)} {nodes} }}", 21, **constants)


def with_odd_rows(model):
    """Zeros, positive values only, and negative ones only."""
    x = random_feed(model)["x"]
    x[0], x[1], x[2] = 0, np.abs(x[1]) + 1, -np.abs(x[2]) * 1e-3
    return {"x": x}


def test_a_token_layer_takes_in_its_bias_activation_and_residual():
    nodes = "a = Gemm<transB=1>(rounded, w, bias)  b = Gelu(a)  y = Add(b, x)"
    model = row_scaled([7, 21], nodes, TOKEN_AXES, w=weights(21, 21), bias=dyadic(21))
    found = check(model, with_odd_rows(model), 2e-5)
    assert (sessions(found), steps(found)["fully connected"], steps(found)["FloatMap"]) == (0, 1, 4)
    assert found.layers[0].path == "by row"
    assert [(node.op_type, node.acl_accepts) for node in found.nodes] == [
        ("Gemm", False),
        ("Gelu", True),
        ("Add", True),
    ]


@pytest.mark.parametrize(
    ("shape", "nodes", "axes", "w"),
    [
        ([4, 2, 3, 9], "y = MatMul(rounded, w)", TOKEN_AXES, weights(9, 5, axis=1)),
        ([4, 3, 6, 5], "y = Conv<pads=[1, 0, 1, 2], strides=[2, 1]>(rounded, w)", IMAGE_AXES, weights(5, 3, 3, 3)),
    ],
)
def test_layers_run_in_integers(shape, nodes, axes, w):
    model = row_scaled(shape, nodes, axes, w=w)
    feed = with_odd_rows(model)
    assert len(check(model, feed, 2e-5).layers) == 1
    (exact,), (by_reciprocal,) = (Engine(model, 1, rounding).run(None, feed) for rounding in ("onnx", "acl"))
    np.testing.assert_allclose(by_reciprocal, exact, atol=np.abs(exact).max() / 100)


def test_a_convolution_with_a_scale_for_each_row_stays_in_float():
    model = row_scaled([4, 3, 6, 5], "y = Conv(rounded, w)", TOKEN_AXES, w=weights(5, 3, 3, 3))
    assert not check(model, tolerance=2e-5).layers


@pytest.mark.parametrize(("last", "is_exact"), [("Add(a, r)", True), ("Relu(a)", False)])
def test_gelu_is_shortened_only_where_all_its_readers_round_it(last, is_exact):
    model = row_scaled([7, 21], f"a = MatMul(rounded, w)  y = {last}", TOKEN_AXES, "Gelu", w=weights(21, 21, axis=1))
    assert ("Gelu" not in {node.op_type for node in Engine(model, 1).source.before_8_bits}) == is_exact
    assert not Engine(model, 1, "onnx").source.before_8_bits
