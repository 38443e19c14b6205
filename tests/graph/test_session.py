import numpy as np
import pytest

from quantkit.errors import ModelError
from quantkit.graph.load import load
from quantkit.graph.session import Session
from tests.graph.support import arrays, parse, run

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)


def test_any_tensor_can_be_an_output_and_only_what_it_needs_is_run():
    model = parse("(float[N,32] x) => (float[N,32] y) { m = MatMul(x, w) y = com.example.Unknown(m) }", w=(32, 32))
    weights = arrays(model)["w"]
    results = Session(load(model), ["m", "x", "w"]).run({"x": X, "extra": X})
    np.testing.assert_allclose(results["m"], X @ weights, atol=1e-5)
    np.testing.assert_array_equal(results["x"], X)
    np.testing.assert_array_equal(results["w"], weights)


def test_faults_are_model_errors():
    model = load(parse("(float[N,32] x) => (float[N,32] y) { hidden = Relu(x) y = com.example.Unknown(hidden) }"))
    with pytest.raises(ModelError, match=r"cannot load.*Unknown"):
        Session(model)
    with pytest.raises(ModelError, match="Did you mean 'hidden'"):
        Session(model, ["hiden"])
    with pytest.raises(ModelError, match="needs the input 'x'"):
        Session(model, ["hidden"]).run({})
    with pytest.raises(ModelError, match="cannot run"):
        Session(model, ["hidden"]).run({"x": X.T})


def test_a_few_nodes_run_with_free_shapes_and_with_what_their_bodies_read():
    text = """(float[1,32] x, bool flag) => (float[1,32] y) {
        r = Relu(x)
        y = If(flag) <then_branch = a () => (float[?,?] p) { p = MatMul(r, w) },
                      else_branch = b () => (float[?,?] q) { q = Neg(r) }>
    }"""
    model = parse(text, w=(32, 32))
    session = Session.of_nodes([load(model).graph[1]], ["y"])
    assert session.inputs == ["flag", "r"]
    np.testing.assert_allclose(session.run({"r": X, "flag": np.array(True)})["y"], X @ arrays(model)["w"], atol=1e-5)


def test_a_few_nodes_run_after_an_op_whose_type_is_unknown():
    model = load(parse("(float[2,32] x) => (float[2,32] y) { u = com.example.Unknown(x) y = Neg(u) }"))
    np.testing.assert_array_equal(Session.of_nodes([model.graph[1]], ["y"]).run({"u": X})["y"], -X)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_large_graph_gives_the_same_in_pieces(size, monkeypatch):
    monkeypatch.setattr("quantkit.graph.session._WHOLE_NODES", 0)
    monkeypatch.setattr("quantkit.graph.session._PIECE_NODES", size)
    model = parse(
        """(float[N,32] x) => (float[N,32] a, float[N,32] y, float[32,32] v, float[N,32] x) {
            v = Neg(w) a = MatMul(x, v) g = com.microsoft.Gelu(a) b = MatMul(g, v) l, r = Split<axis=1>(b)
            c = Concat<axis=1>(r, l)
            d = If(yes) <then_branch = t () => (float[N,32] p) { p = Add(c, a) },
                         else_branch = e () => (float[N,32] q) { q = Neg(g) }>
            y = Add(d, x) }""",
        w=(32, 32),
        yes=np.array(True),
    )
    results = Session(load(model)).run({"x": X})
    assert list(results) == ["a", "y", "v", "x"]
    for found, expected in zip(results.values(), run(model, {"x": X}), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_nodes_run_though_the_optimizers_spoil_them():
    body = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Transpose<perm=[1,0]>(d)"
    model = load(parse(f"(float[2,32] x) => (y) {{ {body} }}", 21, s=0.25, z=np.int8(3)))
    outputs = Session.of_nodes(list(model.graph), ["y"], config={}).run({"x": X})
    np.testing.assert_array_equal(outputs["y"], np.rint(4 * X.T) / 4)
