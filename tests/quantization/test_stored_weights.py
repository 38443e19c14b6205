"""Look-up tables and recurrences compute in float, but keep their weights in 8 bits."""

import numpy as np
import onnx
import pytest

import quantkit
from tests.quantization.networks import error_db, network, outputs_of
from tests.quantized_models import sqnr_db

RANDOM = np.random.default_rng(0)


def check_small_and_right(model, data, **options):
    result = quantkit.quantize(model, data[:8], effort="fast", **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.summary.quantized_bytes < 0.32 * result.summary.float_bytes
    assert error_db(model, result.model, data[8:], optimize=True) > 30
    (found,) = quantkit.Engine(result.model, threads=1).run(None, {"x": data[8]})
    assert sqnr_db(outputs_of(model, data[8:9]), [found]) > 30


def embedding():
    """Rows and columns both differ in size, as rare tokens and outlying channels do."""
    table = RANDOM.normal(size=(500, 64)) * np.geomspace(0.1, 1, 500)[:, None] * np.geomspace(0.3, 3, 64)
    body = "e = Gather(table, x) y = MatMul(e, w)"
    model = network(body, "float[1,12,16] y", "int64[1,12] x", table=table, w=(64, 16))
    return model, list(RANDOM.integers(-500, 500, (16, 1, 12)))


@pytest.mark.parametrize("options", [{}, {"weights_only": True}], ids=str)
def test_a_table_of_embeddings(options):
    check_small_and_right(*embedding(), **options)


def test_an_excluded_table_keeps_its_values():
    model, data = embedding()
    summary = quantkit.quantize(model, data, effort="fast", exclude_ops=["Gather"]).summary
    assert summary.quantized_bytes > 0.9 * summary.float_bytes


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_the_weights_of_a_recurrence(op, gates):
    weights = {name: RANDOM.normal(0, 0.1, (2, gates * 48, size)) for name, size in (("ww", 64), ("rr", 48))}
    body = f'y = {op}<hidden_size=48, direction="bidirectional">(x, ww, rr)'
    model = network(body, "float[6,2,1,48] y", "float[6,1,64] x", **weights)
    check_small_and_right(model, [RANDOM.normal(size=(6, 1, 64)).astype(np.float32) for _ in range(12)])
