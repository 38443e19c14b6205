"""What the summary says of each runtime holds in that runtime, and a file that one takes is right there."""

import os
import re

import numpy as np
import pytest

import quantkit
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.targets.tflite.facts import obstacles
from tests.graph.support import parse
from tests.targets.tflite.cases import BETWEEN_LAYERS, SHAPE, between_layers, network
from tests.targets.tflite.devices import in_a_fork, in_armnn, in_litert, in_micro, left_to_the_cpu
from tests.targets.tflite.random_graphs import random_graph
from tests.targets.tflite.shipped import Shipped
from tests.targets.tflite.single_operators import conversions, feed_for, of_each_type

ACCELERATORS = {"Ethos-U55": "ethos-u55-128", "Ethos-U85": "ethos-u85-256"}
# A wrong weight, pad or axis leaves far less than this. The networks are too small for it to be much more.
LEAST_DB = 15
needs_armnn = pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason=".ci/armnn sets up the emulator")

# Each was once refused by a runtime, or wrong there: the body, and further constants.
ONCE_WRONG = {
    "pixel shuffle in six axes": (
        "c = Conv(a, grown) r = Reshape(c, split) t = Transpose<perm=[0,1,4,2,5,3]>(r) z = Reshape(t, joined)",
        {"split": np.int64([1, 8, 2, 2, 12, 10]), "joined": np.int64([1, 8, 24, 20])},
    ),
    "heads in five axes": (
        """r = Reshape(a, split) t = Transpose<perm=[2,0,3,1,4]>(r) l, h = Split<num_outputs=2>(t) m = Mul(l, h)
        j = Concat<axis=0>(m, l) z = Reshape(j, full)""",
        {"split": np.int64([1, 12, 2, 4, 10])},
    ),
    "twelve parts": (
        f"r = Relu(a) j = Concat<axis=1>({', '.join('ar' * 6)}) z = Conv(j, many)",
        {"many": (8, 96, 1, 1)},
    ),
    "tile": ("z = Tile(a, times)", {"times": np.int64([1, 1, 2, 7])}),
    "mean over channels and height": ("m = ReduceMean(a, upper) z = Sub(a, m)", {"upper": np.int64([1, 2])}),
    "cubic resize": ('z = Resize<mode="cubic">(a, , by2)', {}),
    "mirror before a filter": ('p = Pad<mode="reflect">(a, pads) z = Conv(p, wide)', {}),
    "pad past a pool's window": ("r = Relu(a) p = Pad(r, pads) z = MaxPool<kernel_shape=[2,2]>(p)", {}),
    "pad before a 1x1 filter": ("z = Pad(a, pads)", {}),
    "clamp to one": ("c = Conv(a, mixer) z = Clip(c, below, one)", {"below": -1.0, "one": 1.0}),
}


def once_wrong(name, path, **options):
    body, constants = ONCE_WRONG[name]
    return Shipped(network(f"a = Conv(x, first) {body} y = Conv(z, last)", **constants), (1, *SHAPE), path, **options)


def random_file(seed, folder):
    """Every third has float ends, and every fourth is for an Ethos-U alone."""
    options = {"target": "ethos-u"} if seed % 4 == 3 else {"io_type": ("int8", "uint8", "float32")[seed % 3]}
    model, shape = random_graph(seed)
    is_turned = model.graph.node[-2].op_type == "Transpose"
    return Shipped(model, shape, folder / f"{seed}.tflite", ["y"] * is_turned, **options)


def check_in_micro(file):
    outputs, arena = in_micro(file.contents, file.feed, len(file.summary.outputs))
    assert file.runs_in("LiteRT Micro") != isinstance(outputs, str), outputs
    if file.runs_in("LiteRT Micro"):
        assert file.sqnr_db(outputs) > min(file.sqnr_db() - 3, 30)
        assert arena >= peak_of(file)
    return arena


def check_in_vela(file):
    for name, accelerator in ACCELERATORS.items():
        left = left_to_the_cpu(file.contents, accelerator)
        assert isinstance(left, list), left
        assert file.runs_in(name) == (not left), (name, left)


def peak_of(file):
    return int(re.sub(r"\D", "", file.row("Memory")))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 28))])
