"""With --io-type uint8, the camera's bytes go into the file as they are."""

import numpy as np
import onnx
import pytest
from PIL import Image

import quantkit
from quantkit.errors import ModelError
from tests.graph.support import parse, run
from tests.quantization.sources.support import opened, operators, outputs_in_litert, pictures, sqnr

SAMPLES, FRAMES = pictures(24), pictures(6, seed=1)
IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
CAFFE = np.float32([103.939, 116.779, 123.68]), np.float32(1)
AS_THEY_ARE = {"fit": "stretch"}
# The options, and the mean and the deviation in the model's order of channels.
PREPROCESSING = {
    "imagenet": ({"preset": "imagenet", **AS_THEY_ARE}, *IMAGENET),
    "caffe": ({"preset": "caffe", **AS_THEY_ARE}, *CAFFE),
    "signed": ({"preset": "signed"}, np.float32(127.5), np.float32(127.5)),
}
STEM = "a = Conv<pads=[1,1,1,1]>(image, first, bias) r = Relu(a) y = Conv(r, head)"


def network(body=STEM, inputs="float[N,3,16,24] image", **constants):
    return parse(
        f"({inputs}) => (y) {{ {body} }}", **{"first": (16, 3, 3, 3), "bias": (16,), "head": (4, 16, 1, 1)} | constants
    )


def prepared(frames, mean, std, bgr=False):
    return ((frames[..., :: -1 if bgr else 1] - mean) / std).transpose(0, 3, 1, 2)


def expected_of(model, inputs):
    return np.concatenate([run(model, {"image": x[None]})[0] for x in inputs]).transpose(0, 2, 3, 1)


def quantized(model, data, path, **options):
    return quantkit.quantize(model, data, path, **{"io_type": "uint8", "effort": "fast"} | options)


def input_of(path):
    (details,) = opened(path).get_input_details()
    return details["dtype"], *details["quantization"]


@pytest.mark.parametrize("name", PREPROCESSING)
def test_mean_deviation_and_channel_order_are_folded_in_with_the_padding(name, tmp_path):
    (options, mean, std), model, path = PREPROCESSING[name], network(), tmp_path / "m.tflite"
    summary = quantized(model, SAMPLES, path, **options).summary
    expected, actual = expected_of(model, prepared(FRAMES, mean, std, name == "caffe")), outputs_in_litert(path, FRAMES)
    whole, border = sqnr(expected, actual), sqnr(expected[:, [0, -1]], actual[:, [0, -1]])
    assert min(whole, border, sqnr(expected[:, :, [0, -1]], actual[:, :, [0, -1]])) > 33
    assert summary.sqnr_db == pytest.approx(whole, abs=2)
    assert not summary.float_nodes
    joins = ["CONCATENATION int8"] * 2 * (name != "signed")
    assert operators(path) == ["QUANTIZE int8", *joins, "CONV_2D int8", "CONV_2D int8", "QUANTIZE uint8"]


@pytest.fixture(scope="module")
def caffe(tmp_path_factory):
    """A folder with a BGR model, its file, and the frames as images."""
    folder = tmp_path_factory.mktemp("caffe")
    onnx.save(network(), folder / "float.onnx")
    (folder / "frames").mkdir()
    for number, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(folder / f"frames/{number}.png")
    stream = (Image.fromarray(sample) for sample in SAMPLES)
    return folder, quantized(folder / "float.onnx", stream, folder / "m.tflite", **PREPROCESSING["caffe"][0])


@pytest.mark.parametrize("runtime", ["litert", "engine"])
def test_compare_takes_the_float_models_samples(caffe, runtime):
    (folder, _), samples = caffe, prepared(FRAMES, *CAFFE, bgr=True)
    true = sqnr(expected_of(network(), samples), outputs_in_litert(folder / "m.tflite", FRAMES))
    result = quantkit.compare(folder / "float.onnx", folder / "m.tflite", samples, runtime=runtime)
    assert result.sqnr_db == pytest.approx(true, abs=0.5)
    assert [layer.ops[0] for layer in result.layers] == ["Conv", "Conv"]
    assert min(layer.own_sqnr_db for layer in result.layers) > 33


def test_compare_refuses_the_model_before_it_became_the_file(caffe):
    with pytest.raises(ModelError, match="takes the camera's bytes"):
        quantkit.compare(network(), caffe[1].model, prepared(FRAMES, *CAFFE, bgr=True))


def test_run_feeds_the_same_bytes_from_images_and_from_the_float_models_samples(caffe, cli, tmp_path):
    folder, _ = caffe
    np.save(tmp_path / "floats.npy", prepared(FRAMES, *CAFFE, bgr=True))
    np.save(tmp_path / "bytes.npy", FRAMES)
    expected = np.concatenate([quantkit.Engine(folder / "m.tflite").run(None, {"image": x[None]})[0] for x in FRAMES])
    preset = ["--preset", "caffe", "--fit", "stretch"]
    for data in (
        [folder / "frames"],
        [folder / "frames", *preset],
        [tmp_path / "floats.npy"],
        [tmp_path / "bytes.npy"],
    ):
        assert cli("run", folder / "m.tflite", "-o", tmp_path / "y.npz", "--data", *data).code == 0
        np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], expected)


def test_arrays_of_pixels_over_255_get_that_scale_though_they_never_reach_white(tmp_path):
    samples, frames = pictures(24, top=200), pictures(6, seed=1, top=200)
    quantized(network(), prepared(samples, 0, np.float32(255)), path := tmp_path / "m.tflite")
    assert input_of(path) == (np.uint8, np.float32(1 / 255), 0)
    assert sqnr(expected_of(network(), prepared(frames, 0, np.float32(255))), outputs_in_litert(path, frames)) > 33


def test_other_arrays_keep_a_scale_that_gives_their_values(tmp_path):
    quantized(network(), prepared(SAMPLES, *IMAGENET), path := tmp_path / "m.tflite")
    (_, scale, zero_point), frames = input_of(path), prepared(FRAMES, *IMAGENET)
    levels = np.clip(np.rint(frames / scale) + zero_point, 0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    assert sqnr(expected_of(network(), frames), outputs_in_litert(path, levels)) > 30


@pytest.mark.parametrize("io_type", ["uint8", "float32"])
def test_preprocessing_inside_a_model_that_takes_uint8_is_folded(io_type, tmp_path):
    steps = "f = Cast<to=1>(image) t = Transpose<perm=[0,3,1,2]>(f) s = Sub(t, mean) d = Div(s, std)"
    mean, std = (numbers.reshape(3, 1, 1) for numbers in IMAGENET)
    model = network(f"{steps} {STEM.replace('image', 'd')}", "uint8[1,16,24,3] image", mean=mean, std=std)
    quantized(model, SAMPLES, path := tmp_path / "m.tflite", io_type=io_type)
    assert input_of(path) == (np.uint8, 1, 0)
    assert all(operator.endswith(" int8") for operator in operators(path)[:-1])
    assert sqnr(expected_of(model, FRAMES), outputs_in_litert(path, FRAMES)) > 33
    assert quantkit.compare(model, path, FRAMES, layer_samples=0).sqnr_db > 33


def test_readers_other_than_a_convolution_get_the_preprocessed_image(tmp_path):
    body = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(image) " + STEM.replace("image", "p")
    quantized(model := network(body), SAMPLES, path := tmp_path / "m.tflite", **PREPROCESSING["caffe"][0])
    assert sqnr(expected_of(model, prepared(FRAMES, *CAFFE, bgr=True)), outputs_in_litert(path, FRAMES)) > 30
