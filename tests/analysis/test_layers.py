import shlex

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.analysis.layerwise import runner
from quantkit.analysis.report.verdict import Verdict
from quantkit.graph.rescaling import encode_factors, read_factors
from tests.analysis.networks import DATA, chain, equalized, float_model, operator_model, qdq_model, spoiled
from tests.random_models import random_model

LAYERS = chain()
FLOAT = float_model(LAYERS)
FACTORS = {0: 2.0 ** np.tile([-1, 0.5, 1, 0], 2), 1: 2.0 ** np.tile([1, -1], 4)}


def layers_of(quantized, reference=FLOAT, **options):
    return quantkit.compare(reference, quantized, DATA, **options).layers


def by_depth(layers):
    return sorted(layers, key=lambda layer: layer.depth)


def sqnr_db(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))


@pytest.mark.parametrize("form", [qdq_model, operator_model])
def test_every_layer_is_found_and_none_is_accused(form):
    layers = layers_of(form(LAYERS))
    assert [layer.own_sqnr_db for layer in layers] == sorted(layer.own_sqnr_db for layer in layers)
    assert [layer.name for layer in by_depth(layers)] == ["x", *(layer.name for layer in LAYERS)]
    assert by_depth(layers)[1].ops == ("Conv", "Relu")
    assert all(35 < layer.own_sqnr_db < 55 and layer.clipped_percent == 0 for layer in layers)
    for layer in by_depth(layers)[1:]:
        np.testing.assert_allclose(layer.weights.file_high, layer.weights.float_high, atol=0.01)


def test_the_figures_of_a_clipping_layer_are_numpys():
    result = quantkit.compare(FLOAT, spoiled(qdq_model(LAYERS), "conv0.act.scale", 0.25), DATA)
    exact = np.maximum(LAYERS[0].linear(DATA), 0)
    top, worst = exact.max() / 4, result.layers[0]
    assert worst.own_sqnr_db == pytest.approx(sqnr_db(exact, np.minimum(exact, top)), abs=0.05)
    assert worst.clipped_percent == pytest.approx(100 * np.mean(exact > top), abs=0.3)
    assert worst.quantized_tensors[0].high == pytest.approx(top)
    assert worst.quantized_tensors[0].counts.sum() == exact.size
    assert worst.output_sqnr_db == pytest.approx(result.sqnr_db, abs=1)
    assert by_depth(result.layers)[-1].accumulated_sqnr_db == pytest.approx(result.sqnr_db, abs=0.01)
    assert by_depth(result.layers)[2].own_sqnr_db > 35 > by_depth(result.layers)[2].accumulated_sqnr_db


@pytest.mark.parametrize("form", [qdq_model, operator_model])
@pytest.mark.parametrize(
    ("name", "factor"),
    [("conv1.w", 1.2), ("conv3.w", 0.1), ("conv4.w", 30), ("conv1.act", 12), ("conv2.out", 0.3), ("conv0.act", 1e4)],
)
def test_a_spoiled_scale_comes_first(form, name, factor):
    assert layers_of(spoiled(form(LAYERS), f"{name}.scale", factor))[0].name == name.split(".")[0]


def test_a_spoiled_scale_comes_first_in_the_engine():
    assert layers_of(spoiled(qdq_model(LAYERS), "conv2.w.scale", 2), runtime="engine")[0].name == "conv2"


@pytest.mark.parametrize("options", [{}, {"target": "acl"}, {"weights_only": True}])
def test_a_spoiled_scale_comes_first_in_quantkits_own_file(sample, options):
    model = quantkit.quantize(sample.model, sample.calibration, effort="fast", **options).model
    assert quantkit.compare(sample.model, model, sample.evaluation, samples=16).layers[0].own_sqnr_db > 20
    conv = [node for node in model.graph.node if node.op_type == "Conv"][1]
    (weights,) = (node for node in model.graph.node if conv.input[1] in node.output)
    result = quantkit.compare(sample.model, spoiled(model, weights.input[1], 1.5), sample.evaluation, samples=16)
    assert result.layers[0].name == conv.name


@pytest.mark.parametrize("seed", range(10, 18))
def test_no_layer_of_a_random_model_is_wrongly_accused(seed):
    model = random_model(seed)
    data = model.samples(4)
    result = quantkit.compare(model.proto, quantkit.quantize(model.proto, data, effort="fast").model, data)
    assert result.layers[0].own_sqnr_db > 20 and not result.notes + result.warnings


def test_a_16_bit_quantizer_that_stands_in_for_a_relu():
    head = '<ir_version: 10, opset_import: ["": 21]> g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y)'
    constants = "<float[1, 8, 1, 1] w = {1, 2, 3, 4, 5, 6, 7, 8}, float s = {0.001}, uint16 z = {0}>"
    bodies = (
        "c = Conv(x, w) r = Relu(c) y = Sub(x, r)",
        "r = Conv(x, w) q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z) y = Sub(x, d)",
    )
    exact, rounded = (onnx.parser.parse_model(f"{head} {constants} {{ {body} }}") for body in bodies)
    assert 80 < layers_of(rounded, exact)[0].own_sqnr_db < 100


