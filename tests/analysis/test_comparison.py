import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import quantkit
from quantkit.analysis import comparison
from quantkit.analysis.report.verdict import Verdict
from quantkit.errors import ModelError, OptionError
from quantkit.graph.record import TARGET_KEY
from tests.analysis.networks import DATA, chain, float_model, qdq_model

FLOAT, QUANTIZED = float_model(chain()), qdq_model(chain())


def model_of(signature, body):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}')


def rounded(name, step):
    """Nodes that give `r`: the tensor in int8 steps."""
    return f"""s = Constant<value_float = {step}>() z = Constant<value = int8 {{0}}>()
               q = QuantizeLinear({name}, s, z) r = DequantizeLinear(q, s, z)"""


@pytest.fixture(scope="module")
def digits(sample, tmp_path_factory):
    """The sample with its input in four levels, which costs some accuracy."""
    model = onnx.load(sample.model)
    step = float(np.ptp(np.load(sample.evaluation))) / 2
    for node in model.graph.node:
        node.input[:] = ["r" if name == "image" else name for name in node.input]
    model.graph.node.extend(model_of("(float image) => (float r)", rounded("image", step)).graph.node)
    path = tmp_path_factory.mktemp("digits") / "coarse.onnx"
    onnx.save(model, path)
    return path


def test_headline_figures_are_those_of_plain_onnxruntime(sample, digits):
    images, labels = np.load(sample.evaluation), np.loadtxt(sample.labels, int)
    expected, actual = (onnxruntime.InferenceSession(p).run(None, {"image": images})[0] for p in (sample.model, digits))
    result = quantkit.compare(sample.model, digits, sample.evaluation, labels=sample.labels)
    (output,), classes = result.outputs, result.classification
    assert result.sqnr_db == pytest.approx(10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2)), 1e-4)
    assert output.cosine == pytest.approx(np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual))
    assert output.largest_error == pytest.approx(np.abs(actual - expected).max(), 1e-4)
    assert 100 > classes.agreement_percent == pytest.approx(100 * np.mean(expected.argmax(1) == actual.argmax(1)))
    assert classes.top1.float_percent == pytest.approx(100 * np.mean(expected.argmax(1) == labels))
    assert classes.top1.quantized_percent == pytest.approx(100 * np.mean(actual.argmax(1) == labels))
    assert classes.top5.quantized_percent == pytest.approx(100 * np.mean(labels == (-actual).argsort()[:, :5].T) * 5)
    assert (result.samples, result.size_bytes, result.int8_percent) == (len(images), digits.stat().st_size, 0)


def test_layers_and_iterators_do_not_change_the_headline():
    plain = quantkit.compare(FLOAT, QUANTIZED, DATA, layer_samples=0)
    streamed = quantkit.compare(FLOAT, QUANTIZED, iter(DATA), layer_samples=3)
    assert (streamed.outputs, streamed.samples, streamed.layer_samples) == (plain.outputs, len(DATA), 3)
    assert streamed.layers and not plain.layers and plain.classification is None


@pytest.mark.parametrize("runtime", ["onnxruntime", "engine"])
def test_threads_that_share_one_run_change_no_figure(runtime, monkeypatch):
    apart = quantkit.compare(FLOAT, QUANTIZED, DATA, layer_samples=0, runtime=runtime)
    monkeypatch.setattr(comparison, "_LARGE_SAMPLE", 0)
    assert quantkit.compare(FLOAT, QUANTIZED, DATA, layer_samples=0, runtime=runtime).outputs == apart.outputs


def test_the_engine_is_the_runtime_that_is_measured():
    result = quantkit.compare(FLOAT, QUANTIZED, DATA, runtime="engine", rounding="acl-24", layer_samples=0)
    expected = onnxruntime.InferenceSession(FLOAT.SerializeToString()).run(None, {"x": DATA})[0]
    actual = quantkit.Engine(QUANTIZED, rounding="acl-24").run(None, {"x": DATA})[0]
    assert result.sqnr_db == pytest.approx(10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2)), 1e-5)
    assert result.int8_percent == 100


def test_the_worst_of_several_outputs_and_a_fixed_batch():
    signature = "(float[5, 1, 1, 1] x) => (float[5, 1, 1, 1] same, float[5, 1, 1, 1] y)"
    exact = model_of(signature, "same = Neg(x) y = Abs(x)")
    x = np.float32([1, 1, 1, 1, 1, 1.25]).reshape(6, 1, 1, 1)
    result = quantkit.compare(exact, model_of(signature, f"{rounded('x', 1.0)} same = Neg(x) y = Abs(r)"), x)
    assert [output.sqnr_db for output in result.outputs] == pytest.approx([np.inf, 10 * np.log10(6.5625 * 16)])
    assert result.sqnr_db == result.outputs[1].sqnr_db
    assert result.to_dict()["outputs"][0]["sqnr_db"] == 999


