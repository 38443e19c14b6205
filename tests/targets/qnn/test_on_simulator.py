"""The NPU takes the files of --target qnn whole, and computes what the float model does."""

import numpy as np
import pytest

import quantkit
from tests.quantization.networks import error_db, images, network, outputs_of
from tests.quantization.test_transformers import encoder, tokens
from tests.quantized_models import sqnr_db
from tests.random_models import random_model
from tests.targets.qnn.random_graphs import random_graph
from tests.targets.qnn.simulator import (
    CHIP_WITHOUT_FLOATS,
    NEW_CHIP,
    OLD_CHIP,
    needs_simulator,
    npu_error_db,
    on_npu,
    widths,
)
from tests.targets.qnn.test_masks import attention
from tests.targets.qnn.traps import TRAPS

pytestmark = [needs_simulator, pytest.mark.slow, pytest.mark.usefixtures("without_trial")]
LEAST_DB = {"uint8": 27, None: 27, "uint16": 36}


def for_npu(model, samples, activations=None, **options):
    return quantkit.quantize(model, samples, target="qnn", effort="fast", activations=activations, **options)


def test_the_sample_keeps_its_answers(sample):
    result = quantkit.quantize(sample.model, sample.calibration, recipe=sample.recipe, target="qnn", samples=64)
    digits = list(np.load(sample.evaluation)[:64, None].astype(np.float32))
    (expected,), (actual,) = outputs_of(sample.model, digits), on_npu(result.model, digits)
    assert result.summary.float_nodes == ()
    assert np.mean(expected.argmax(axis=1) == actual.argmax(axis=1)) > 0.98


@pytest.mark.parametrize("seed", range(6))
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


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_what_the_cpu_makes_of_it(seed):
    model, shape = random_graph(seed)
    samples = images(8, shape=shape)
    result = for_npu(model, samples, ("uint8", "uint16")[seed % 2])
    on_cpu, whole = error_db(model, result.model, samples[:1]), not result.summary.float_nodes
    assert on_cpu > 20
    for chip in (NEW_CHIP, OLD_CHIP):
        assert npu_error_db(model, result.model, samples[:1], chip, whole) > min(on_cpu - 4, 30)


@pytest.mark.parametrize("name", TRAPS)
def test_what_the_npu_gets_wrong_is_written_another_way(name):
    trap = TRAPS[name]
    result = for_npu(trap.model, trap.samples(16), trap.activations)
    assert bool(result.summary.float_nodes) == trap.has_floats
    for chip in (NEW_CHIP, OLD_CHIP):
        assert npu_error_db(trap.model, result.model, trap.samples(1), chip) > LEAST_DB[trap.activations]


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_a_mask_runs_in_integers(mask):
    model = attention(mask)
    assert npu_error_db(model, for_npu(model, tokens(16), "uint8").model, tokens(2)) > 28


def test_attention_between_unit_vectors():
    unit = "{0}l = ReduceL2<axes=[-1]>({0}) {0}c = Clip({0}l, tiny) {0}u = Div({0}, {0}c)"
    body = f"""q = MatMul(x, w1) k = MatMul(x, w2) {unit.format("q")} {unit.format("k")}
        t = Transpose<perm=[0,2,1]>(ku) s = MatMul(qu, t) p = Softmax(s) a = MatMul(p, k) y = MatMul(a, w1)"""
    model = network(body, "float[1,12,16] y", "float[1,12,16] x", w1=(16, 16), w2=(16, 16), tiny=1e-12)
    assert npu_error_db(model, for_npu(model, tokens(16)).model, tokens(2)) > 27


def test_a_float_norm_before_a_16_bit_layer():
    body = "s = Sin(x) n = LayerNormalization(s, gain) y = MatMul(n, w)"
    weights = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    model = network(body, "float[1,12,16] y", "float[1,12,16] x", gain=np.ones(16), w=weights)
    assert npu_error_db(model, for_npu(model, tokens(16), "uint16").model, tokens(2)) > 36


def test_an_old_chip_computes_16_bit_layers_as_a_new_one_does():
    proto = for_npu(network("c = Conv(x, point, b) y = Conv(c, point2)"), images(16), "uint16").model
    assert sqnr_db(*(on_npu(proto, images(2), chip) for chip in (NEW_CHIP, OLD_CHIP))) > 62


def test_an_input_that_is_read_in_float_too():
    model = network("c = Conv(x, point) s = Sin(x) y = Add(c, s)")
    assert npu_error_db(model, for_npu(model, images(16)).model, images(2), whole=False) > 27


def test_class_numbers_that_keep_their_axis():
    model = network("c = Conv(x, point) y = ArgMax<axis=1>(c)", "int64[N,1,8,8] y")
    (expected,), (actual,) = outputs_of(model, images(2)), on_npu(for_npu(model, images(16)).model, images(2))
    assert np.mean(expected == actual) > 0.9


@pytest.mark.parametrize("chip", [0, NEW_CHIP], ids=["no chip named", "new chip"])
def test_the_decoding_of_many_anchors_fits_the_npu(chip):
    body = """c = Conv(x, grown) r = Reshape(c, sides) t = Transpose<perm=[0,2,1,3]>(r) p = Softmax<axis=1>(t)
        s = Conv(p, bins) d = Reshape(s, flat) l = Slice(d, start, two, one) y = Sub(anchors, l)"""
    constants = {"grown": (64, 8, 1, 1), "sides": [1, 4, 16, -1], "flat": [1, 4, -1], "anchors": (1, 2, 2100)}
    constants |= {"start": [0], "one": [1], "two": [2]}
    bins, samples = np.arange(16.0).reshape(1, 16, 1, 1), images(8, shape=(8, 42, 50))
    model = network(body, "float[1,2,2100] y", "float[1,8,42,50] x", bins=bins, **constants)
    assert npu_error_db(model, for_npu(model, samples).model, samples[:1], chip) > 30


def test_the_decoding_of_yolo_opens_on_a_chip_without_float16():
    model = network(
        "c = Conv(x, point) p = Softmax<axis=1>(c) y = Conv(p, bins)", bins=np.arange(8.0).reshape(1, 8, 1, 1)
    )
    assert npu_error_db(model, for_npu(model, images(16)).model, images(2), CHIP_WITHOUT_FLOATS, whole=False) > 30