def test_blocked_int4_weights_without_quantized_activations():
    head = '<ir_version: 10, opset_import: ["": 21]> g (float[N, 4] x) => (float[N, 2] y)'
    exact = onnx.parser.parse_model(
        f"{head} <float[2, 4] w = {{1, 2, 30, -40, -5, 6, 7, 9}}> {{ y = Gemm<transB = 1>(x, w) }}"
    )
    body = "w = DequantizeLinear<axis = 1, block_size = 2>(q, s) y = Gemm<transB = 1>(x, w)"
    rounded = onnx.parser.parse_model(f"{head} <float[2, 2] s = {{1, 10, 1, 2}}> {{ {body} }}")
    rounded.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [2, 4], [1, 2, 3, -4, -5, 6, 4, 4])
    )
    (layer,) = quantkit.compare(exact, rounded, np.eye(4, dtype=np.float32)).layers
    assert layer.own_sqnr_db == pytest.approx(10 * np.log10(2696 / 2))
    assert (layer.weights.file_low.tolist(), layer.weights.file_high.tolist()) == ([-40, -5], [30, 8])


def test_clipping_that_the_activation_hides_is_no_error():
    layers = chain(("HardSwish", None), gain=5)
    assert np.mean(layers[0].linear(DATA) < -3) > 0.2
    first = by_depth(layers_of(qdq_model(layers), float_model(layers)))[1]
    assert (first.ops, len(first.quantized_tensors), first.clipped_percent) == (("Conv", "HardSwish"), 2, 0)
    assert first.own_sqnr_db > 35


@pytest.mark.parametrize("is_recorded", [True, False])
def test_equalization_is_undone_but_hides_nothing(is_recorded):
    model = qdq_model(equalized(LAYERS, FACTORS))
    if is_recorded:
        record = encode_factors({LAYERS[index].result: factors for index, factors in FACTORS.items()})
        onnx.helper.set_model_props(model, record)
    assert all(min(layer.own_sqnr_db, layer.accumulated_sqnr_db) > 25 for layer in layers_of(model))
    assert layers_of(spoiled(model, "conv3.w.scale", 1.3))[0].name == "conv3"


def test_the_negative_factors_of_an_earlier_release_are_read():
    stored = {"quantkit.channel_factors.v1": '{"t": "EADw"}', "quantkit.channel_signs.v1": '{"t": "oA=="}'}
    assert read_factors(stored)["t"].tolist() == [-2, 1, -0.5]


def test_two_spoiled_layers_in_a_row_are_not_taken_for_equalization():
    model = spoiled(spoiled(qdq_model(LAYERS), "conv1.w.scale", 0.5), "conv2.w.scale", 0.5)
    assert {layer.name for layer in layers_of(model) if layer.own_sqnr_db < 12} == {"conv1", "conv2"}


def test_the_effect_at_the_output_is_told_apart_from_the_own_error():
    layers = chain((None, None, None))
    layers[1].weights[:] = np.diag([1] + [1e-3] * 7)
    layers[2].weights[:] = np.diag([1e-3] + [1] * 7)
    layers[1].bias[:] = layers[2].bias[:] = 0
    squeezed = by_depth(layers_of(qdq_model(layers), float_model(layers)))[2]
    assert squeezed.own_sqnr_db > 30 and squeezed.output_sqnr_db < 3


@pytest.mark.parametrize("name", ["a b", "it's $(x); `y`", "a,b", "-dash", "层/1"])
def test_the_option_reaches_quantize_through_a_shell(name, cli, tmp_path):
    layers = chain(("Relu", None), names=[name, "last"])
    onnx.save(float_model(layers), tmp_path / "float.onnx")
    np.save(tmp_path / "data.npy", DATA)
    option = shlex.split(by_depth(layers_of(qdq_model(layers), float_model(layers)))[1].option)
    arguments = ("--data", tmp_path / "data.npy", "--effort", "fast", "-o", tmp_path / "out.onnx")
    assert cli("quantize", tmp_path / "float.onnx", *arguments, *option).code == 0
    graph = onnx.load(tmp_path / "out.onnx").graph
    (node,) = (node for node in graph.node if node.name == name)
    assert node.input[1] in {tensor.name for tensor in graph.initializer}


