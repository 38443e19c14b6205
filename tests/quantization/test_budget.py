"""A budget is met with the layers that do the harm in float, or is refused."""

import re

import numpy as np
import pytest

import quantkit
from quantkit.errors import BudgetError, OptionError
from tests.quantization.networks import error_db, float_kernels, images, network, outputs_of

NAMES = ["one", "two", "three", "four"]


def touchy_network(weak, tail="y = Identity(t3)", outputs="float[N,8,8,8] y", **constants):
    """A chain in which one layer takes small differences of nearly equal channels, which magnifies its errors."""
    rng = np.random.default_rng(0)
    weights = np.linalg.qr(rng.normal(size=(4, 8, 8)))[0]
    weights[weak] -= weights[weak].mean(axis=1, keepdims=True)
    weights[weak - 1] += 12 * rng.normal(size=8)
    steps = [f"[{name}] t{i} = Conv({f't{i - 1}' if i else 'x'}, w{i})" for i, name in enumerate(NAMES)]
    constants |= {f"w{i}": w.reshape(8, 8, 1, 1) for i, w in enumerate(weights)}
    return network(" ".join([*steps, tail]), outputs, **constants)


def float_layers(result):
    return {node.name for node in result.summary.float_nodes if node.has_weights}


def test_a_budget_that_is_already_met_leaves_nothing_in_float():
    result = quantkit.quantize(touchy_network(2), images(16), min_sqnr=5)
    assert float_kernels(result.model) == []


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("weak", [1, 2, 3])
def test_min_sqnr_is_met_with_no_more_float_layers_than_the_pair_that_does_the_harm(weak, weights_only):
    model, data, options = touchy_network(weak), images(32), {"effort": "fast", "weights_only": weights_only}
    pair = NAMES[weak - 1 : weak + 1]
    wanted = quantkit.quantize(model, data, exclude=pair, **options).summary.sqnr_db - 1
    assert error_db(model, quantkit.quantize(model, data, min_sqnr=-99, **options).model, data) < wanted - 3
    result = quantkit.quantize(model, data, min_sqnr=wanted, **options)
    assert float_layers(result) <= set(pair)
    assert error_db(model, result.model, images(32, seed=99)) >= result.summary.sqnr_db - 1 >= wanted - 1


def test_max_drop_is_met_and_reported(tmp_path):
    model = touchy_network(2, "v = GlobalAveragePool(t3) y = Flatten(v)", "float[N,8] y")
    data = np.concatenate(images(200))
    labels = outputs_of(model, [data])[0].argmax(axis=1)
    np.savetxt(tmp_path / "labels.txt", labels, "%d")

    def drop(result):
        return 100 * (outputs_of(result.model, [data], optimize=True)[0].argmax(axis=1) != labels).mean()

    options = {"labels": tmp_path / "labels.txt", "effort": "fast"}
    assert drop(quantkit.quantize(model, data, **options)) > 1.5
    result = quantkit.quantize(model, data, max_drop=1.5, **options)
    assert result.summary.top1_drop == pytest.approx(drop(result))
    assert drop(result) <= 1.5
    assert 0 < len(float_layers(result)) <= 2


def test_an_impossible_budget_says_what_was_reached_and_writes_nothing(tmp_path):
    with pytest.raises(BudgetError, match=r"\d dB against --min-sqnr 120"):
        quantkit.quantize(touchy_network(2), images(4), tmp_path / "q.onnx", min_sqnr=120)
    assert not list(tmp_path.iterdir())


def test_a_budget_needs_what_it_is_measured_on(sample):
    with pytest.raises(OptionError, match="--data"):
        quantkit.quantize(sample.model, weights_only=True, min_sqnr=20)
    with pytest.raises(OptionError, match="--task"):
        quantkit.quantize(touchy_network(2), images(2), max_drop=1)


def test_a_budget_finer_than_the_samples_resolve_is_not_chased():
    model = touchy_network(2, "v = GlobalAveragePool(t3) y = Flatten(v)", "float[N,8] y")
    with pytest.raises(BudgetError, match=r"100 samples resolve only 2 points.*needs 400"):
        quantkit.quantize(model, images(100), max_drop=0.5, effort="fast")


def test_unasked_a_few_harmful_layers_stay_float_but_never_a_tenth_of_the_work():
    heavy = "[heavy] h = Conv(t3, broad) y = Conv(h, narrow)"
    small = touchy_network(2, heavy, broad=(256, 8, 1, 1), narrow=(8, 256, 1, 1))
    spared, whole = (quantkit.quantize(small, images(16), min_sqnr=budget) for budget in (None, -99))
    assert float_layers(spared) >= {"two", "three"}
    assert spared.summary.int8_share >= 0.9
    assert error_db(small, spared.model, optimize=True) > error_db(small, whole.model, optimize=True) + 10
    assert float_layers(quantkit.quantize(touchy_network(2), images(16))) == set()


def test_a_refusal_never_quotes_a_figure_that_meets_the_budget():
    model, data = (
        network("y = Conv(x, full)"),
        [x / 30 if index in (0, 5, 10, 13) else x for index, x in enumerate(images(16))],
    )  # Those held out.
    with pytest.raises(BudgetError) as refusal:
        quantkit.quantize(model, data, min_sqnr=30, target="qnn", activations="uint8")
    assert float(re.search(r"had (\S+) dB", str(refusal.value))[1]) < 30
