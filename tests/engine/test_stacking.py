import numpy as np
import pytest

from quantkit import Engine, compare, quantize
from quantkit.data.dataset import Batch
from quantkit.engine.stacking import Stacker
from tests.engine.models import qdq_model, weights
from tests.graph.support import random_feed


def model_ending_in(node, batch="N"):
    return qdq_model(
        f"""(float[{batch}, 3, H, 4] x) => (float[] y) {{
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = QDQ<3, 128>(b)  y = {node}
        }}""",
        w=weights(4, 3, 1, 1),
    )


@pytest.mark.parametrize(
    ("model", "stacks"),
    [
        (model_ending_in("Softmax<axis=1>(c)"), 2),
        (model_ending_in("Softmax<axis=0>(c)"), 0),
        (model_ending_in("ReduceSum(c)"), 0),
        (model_ending_in("Relu(c)", batch=1), 0),
    ],
    ids=["independent", "samples meet", "no batch axis", "fixed batch"],
)
def test_samples_are_stacked_only_where_each_keeps_its_own_result(model, stacks, monkeypatch):
    heights = [5] * 12 + [6] * 2 + [5] * 9
    batches = [Batch(random_feed(model, seed, N=1, H=height), (str(seed),), 1) for seed, height in enumerate(heights)]
    engine, sizes = Engine(model, 2), []
    alone, run = [engine.run(None, batch.feed) for batch in batches], engine.run
    monkeypatch.setattr(engine, "run", lambda names, feed: sizes.append(len(feed["x"])) or run(names, feed))
    for (batch, results), given, expected in zip(Stacker(engine, ["y"]).stream(batches), batches, alone, strict=True):
        assert batch is given
        np.testing.assert_array_equal(results[0], expected[0], strict=True)
    assert sizes.count(8) == stacks and sum(sizes) == len(batches)


def test_compare_sends_batches_to_a_gpu_and_gets_the_figures_of_the_cpu(gpu, sample, monkeypatch):
    quantized = quantize(sample.model, sample.calibration, effort="fast").model
    options, sizes, run = {"runtime": "engine", "samples": 20, "layer_samples": 0}, [], Engine.run
    on_cpu = compare(sample.model, quantized, sample.evaluation, **options)
    monkeypatch.setattr(
        Engine, "run", lambda self, names, feed: sizes.append(len(feed["image"])) or run(self, names, feed)
    )
    on_gpu = compare(sample.model, quantized, sample.evaluation, device="gpu", **options)
    assert {16, 4} <= set(sizes) and on_gpu.sqnr_db == pytest.approx(on_cpu.sqnr_db, abs=1e-3)