def test_the_option_of_a_float_layer_ends_the_rounding_of_its_result(sample):
    def expand(exclude):
        model = quantkit.quantize(sample.model, sample.calibration, effort="fast", exclude=exclude).model
        layers = quantkit.compare(sample.model, model, sample.evaluation, samples=4).layers
        assert {layer.name for layer in layers if layer.in_float} == set(exclude)
        return next(layer for layer in layers if layer.name == "expand")

    rounded = expand(["expand"])
    assert (rounded.readers, rounded.option) == (("depthwise",), "--exclude expand --exclude depthwise")
    assert rounded.own_sqnr_db < 60 and expand(rounded.exclude).own_sqnr_db > 100


def test_the_option_of_a_layer_without_weights_names_its_readers(sample):
    model = quantkit.quantize(sample.model, sample.calibration, effort="fast").model
    layers = quantkit.compare(sample.model, model, sample.evaluation, samples=4).layers
    excluded = {layer.name: layer.exclude for layer in layers}
    assert [excluded[name] for name in ("pool", "residual", "head")] == [
        ("pool", "logits"),
        ("residual", "reduce"),
        ("head",),
    ]


def parsed(shape, body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g (float{shape} x) => (y) {{ {body} }}')
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4))
    rng = np.random.default_rng(0)
    for name, sizes in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, sizes).astype("f4"), name))
    return model


def test_the_option_of_an_input_names_the_layer_behind_a_transpose():
    model = parsed("[N, 8, 6, 6]", "t = Transpose<perm = [0, 3, 1, 2]>(x) [conv] y = Conv(t, w)", w=(4, 6, 1, 1))
    quantized = quantkit.quantize(model, DATA, effort="fast").model
    assert by_depth(layers_of(quantized, model))[0].option.endswith("--exclude conv")


@pytest.mark.parametrize("runtime", ["onnxruntime", "engine"])
def test_a_layer_that_was_split_by_group_is_one_layer(runtime):
    body = "[grouped] a = Conv<group = 2>(x, v) r = Relu(a) [last] y = Conv(r, w)"
    model = parsed("[N, 8, 6, 6]", body, v=(6, 4, 1, 1), w=(4, 6, 1, 1))
    quantized = quantkit.quantize(model, DATA, target="acl", effort="fast").model
    result = quantkit.compare(model, quantized, DATA, runtime=runtime)
    grouped = by_depth(result.layers)[-2]
    assert (grouped.name, grouped.in_float, len(grouped.weights.file_high)) == ("grouped", False, 6)
    assert (grouped.own_sqnr_db > 30) != any("saturate" in warning for warning in result.warnings)

    (second,) = (node for node in quantized.graph.node if node.name == "grouped_group1")
    (weights,) = (node for node in quantized.graph.node if second.input[1] in node.output)
    worst = layers_of(spoiled(quantized, weights.input[1], 2), model, runtime=runtime)[0]
    assert worst.name == "grouped"
    np.testing.assert_allclose(worst.weights.file_high / grouped.weights.file_high, [1, 1, 1, 2, 2, 2])


@pytest.mark.parametrize("runtime", ["onnxruntime", "engine"])
@pytest.mark.parametrize("options", [{}, {"weights_only": True, "weight_bits": 4}], ids=["gates", "int4"])
def test_a_layers_own_weights_are_shown_beside_a_gate_and_behind_a_reshape(options, runtime):
    model = float_model(chain(("HardSwish", "HardSwish", None)))
    quantized = quantkit.quantize(model, DATA, effort="fast", **options).model
    (before,) = (layer for layer in layers_of(quantized, model, runtime=runtime) if layer.name == "conv1")
    worst = layers_of(spoiled(quantized, "conv1_weight_scale", 2), model, runtime=runtime)[0]
    assert (worst.name, worst.ops) == ("conv1", ("Conv", "HardSwish"))
    np.testing.assert_allclose(worst.weights.file_high, 2 * before.weights.file_high)


def test_the_first_advice_is_the_layer_that_does_most_harm():
    layers = chain((None, None, None))
    layers[1].weights[:] = np.diag([1] + [1e-3] * 7)
    layers[2].weights[:] = np.diag([1e-3] + [1] * 7)
    layers[1].bias[:] = layers[2].bias[:] = 0
    result = quantkit.compare(float_model(layers), qdq_model(layers), DATA)
    assert result.layers[0].name == "conv2"
    assert [blame.option for blame in Verdict.of(result).layers] == ["--exclude conv1", "--exclude conv2"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "engine"])
def test_measuring_in_groups_to_save_memory_changes_no_figure(runtime, monkeypatch):
    def figures():
        layers = layers_of(qdq_model(equalized(LAYERS, FACTORS)), runtime=runtime, layer_samples=4)
        return [(layer.name, layer.own_sqnr_db, layer.output_sqnr_db, layer.accumulated_sqnr_db) for layer in layers]

    whole = figures()
    monkeypatch.setattr(runner, "_GROUP_VALUES", 2 * DATA[0].size)
    assert len(whole) == 6 and figures() == whole
