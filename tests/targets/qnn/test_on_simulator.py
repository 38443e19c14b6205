"""The NPU takes the files of --target qnn whole, and computes what the float model does."""

import numpy as np
import pytest

import quantkit
from tests.quantization.networks import images, network, outputs_of
from tests.quantization.test_transformers import encoder, tokens
from tests.random_models import random_model
from tests.targets.qnn.simulator import needs_simulator, npu_error_db, on_npu, widths

pytestmark = needs_simulator
LEAST_DB = {"uint8": 27, None: 27, "uint16": 36}


def for_npu(model, samples, activations=None, **options):
    return quantkit.quantize(model, samples, target="qnn", effort="fast", activations=activations, **options)


def test_the_sample_keeps_its_answers(sample):
    result = quantkit.quantize(sample.model, sample.calibration, recipe=sample.recipe, target="qnn", samples=64)
    digits = list(np.load(sample.evaluation)[:64, None].astype(np.float32))
    (expected,), (actual,) = outputs_of(sample.model, digits), on_npu(result.model, digits)
    assert result.summary.float_nodes == ()
    assert np.mean(expected.argmax(axis=1) == actual.argmax(axis=1)) > 0.98


@pytest.mark.parametrize("seed", range(9))
def test_a_random_cnn(seed):
    model, activations = random_model(seed), list(LEAST_DB)[seed % 3]
    result = for_npu(model.proto, model.samples(16), activations)
    assert result.summary.float_nodes == ()
    assert npu_error_db(model.proto, result.model, model.samples(3)) > LEAST_DB[activations]


def test_a_transformer_runs_in_integers_with_an_8_bit_operand_in_each_product():
    model = encoder()
    result = for_npu(model, tokens(16), "uint16")
    assert result.summary.float_nodes == ()
    assert {name for name, bits in widths(result.model).items() if bits == 8} == {"kt_narrow", "v_narrow"}
    assert npu_error_db(model, result.model, tokens(3)) > 38


def resized(mode, rounding, scale):
    settings = f'coordinate_transformation_mode="{mode}", nearest_mode="{rounding}"'
    body = f'c = Conv(x, point) r = Resize<{settings}>(c, "", scales) y = Conv(r, point2)'
    return body, "uint8", {"scales": np.array([1, 1, scale, scale], np.float32)}


_DEAD = np.random.default_rng(0).normal(0, 0.3, (8, 8, 1, 1)) * np.geomspace(1, 1e-9, 8).reshape(8, 1, 1, 1)
# Written in the plain way, each of these fails on the NPU, comes out wrong, or goes to the CPU.
TRAPS = {
    "1x1 depthwise": ("c = Conv(x, point) y = Conv<group=8>(c, single, b)", "uint8", {"single": (8, 1, 1, 1)}),
    "dead channels": ("y = Conv(x, dead)", "uint16", {"dead": _DEAD}),
    "dead channels with a bias": ("y = Conv<group=8>(x, dead, b)", "uint8", {"dead": _DEAD[:, :1].repeat(2, axis=3)}),
    "SiLU on 10x10": ("c = Conv<pads=[1,1,1,1]>(x, point) s = Sigmoid(c) y = Mul(c, s)", "uint16", {}),
    "Clip before a Concat": (
        "c = Conv(x, full) r = Clip(c, zero, half) d = Conv(x, full, b) y = Concat<axis=1>(r, d)",
        "uint16",
        {"half": 0.5},
    ),
    "Relu before a Concat": (
        "c = Conv(x, full) r = Relu(c) d = Conv(x, full, b) y = Concat<axis=1>(r, d)",
        "uint8",
        {},
    ),
    "overhanging pool": (
        "c = Conv(x, point) y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)",
        "uint8",
        {},
    ),
    "Resize that shifts": resized("half_pixel", "floor", 2),
    "Resize that repeats": resized("asymmetric", "round_prefer_floor", 2),
    "Resize by 1.5": resized("half_pixel", "round_prefer_floor", 1.5),
    "Gather between changes of layout": (
        """c = Conv(x, point) m = GlobalAveragePool(c) f = Reshape(m, flat) g = Gather(f, picks)
        t = Transpose<perm=[0,2,3,1]>(g) n = LayerNormalization(t, b) r = Flatten(n) y = Gemm<transB=1>(r, dense)""",
        "uint16",
        {"flat": [-1], "picks": np.arange(8).reshape(1, 8, 1, 1)},
    ),
    "Gelu spelled with Erf": (
        """c = Conv(x, point) d = Div(c, root) e = Erf(d) a = Add(e, one) h = Mul(c, half) g = Mul(h, a)
        y = Conv(g, full)""",
        "uint16",
        {"root": 2**0.5, "one": 1.0, "half": 0.5},
    ),
    "Gelu whose half goes into a layer": (
        """c = Conv(x, point) d = Div(c, root) e = Erf(d) a = Add(e, one) h = Mul(c, a) g = Mul(h, half)
        y = Conv(g, point2)""",
        "uint8",
        {"root": 2**0.5, "one": 1.0, "half": 0.5},
    ),
    "spelled norm": (
        """c = Conv(x, point) m = ReduceMean<axes=[-1]>(c) d = Sub(c, m) q = Mul(d, d) v = ReduceMean<axes=[-1]>(q)
        a = Add(v, tiny) s = Sqrt(a) n = Div(d, s) y = Conv(n, full)""",
        "uint16",
        {"tiny": 0.1},
    ),
    "InstanceNormalization": ("c = Conv(x, point) n = InstanceNormalization(c, b, b) y = Conv(n, full)", "uint16", {}),
    "Elu before float nodes": ("c = Conv(x, point) e = Elu(c) s = Sin(e) y = Conv(s, full)", "uint8", {}),
    "decoding tail": (
        "c = Conv(x, point) s = Sigmoid(c) t = Tanh(c) d = Sub(s, t) f = Mul(d, six) y = Concat<axis=1>(f, s)",
        "uint8",
        {},
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_the_npu_gets_wrong_is_written_another_way(name):
    body, activations, constants = TRAPS[name]
    model = network(body, **constants)
    result = for_npu(model, images(16), activations)
    assert npu_error_db(model, result.model, images(2)) > LEAST_DB[activations]
    assert bool(result.summary.float_nodes) == (name in ("Elu before float nodes", "decoding tail"))


@pytest.mark.parametrize("name", ["Gelu whose half goes into a layer", "spelled norm"])
def test_a_table_serves_without_samples(name):
    model = network(TRAPS[name][0], **TRAPS[name][2])
    result = quantkit.quantize(model, calibration=quantkit.calibrate(model, images(16)), target="qnn")
    assert npu_error_db(model, result.model, images(2)) > LEAST_DB[None]
