import numpy as np
import onnx
import pytest

from tests.engine.models import qdq_model, residual_block
from tests.graph.support import parse, run


@pytest.fixture
def run_command(cli, tmp_path):
    def call(model, samples, *options):
        onnx.save(model, tmp_path / "model.onnx")
        (tmp_path / "data").mkdir(exist_ok=True)
        for index, sample in enumerate(samples):
            np.save(tmp_path / "data" / f"{index}.npy", np.asarray(sample, np.float32))
        return cli("run", tmp_path / "model.onnx", "--data", tmp_path / "data", "-o", tmp_path / "out.npz", *options)

    return call


def saved(tmp_path):
    with np.load(tmp_path / "out.npz") as arrays:
        return {name: arrays[name] for name in arrays}


def test_samples_of_different_sizes_lie_along_axis_0(run_command, tmp_path):
    model, rng = residual_block(), np.random.default_rng(0)
    samples = [rng.standard_normal(shape, np.float32) for shape in ((2, 3, 5, 4), (1, 3, 6, 7))]
    done = run_command(model, samples, "--rounding", "onnx")
    assert done.code == 0 and "y: [3, 5]" in done.stdout
    expected = np.concatenate([run(model, {"x": x})[0] for x in samples])
    np.testing.assert_array_equal(saved(tmp_path)["y"], expected, strict=True)


def test_a_fixed_batch_is_filled_and_the_filler_dropped(run_command, tmp_path):
    samples = np.arange(10).reshape(5, 1, 2)
    run_command(parse("(float[4, 2] x) => (float[4, 2] y) { y = Neg(x) }"), samples)
    np.testing.assert_array_equal(saved(tmp_path)["y"], -samples[:, 0])


@pytest.mark.parametrize("name", ["file", "allow_pickle", "/head/out:0", "ü \x1b[31m"])
def test_any_output_name(run_command, tmp_path, name):
    model = parse("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    assert "\x1b" not in run_command(model, [[[1, 2]]]).stdout
    assert {key: array.tolist() for key, array in saved(tmp_path).items()} == {name: [[-1, -2]]}


def test_outputs_without_a_batch_axis_or_with_varying_shapes(run_command, tmp_path):
    text = "(float[1, 3] x) => (float total, int64[2, ?] found) { total = ReduceSum<keepdims=0>(x) found = NonZero(x) }"
    assert "found/0 to found/1" in run_command(parse(text), [[[0, 0, 0]], [[1, 0, 2]]]).stdout
    arrays = {name: array.tolist() for name, array in saved(tmp_path).items()}
    assert arrays == {"total": [0, 3], "found/0": [[], []], "found/1": [[0, 0], [0, 2]]}


def test_a_bad_sample_leaves_the_earlier_output_and_no_litter(run_command, tmp_path):
    (tmp_path / "out.npz").write_bytes(b"earlier")
    done = run_command(parse("(float[1, 1] x) => (float[1, 1] y) { y = Neg(x) }"), [[[1]]] * 9 + [[[np.nan]]])
    assert done.code != 0 and "9.npy" in done.stderr
    assert (tmp_path / "out.npz").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "model.onnx", "out.npz"]


def test_data_far_outside_the_calibrated_range_is_pointed_out(run_command):
    model = qdq_model("(float[1, 64] x) => (float[1, 64] y) { y = QDQ<6, 128>(x) }")
    assert "range" in run_command(model, [[np.arange(64) * 4]]).stderr