def test_outputs_whose_length_depends_on_the_values():
    signature = "(float[1, 4] x) => (float[K] kept)"
    tail = "t = Constant<value_float = 0.9>() big = Greater({0}, t) f = Squeeze(big) kept = Compress({0}, f)"
    exact, coarse = (
        model_of(signature, tail.format("x")),
        model_of(signature, f"{rounded('x', 1.0)} {tail.format('r')}"),
    )
    result = quantkit.compare(exact, coarse, np.float32([[3, 0, 0, 0.8]]))
    assert result.sqnr_db == pytest.approx(10 * np.log10(9))
    assert "differs in shape" in result.warnings[-1] and [layer.name for layer in result.layers] == ["x"]


@pytest.mark.parametrize(
    ("shape", "outputs", "is_classifier"),
    [((1, 6), "y z", True), ((1, 6, 1, 1), "y", True), ((1, 6, 1), "y z", False), ((1, 3, 2), "y", False)],
)
def test_only_one_row_of_scores_a_sample_makes_a_classifier(shape, outputs, is_classifier):
    kind = f"float{list(shape)}"
    model = model_of(
        f"({kind} x) => ({', '.join(f'{kind} {name}' for name in outputs.split())})", "y = Neg(x) z = Abs(x)"
    )
    assert bool(quantkit.compare(model, model, np.ones(shape, np.float32)).classification) == is_classifier


@pytest.mark.parametrize(("gain", "words"), [(60, "is far outside"), (1 / 255, "only a sliver"), (1.3, None)])
def test_data_that_does_not_suit_the_calibrated_range(gain, words):
    warnings = quantkit.compare(FLOAT, QUANTIZED, DATA * gain, layer_samples=0).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_the_verdict_says_plainly_when_int8_is_slower():
    result = quantkit.compare(FLOAT, QUANTIZED, DATA, layer_samples=0)
    assert "slower than float here, at 0.50x" in Verdict.of(replace(result, latency_ms=2, float_latency_ms=1)).speed
    assert "2.00x as fast" in Verdict.of(replace(result, latency_ms=1, float_latency_ms=2)).speed


@pytest.mark.parametrize(
    ("models", "options", "error", "message"),
    [
        ((QUANTIZED, FLOAT), {}, ModelError, "float model first"),
        ((FLOAT, qdq_model(chain([None]))), {}, ModelError, "no output 'conv4.out'"),
        ((FLOAT, model_of("(float[1] a) => (float[1] b)", "b = Neg(a)")), {}, ModelError, "takes 'a'"),
        ((FLOAT, []), {}, OptionError, "at least one"),
        ((FLOAT, QUANTIZED), {"max_drop": 1}, OptionError, "needs a task metric"),
        ((FLOAT, QUANTIZED), {"labels": [0] * len(DATA)}, OptionError, "needs a classifier"),
        ((FLOAT, QUANTIZED), {"rounding": "onnx"}, OptionError, "--runtime engine"),
    ],
)
def test_what_cannot_be_compared(models, options, error, message):
    with pytest.raises(error, match=message):
        quantkit.compare(*models, DATA, **options)


@pytest.mark.parametrize(
    ("threshold", "code"),
    [(("--min-sqnr", 3), 0), (("--min-sqnr", 60), 1), (("--max-drop", 50), 0), (("--max-drop", 0), 1)],
)
def test_a_threshold_sets_the_exit_code_and_stdout_stays_json(threshold, code, sample, digits, cli):
    data = ("--data", sample.evaluation, "--labels", sample.labels, "--layer-samples", 1)
    done = cli("compare", sample.model, digits, *data, "--json", *threshold)
    assert (done.code, json.loads(done.stdout)["passed"]) == (code, not code)
    assert (threshold[0] in done.stderr) == bool(code)


def test_several_models(sample, digits, cli):
    arguments = ("compare", sample.model, digits, sample.model, "--data", sample.evaluation, "--samples", 8)
    models = json.loads(cli(*arguments, "--json").stdout)["models"]
    assert [(model["model"], model["sqnr_db"] > 100) for model in models] == [(str(digits), 0), (str(sample.model), 1)]
    done = cli(*arguments)
    assert done.stdout.count(str(digits)) == 2 and "no quantized tensors" in done.stderr
    named = quantkit.compare(FLOAT, {"plain": QUANTIZED}, DATA, layer_samples=0)
    assert [result.model for result in named] == ["plain"]


def test_the_engine_gets_the_instruction_set_that_was_asked_for(sample):
    with pytest.raises(quantkit.OptionError, match="but not 'z80'"):
        quantkit.compare(sample.model, sample.model, sample.evaluation, runtime="engine", cpu="z80")


