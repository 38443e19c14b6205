from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import ModelError
from quantkit.graph import registry
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.save import to_proto
from tests.graph.support import normalized, ops, parse, random_feed, run

CUSTOM = "(float[1,2,3,3] x) => (float[1,2,3,3] y) { c = Conv(x, w) [gain] y = com.example.Gain<by=3.0>(c) }"


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """Rules that a test registers end with it."""
    Rewriter(load(parse("(float[1] x) => (float[1] y) { y = Relu(x) }")))
    rules = registry._RULES.copy()
    rules.update({key: list(entries) for key, entries in rules.items()})
    monkeypatch.setattr(registry, "_RULES", rules)


def normal_form(model):
    return to_proto(normalize(load(model), random_feed(model)))


def test_a_users_rule_turns_a_custom_op_into_standard_ones_which_then_fold():
    @quantkit.rewrite_rule("Gain", domain="com.example")
    def gain(node, build):
        return build.op("Mul", node.inputs[0], node.attributes["by"].value)

    model = parse(CUSTOM, w=(2, 2, 1, 1))
    normal, feed = normal_form(model), random_feed(model)
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])[:, :, 0, 0]
    assert (ops(normal), [opset.domain for opset in normal.opset_import]) == ("Conv", [""])
    np.testing.assert_allclose(run(normal, feed)[0], 3 * np.einsum("oi,nihw->nohw", weights, feed["x"]), atol=1e-5)


def test_the_rule_in_the_manual_works():
    manual = (Path(__file__).parents[2] / "docs/graph.md").read_text(encoding="utf-8")
    exec(manual.split("```python")[1].split("```")[0], {})
    model = parse("(float[3] x) => (float[3] y) { y = com.example.ScaledTanh<gain=2.0>(x) }")
    feed = random_feed(model)
    np.testing.assert_allclose(run(normal_form(model), feed)[0], 2 * np.tanh(feed["x"]), atol=1e-6)


def test_a_users_rule_reaches_into_bodies():
    quantkit.rewrite_rule("Twice", domain="com.example")(lambda node, build: build.op("Mul", node.inputs[0], 2.0))
    text = """(float[2] x, bool flag) => (float[2] y) {
        y = If(flag) <then_branch = a () => (float[2] p) { p = com.example.Twice(x) },
                      else_branch = b () => (float[2] q) { q = Neg(x) }>
    }"""
    feed = {"x": np.array([1, 2], np.float32), "flag": np.array(True)}
    assert run(normal_form(parse(text)), feed)[0].tolist() == [2, 4]


def test_an_op_that_nothing_can_run_is_named_with_the_way_out():
    with pytest.raises(ModelError, match=r"Nothing can run node 'gain' \(com.example.Gain\).*rewrite_rule"):
        normalize(load(parse(CUSTOM, w=(2, 2, 1, 1))))


def test_a_refusal_is_part_of_that_error():
    @quantkit.rewrite_rule("Gain", domain="com.example")
    def small_gain(node, build):
        build.op("Relu", node.inputs[0])
        raise quantkit.Refusal("its gain is over 2")

    with pytest.raises(ModelError, match=r"Rule 'small_gain' cannot apply to node 'gain' .*: its gain is over 2\."):
        normal_form(parse(CUSTOM, w=(2, 2, 1, 1)))


def test_a_rule_that_refuses_leaves_nothing_behind():
    @quantkit.rewrite_rule("Tanh")
    def hesitant(node, build):
        build.op("Mul", node.inputs[0], 2.0)
        raise quantkit.Refusal("no")

    normal = normal_form(parse("(float[3] x) => (float[3] y) { y = Tanh(x) }"))
    assert (ops(normal), len(normal.graph.initializer)) == ("Tanh", 0)


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda node, build: build.op("Sigmoid", *node.inputs), "changed tensor 't', the output of node 'squash'"),
        (lambda node, build: node.inputs[0], "changed tensor 'a'"),
        (lambda node, build: build.op("Tanh", *node.inputs), "keeps firing"),
        (lambda node, build: node.attributes["missing"], "failed on node 'squash'"),
        (lambda node, build: build.op("Tnah", *node.inputs), r"Nothing can run node 'squash' \(Tnah\)"),
    ],
)
def test_a_faulty_rule_is_caught(rewrite, message):
    quantkit.rewrite_rule("Tanh")(rewrite)
    text = "(float[1,9] x) => (int64[1,1] y) { [squash] t = Tanh(x) a = Abs(t) y = ArgMin<axis=1>(a) }"
    with pytest.raises(ModelError, match=message):
        normal_form(parse(text))


