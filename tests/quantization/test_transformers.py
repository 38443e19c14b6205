"""Linear layers on tokens: in integers in ONNX Runtime, with scales at run time where those pay."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from tests import hard_cases
from tests.graph.support import ops, parse
from tests.quantization.networks import as_run, error_db, float_kernels, network, outputs_of
from tests.quantized_models import sqnr_db

WIDTH = 16


def encoder(leading="1,12"):
    """One block with separate queries, keys and values, and a layer scale."""
    body = """n = LayerNormalization(x, gain, shift)
        [query] q0 = MatMul(n, wq)  q = Add(q0, b)  [key] k = MatMul(n, wk)  [value] v = MatMul(n, wv)
        kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  p = Softmax<axis=-1>(s)  a = MatMul(p, v)  r = Add(x, a)
        m = LayerNormalization(r, gain2, shift)  [up] u = MatMul(m, wide)  g = Gelu(u)
        [down] d0 = MatMul(g, narrow)  d1 = Add(d0, b)  d = Mul(d1, layer_scale)  y = Add(r, d)"""
    rng, shape = np.random.default_rng(0), f"float[{leading},{WIDTH}]"
    square = {name: rng.normal(0, 0.15, (WIDTH, WIDTH)) for name in ("wq", "wk", "wv")}
    vectors = {name: rng.normal(1, 0.2, WIDTH) for name in ("gain", "gain2", "layer_scale")}
    others = {"b": (WIDTH,), "shift": (WIDTH,), "wide": (WIDTH, 64), "narrow": (64, WIDTH)}
    return parse(f"({shape} x) => ({shape} y) {{ {body} }}", opset=20, **square, **vectors, **others)


def tokens(count, seed=0, loud=1.0, width=WIDTH):
    """The first token may be `loud`, by an amount that differs from sample to sample."""
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(count, 1, 12, width)).astype(np.float32)
    samples[:, 0, 0] *= (loud ** rng.random((count, 1))).astype(np.float32)
    return list(samples)


def products(model):
    """The inputs of the float products that ONNX Runtime runs."""
    return sorted(node.output[0] for node in float_kernels(model))


@pytest.mark.parametrize("leading", ["1,12", "N,12", "N,T"])
@pytest.mark.parametrize(
    "options", [{}, {"effort": "fast"}, {"per_channel": False}, {"symmetric_weights": False}], ids=str
)
def test_only_attentions_products_stay_float(leading, options):
    model, fresh = encoder(leading), tokens(8, seed=1)
    proto = quantkit.quantize(model, tokens(24), **options).model
    onnx.checker.check_model(proto, full_check=True)
    assert products(proto) == ["a", "s"]
    assert error_db(model, proto, fresh, optimize=True) > 30
    engine = quantkit.Engine(proto, threads=1)
    assert sqnr_db(outputs_of(model, fresh[:1]), engine.run(None, {"x": fresh[0]})) > 28


def test_a_loud_channel_is_evened_out_in_the_norms_gain():
    found = []
    for loudness in (1, 100):
        model, feeds, fresh = hard_cases.loud_channel_after_layer_norm(loudness=loudness)
        proto = quantkit.quantize(model, feeds).model
        found.append(error_db(model, proto, [feed["x"] for feed in fresh], optimize=True))
    assert min(found) > 36
    assert "Mul" not in ops(as_run(proto)).split()


def normalized_linear(width=WIDTH):
    body = "p = MatMul(x, w) y = LayerNormalization(p, gain)"
    return network(body, f"float[N,12,{width}] y", f"float[N,12,{width}] x", w=(width, width), gain=np.ones(width))


def test_a_few_loud_tokens_get_each_token_a_scale_of_its_own():
    """In a layer of a real transformer's width, which has enough products to pay for the scales."""
    model, (data, fresh) = normalized_linear(384), (tokens(32, seed, loud=30, width=384) for seed in (0, 1))
    chosen, static = (quantkit.quantize(model, data, min_sqnr=-99, activations=kind).model for kind in (None, "uint8"))
    assert "DynamicQuantizeLinear" not in ops(static).split()
    assert float_kernels(chosen) == []
    assert error_db(model, chosen, fresh, True) > error_db(model, static, fresh, True) + 12
    assert np.isfinite(outputs_of(chosen, [np.zeros_like(fresh[0])], True)[0]).all()