def test_a_random_graph_is_right_wherever_the_summary_says_that_it_runs(seed, tmp_path):
    file = random_file(seed, tmp_path)
    assert file.sqnr_db() > LEAST_DB
    check_in_micro(file)
    check_in_vela(file)


@pytest.mark.parametrize("name", ONCE_WRONG)
def test_all_runtimes_take(name, tmp_path):
    file = once_wrong(name, tmp_path / "m.tflite", io_type="int8")
    assert file.row("Runs in") == "LiteRT, Arm NN, LiteRT Micro, Ethos-U55, Ethos-U85"
    assert file.sqnr_db() > 20
    check_in_micro(file)
    check_in_vela(file)


@pytest.mark.parametrize("positions", ["half_pixel", "asymmetric"])
def test_vela_takes_a_batch_that_is_doubled(positions, tmp_path):
    resize = f'z = Resize<mode="linear", coordinate_transformation_mode="{positions}">(a, , by2)'
    model = network(f"a = Conv(x, first) {resize} y = Conv(z, last)", "float[2,8,12,10] x")
    file = Shipped(model, (2, *SHAPE), tmp_path / "m.tflite", io_type="int8")
    assert file.runs_in("Ethos-U55")
    assert file.sqnr_db() > 25
    check_in_vela(file)


def test_a_segmenter_finds_its_classes_among_levels(tmp_path):
    """Its channels are so uneven that they would be given factors, which only a float MUL could take back."""
    model = network(
        "a = Conv(x, first) r = Relu(a) c = Conv(r, uneven) y = ArgMax<axis=1, keepdims=0>(c)",
        "float[2,8,12,10] x",
        uneven=np.random.default_rng(0).normal(0, 1, (6, 8, 1, 1)) * np.geomspace(0.3, 1, 6).reshape(6, 1, 1, 1),
    )
    file = Shipped(model, (2, *SHAPE), tmp_path / "m.tflite", io_type="int8", effort="default")
    assert file.row("Runs in") == "LiteRT, Arm NN, LiteRT Micro, Ethos-U55, Ethos-U85"
    assert (file.in_litert()[0] == file.expected[0]).mean() > 0.9
    assert (in_micro(file.contents, file.feed)[0][0] == file.expected[0]).mean() > 0.9
    check_in_vela(file)


def test_the_summary_names_what_is_in_the_way(tmp_path):
    model = network("a = Conv(x, first) y, i = TopK<axis=1>(a, channel)")
    file = Shipped(model, (1, *SHAPE), tmp_path / "m.tflite", io_type="int8")
    assert file.row("Runs in") == "LiteRT"
    assert re.search(r"Not in .*LiteRT Micro.*: no TOPK_V2", str(file.summary))
    check_in_micro(file)


def test_arm_nn_is_not_promised_a_pad_that_it_fills_wrongly():
    pads = [each for each in of_each_type().values() if each.operators[0].kind == "PADV2"]
    assert [each.operators[0].outputs[0].dtype for each in pads if not obstacles(each)["Arm NN"]] == ["float32"]


def test_the_peak_is_what_litert_micro_needs(tmp_path):
    """The input is still needed while the widest map becomes a narrow one."""
    text = "(float[1,8,12,10] x) => (y) { a = Conv(x, grown) r = Relu(a) b = Conv(r, shrunk) y = Add(b, x) }"
    model = parse(text, grown=(32, 8, 1, 1), shrunk=(8, 32, 1, 1))
    file = Shipped(model, (1, *SHAPE), tmp_path / "m.tflite", io_type="int8")
    assert peak_of(file) == check_in_micro(file) == 12 * 10 * (8 + 32 + 8)


@pytest.fixture(scope="module")
def single_operators():
    """Those that LiteRT has: each one's network, file and feed."""
    files = {name: (each, encode(each), feed_for(each)) for name, each in (of_each_type() | conversions()).items()}
    return {name: file for name, file in files.items() if in_a_fork(in_litert, *file[1:])[0] is not None}


def wrongly_promised(single_operators, runtime, refuses):
    promised = {name: file for name, file in single_operators.items() if not obstacles(file[0])[runtime]}
    assert len(promised) > 80
    return [name for name, refused in zip(promised, refuses(promised.values()), strict=True) if refused]


@pytest.mark.slow
def test_litert_micro_has_each_operator_that_is_promised(single_operators):
    def refuses(files):
        return [isinstance(in_micro(contents, feed)[0], str) for _, contents, feed in files]

    assert not wrongly_promised(single_operators, "LiteRT Micro", refuses)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCELERATORS)