@pytest.mark.parametrize(
    ("target", "runtime"), [("acl", "onnxruntime"), ("acl", "engine"), ("portable", "onnxruntime")]
)
def test_saturation_is_pointed_out_where_it_happens(target, runtime):
    model = float_model([replace(layer, weights=np.sign(layer.weights)) for layer in chain(("Relu", "Relu", None))])
    quantized = quantkit.quantize(model, DATA, target=target, effort="fast").model
    as_written = onnxruntime.SessionOptions()
    as_written.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    fused, exact = (
        onnxruntime.InferenceSession(quantized.SerializeToString(), options).run(None, {"x": DATA})[0]
        for options in (None, as_written)
    )
    saturates = runtime == "onnxruntime" and np.linalg.norm(fused - exact) > 0.1 * np.linalg.norm(exact)
    warnings = quantkit.compare(model, quantized, DATA, runtime=runtime, layer_samples=0).warnings
    assert ["saturate" in warning for warning in warnings] == [True] * int(saturates)
    assert target == "acl" or not saturates


def test_an_acl_file_runs_in_the_engine_unless_told_otherwise():
    acl = qdq_model(chain())
    onnx.helper.set_model_props(acl, {TARGET_KEY: "acl"})
    results = quantkit.compare(FLOAT, [acl, QUANTIZED], DATA, layer_samples=0, rounding="acl-24")
    assert [result.runtime for result in results] == ["engine", "onnxruntime"]
    assert quantkit.compare(FLOAT, acl, DATA, layer_samples=0, runtime="onnxruntime").runtime == "onnxruntime"


def test_a_class_map_has_a_grade_and_a_drop_but_no_sqnr(cli, tmp_path):
    signature = "(float[N, 2, 1, 8] x) => (int64[N, 1, 1, 8] y)"
    onnx.save(model_of(signature, "y = ArgMax<axis = 1>(x)"), tmp_path / "float.onnx")
    onnx.save(model_of(signature, f"{rounded('x', 1.0)} y = ArgMax<axis = 1>(r)"), tmp_path / "int8.onnx")
    np.save(tmp_path / "x.npy", np.float32([[[[0] * 8], [[-1, -1, -1, -1, 0.2, 1, 1, 1]]]] * 40))
    command = "compare", tmp_path / "float.onnx", tmp_path / "int8.onnx", "--data", tmp_path / "x.npy"
    result = json.loads(cli(*command, "--json").stdout)
    assert (result["grade"], result["sqnr_db"]) == ("different", None)
    assert result["metric"]["value"] == pytest.approx(100 * (4 / 5 + 3 / 4) / 2)
    assert [cli(*command, "--report", tmp_path / "page.html", "--max-drop", most).code for most in (22, 23)] == [1, 0]
    assert "Use --max-drop" in cli(*command, "--min-sqnr", 20).stderr


def test_min_sqnr_holds_for_scores_beside_boxes_and_max_drop_needs_boxes():
    signature = "(float[1, 4, 64] x) => (float[1, 8, 64] y)"
    tail = "k = Constant<value_float = 300.0>() b = Add(x, k) c = Sigmoid({}) y = Concat<axis = 1>(b, c)"
    exact, coarse = (
        model_of(signature, tail.format("x")),
        model_of(signature, f"{rounded('x', 2.0)} {tail.format('r')}"),
    )
    result = quantkit.compare(exact, coarse, np.full((2, 4, 64), -2.9, "f"), min_sqnr=40, max_drop=1)
    assert result.outputs[0].sqnr_db > 60 and result.layers[0].output_sqnr_db == pytest.approx(result.sqnr_db)
    assert result.sqnr_db == pytest.approx(-20 * np.log10((1 + np.exp(2.9)) / (1 + np.exp(2)) - 1), 1e-4)
    assert "'y[:, 4:8]'" in result.failures[0] and "cannot be checked" in result.failures[1]


def test_infinities_in_an_output_are_reported():
    signature = "(float[1, 20, 10] x) => (float[1, 20, 10] y)"
    x = np.full((1, 20, 10), 9, np.float32)
    x[0, 0, :2] = 0, 0.1
    result = quantkit.compare(
        model_of(signature, "y = Log(x)"), model_of(signature, f"{rounded('x', 1.0)} y = Log(r)"), x
    )
    assert result.sqnr_db == np.inf and "has 2 infinite values" in result.warnings[-1]


def test_int8_weights_that_two_layers_share_do_not_stop_the_saturation_check():
    signature = "(float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y)"
    exact, model = (
        model_of(signature, body)
        for body in (
            "a = Conv(x, w) y = Conv(a, w)",
            f"""{rounded("x", 0.05)} w = DequantizeLinear(levels, step, even) a = Conv(r, w)
            aq = QuantizeLinear(a, step, even) ad = DequantizeLinear(aq, step, even) b = Conv(ad, w)
            bq = QuantizeLinear(b, step, even) y = DequantizeLinear(bq, step, even)""",
        )
    )
    levels = 127 * np.eye(8, dtype=np.int8)[:, :, None, None]
    exact.graph.initializer.append(onnx.numpy_helper.from_array(levels / np.float32(127), "w"))
    constants = {"levels": levels, "step": np.float32(1 / 127), "even": np.int8(0)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    assert quantkit.compare(exact, model, DATA / 4, layer_samples=0).grade == "close"