def test_rounding_that_flips_a_decision_is_no_fault():
    text = "(float[999] x) => (bool[999] y) { a = Mul(x, k) b = Mul(a, inverse) y = Greater(b, x) }"
    model = parse(text, k=7.0, inverse=1 / 7)
    normal, feed = normal_form(model), random_feed(model)
    assert run(model, feed)[0].any()
    assert not run(normal, feed)[0].any()


def test_random_ops_are_no_fault_and_are_not_frozen():
    text = """(float[9] x) => (float[9] y) {
        n = RandomNormalLike(k) i = Identity(n) u = RandomUniformLike(x) y = Sum(x, i, u)
    }"""
    assert ops(normal_form(parse(text, k=(9,)))) == "RandomNormalLike RandomUniformLike Add Add"


def test_nan_and_infinity_in_the_original_are_no_fault():
    text = "(float[1,2,4,4] x) => (float[1,2,4,4] y) { c = Conv(x, w) l = Log(c) y = Div(l, zero) }"
    assert ops(normalized(parse(text, w=(2, 2, 1, 1), zero=0.0))) == "Conv Log Div"


def test_float16_model_computes_in_float32_between_its_own_types():
    text = """(float16[N,2,4,4] x) => (float16[N,2,4,4] y, float16[N,2,4,4] c) {
        c = Conv(x, w) wide = Cast<to=1>(c) r = Relu(wide) narrow = Cast<to=10>(r) y = Add(narrow, x)
    }"""
    model = parse(text, w=np.array([[1.5, -0.3], [0.2, 0.9]], np.float16).reshape(2, 2, 1, 1))
    normal = normalized(model, tolerance=1e-2)
    assert ops(normal) == "Cast Conv Relu Add Cast Cast"
    assert (normal.graph.input, normal.graph.output) == (model.graph.input, model.graph.output)
    assert {tensor.data_type for tensor in normal.graph.initializer} == {onnx.TensorProto.FLOAT}


@pytest.mark.parametrize("element", ["float", "float16"])
def test_values_that_bodies_read_survive(element):
    text = """(T[1,2,3,3] x, bool flag) => (T[1,2,3,3] y) {
        c = Conv(x, w) m = Mul(c, k) same = Identity(m) doubled = Add(k, k)
        chosen = If(flag) <then_branch = a () => (T[1,2,3,3] p) { p = Mul(c, doubled) },
                           else_branch = b () => (T[1,2,3,3] q) { q = Conv(same, w) }>
        y = Loop(steps, "", chosen) <body = loop (int64 i, bool go, T[1,2,3,3] v) => (bool again, T[1,2,3,3] next) {
            again = Identity(go) next = Add(v, same)
        }>
    }""".replace("T[", f"{element}[")
    dtype = np.float16 if element == "float16" else np.float32
    model = parse(text, w=np.arange(4, dtype=dtype).reshape(2, 2, 1, 1), k=np.array(0.5, dtype), steps=np.array(3))
    for flag in (True, False):
        normal = normalized(model, random_feed(model) | {"flag": np.array(flag)}, tolerance=2e-2)
        assert ops(normal).replace("Cast", "").strip() == "Conv Mul If Loop"


def test_metadata_and_interface_survive():
    model = parse(
        "(float[N,3] x, float[3] k, float[1] unused) => (float[rows,3] y) { a = Sub(x, k) y = Identity(a) }", 9, k=(3,)
    )
    model.doc_string, model.producer_name, model.model_version, model.graph.doc_string = "About", "maker", 7, "Graph"
    model.graph.output[0].doc_string = "Scores"
    model.metadata_props.add(key="names", value="{0: 'café'}")
    normal = to_proto(normalize(load(model)))
    for field in ("doc_string", "producer_name", "model_version", "metadata_props"):
        assert getattr(normal, field) == getattr(model, field)
    assert (normal.graph.name, normal.graph.doc_string, normal.graph.output) == ("test", "Graph", model.graph.output)
    assert list(normal.graph.input) == [model.graph.input[0], model.graph.input[2]]


def test_stale_shapes_are_not_believed():
    text = "(float[N,4] x) => (float[1,4] y) <float[1,4] r> { r = Relu(x) y = Reshape(r, rows) }"
    model = parse(text, rows=np.array([-1, 4]))
    assert ops(normalized(model, N=3)) == "Relu"


def test_the_loaded_model_is_left_as_it_was():
    loaded = load(
        parse("(float16[3] x) => (float16[3] y) { a = Identity(k) y = Sub(x, a) }", 9, k=np.ones(3, np.float16))
    )
    before = to_proto(loaded)
    normalize(loaded)
    assert to_proto(loaded) == before