@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_convnext_block_has_integer_products_and_a_float_residual_stream(spelled_out, activations):
    norm = "n = LayerNormalization(t, gain)"
    if spelled_out:
        norm = """m = ReduceMean<axes=[-1]>(t) e = Sub(t, m) e2 = Mul(e, e) v = ReduceMean<axes=[-1]>(e2)
                  ve = Add(v, tiny) sd = Sqrt(ve) n = Div(e, sd)"""
    body = f"""[depthwise] d = Conv<group=8, pads=[1,1,1,1]>(x, depth) t = Transpose<perm=[0,2,3,1]>(d) {norm}
        u = MatMul(n, wide) g = Tanh(u) o = MatMul(g, narrow) f = Transpose<perm=[0,3,1,2]>(o) y = Add(x, f)"""
    model = network(
        body, "float[N,8,H,W] y", "float[N,8,H,W] x", gain=np.ones(8), tiny=1e-5, wide=(8, 32), narrow=(32, 8)
    )
    data = list(np.random.default_rng(0).normal(size=(24, 1, 8, 6, 6)).astype(np.float32))
    result = quantkit.quantize(model, data, activations=activations)
    assert [node.name for node in float_kernels(result.model)] == ["depthwise"]
    assert "QLinearAdd" not in ops(as_run(result.model)).split()
    assert error_db(model, result.model, data[:8], True) > 33
    assert len(quantkit.compare(model, result.model, data, layer_samples=2).layers) >= 2


@pytest.mark.parametrize("target", ["portable", "acl"])
def test_a_table_of_the_first_release_serves_linear_layers_on_tokens(target):
    model, table = encoder(), Path(__file__).with_name("encoder_table_v1.json")
    proto = quantkit.quantize(model, calibration=table, target=target).model
    assert error_db(model, proto, tokens(8)) > 27


def test_compare_finds_each_linear_layer():
    model = encoder()
    result = quantkit.compare(model, quantkit.quantize(model, tokens(24, loud=30)).model, tokens(8, seed=1))
    assert {layer.name for layer in result.layers} >= {"query", "key", "value", "up", "down"}


def spelled_out_block(leading):
    """A stem, a norm and an MLP, as they are exported below opset 17."""
    body = """[stem] c = Conv<kernel_shape=[4,4], strides=[4,4]>(x, patches)  f = Transpose<perm=[0,2,3,1]>(c)
        t = Reshape(f, flat)  m = ReduceMean<axes=[-1]>(t)  e = Sub(t, m)
        e2 = Pow(e, two)  v = ReduceMean<axes=[-1]>(e2)  ve = Add(v, tiny)  sd = Sqrt(ve)  n0 = Div(e, sd)
        n1 = Mul(n0, gain)  n = Add(n1, shift)  u = MatMul(n, wide)  g0 = Div(u, root)  g1 = Erf(g0)
        g2 = Add(g1, one)  g3 = Mul(u, g2)  g = Mul(g3, half)  d = MatMul(g, narrow)  y = Add(t, d)"""
    gain, rng = np.where(np.arange(WIDTH) == 5, 100.0, 1), np.random.default_rng(0)
    numbers = {"two": 2.0, "tiny": 1e-6, "root": 2**0.5, "one": 1.0, "half": 0.5, "flat": [0, 9, WIDTH]}
    weights = {"patches": (WIDTH, 3, 4, 4), "shift": (WIDTH,), "narrow": (64, WIDTH)}
    weights |= {"gain": gain, "wide": rng.normal(0, 0.3, (WIDTH, 64)) / gain[:, None]}
    text = f"(float[{leading},3,12,12] x) => (float[{leading},9,{WIDTH}] y) {{ {body} }}"
    return parse(text, opset=14, **numbers, **weights)


@pytest.mark.parametrize("leading", ["1", "N"])
def test_a_spelled_out_norm_and_gelu_are_known_to_us_and_to_the_runtime(leading):
    model, data = spelled_out_block(leading), list(np.random.default_rng(0).standard_normal((32, 1, 3, 12, 12), "f"))
    proto = quantkit.quantize(model, data[:24]).model
    run = ops(as_run(proto)).split()
    assert [node.name for node in float_kernels(proto)] == ["stem"]
    assert {"LayerNormalization", "Gelu"} <= set(run)
    assert "Mul" not in run[: run.index("Gelu")]
    assert error_db(model, proto, data[24:], True) > 32
    assert sqnr_db(outputs_of(model, data[:1]), quantkit.Engine(proto).run(None, {"x": data[0]})) > 30