def test_an_ethos_u_has_each_operator_that_is_promised(name, single_operators):
    def refuses(files):
        return [left_to_the_cpu(contents, ACCELERATORS[name]) for _, contents, _ in files]

    assert not wrongly_promised(single_operators, name, refuses)


@pytest.mark.slow
@needs_armnn
def test_armnn_has_each_operator_that_is_promised(single_operators):
    def refuses(files):
        return [isinstance(outputs, str) for outputs in in_armnn([file[1:] for file in files])]

    assert not wrongly_promised(single_operators, "Arm NN", refuses)


@pytest.mark.slow
@needs_armnn
def test_armnn_is_right_on_the_files_that_it_is_said_to_take(tmp_path):
    """In float, it folds other pads than in int8."""
    files = {seed: random_file(seed, tmp_path) for seed in range(16)}
    files |= {name: once_wrong(name, tmp_path / "m.tflite", io_type="int8") for name in ONCE_WRONG}
    body = """a = Conv(x, first) p = Pad<mode="reflect">(a, pads) [float_1] c = Conv(p, wide) g = Gelu(c)
        q = Pad<mode="reflect">(g, pads) r = Pad(q, pads) [float_2] y = Conv(r, last)"""
    options = {"target": "acl", "exclude": ["float_1", "float_2"]}
    files["float"] = Shipped(network(body), (1, *SHAPE), tmp_path / "m.tflite", **options)
    assert files["float"].runs_in("Arm NN")
    files = {name: file for name, file in files.items() if file.runs_in("Arm NN")}
    assert len(files) > 20
    results = in_armnn([(file.contents, file.feed) for file in files.values()])
    for (name, file), outputs in zip(files.items(), results, strict=True):
        assert isinstance(outputs, dict), (name, outputs)
        assert file.sqnr_db([outputs["y"]]) > min(file.sqnr_db() - 6, 26), name


@pytest.mark.slow
@needs_armnn
def test_armnn_gives_unlikely_classes_no_more_than_their_share(tmp_path):
    """ACL cuts off the distance from the largest logit at 127 steps, which would lift half of these."""
    logits = {"faint": np.full((64, 8, 1, 1), 0.01), "ramp": np.linspace(-3, 3, 64)}
    model = network("a = Conv(x, faint, ramp) y = Softmax<axis=1>(a)", **logits)
    file = Shipped(model, (1, *SHAPE), tmp_path / "m.tflite", io_type="int8")
    (outputs,) = in_armnn([(file.contents, file.feed)])
    assert file.sqnr_db([outputs["y"]]) > file.sqnr_db() - 1 > 25


@pytest.mark.slow
@needs_armnn
def test_armnn_equals_the_engine(sample, tmp_path):
    """The engine computes one node of a few of them in float, which can round the other way."""
    nearly_equal, rng = ("constant map", "difference", "strided pool without its padding"), np.random.default_rng(0)
    for name in BETWEEN_LAYERS:
        Shipped(between_layers(name), (1, *SHAPE), tmp_path / f"{name}.tflite", io_type="int8")
    mean = network("a = Conv(x, first) y = ReduceMean(a, upper)", upper=np.int64([1, 2]))
    Shipped(mean, (1, *SHAPE), tmp_path / "mean.tflite", io_type="int8")
    quantkit.quantize(sample.model, sample.calibration, tmp_path / "digits.tflite", io_type="uint8", samples=32)
    paths = sorted(tmp_path.glob("*.tflite"))
    engines = [quantkit.Engine(path, rounding="acl-24", device="reference") for path in paths]
    feeds = [
        {x.name: rng.integers(0, 256, x.shape, np.uint8).view(x.type[7:-1]) for x in engine.get_inputs()}
        for engine in engines
    ]
    results = in_armnn([(path.read_bytes(), feed) for path, feed in zip(paths, feeds, strict=True)])
    for path, engine, feed, outputs in zip(paths, engines, feeds, results, strict=True):
        (expected,), (actual,) = engine.run(None, feed), outputs.values()
        steps = np.abs(actual.ravel().astype(int) - expected.ravel()).max()
        assert steps <= (2 if path.stem in nearly_equal else 0), path.stem
