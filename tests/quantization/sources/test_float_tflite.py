"""A float .tflite file as the model to quantize, to calibrate and to compare with."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import ModelError, OptionError
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.graph.tflite.network import SAME, Network, Operator, Tensor
from tests.graph.tflite.files import constant, edit, in_litert, write
from tests.quantization.sources.support import opened, operators, outputs_in_litert, sqnr

SAMPLES = np.random.default_rng(0).normal(0, 1, (16, 8, 6, 3)).astype(np.float32)


def keras_file(path, last="TANH"):
    """With float16 weights, ends that the signature names otherwise, and one output that has its channels first."""
    rng, steps = np.random.default_rng(1), []

    def add(kind, inputs, name, shape, **options):
        steps.append(Operator(kind, inputs, [Tensor(name, shape, "float32")], options))
        return steps[-1].outputs[0]

    def conv(x, name, channels, fused):
        shapes = (channels, 3, 3, x.shape[3]), (channels,)
        halves = [constant(rng.normal(0, 0.3, shape).astype(np.float16)) for shape in shapes]
        weights = [add("DEQUANTIZE", [half], f"{name}/{half.shape}", half.shape) for half in halves]
        window = {"padding": SAME, "strideH": 1, "strideW": 1, "fusedActivationFunction": fused}
        return add("CONV_2D", [x, *weights], name, (1, 8, 6, channels), **window)

    x = Tensor("serving_default_photo:0", (1, 8, 6, 3), "float32")
    features = conv(x, "features", 8, 1)
    mask = add(last, [conv(features, "mask/conv", 2, 0)], "Call:1", (1, 8, 6, 2))
    heat = add("TRANSPOSE", [conv(features, "heat/conv", 4, 0), constant([0, 3, 1, 2])], "Call:0", (1, 4, 8, 6))
    path.write_bytes(encode(Network({"photo": x}, {"mask": mask, "heat": heat}, steps, {"min_runtime_version": "1.5"})))
    return path


def ends(path):
    interpreter = opened(path)
    details = [*interpreter.get_input_details(), *interpreter.get_output_details()]
    return interpreter.get_signature_list(), [(end["name"], list(end["shape"]), end["dtype"]) for end in details]


def test_the_quantized_file_can_take_the_float_ones_place(tmp_path):
    source, path = keras_file(tmp_path / "float.tflite"), tmp_path / "int8.tflite"
    quantkit.quantize(source, SAMPLES, path, calibration=quantkit.calibrate(source, SAMPLES))
    assert ends(path) == ends(source)
    assert operators(path).count("CONV_2D int8") == 3
    assert b"min_runtime_version" not in path.read_bytes()
    outputs = zip(in_litert(source, SAMPLES[:1]), in_litert(path, SAMPLES[:1]), strict=True)
    true = [sqnr(expected, actual) for expected, actual in outputs]
    result = quantkit.compare(source, path, SAMPLES[:1])
    assert [output.sqnr_db for output in result.outputs] == pytest.approx(true, abs=0.1)
    assert min(true) > 22
    assert sum(layer.weights is not None for layer in result.layers) == 3
    with pytest.raises(ModelError, match="already quantized"):
        quantkit.quantize(path, SAMPLES, tmp_path / "again.tflite")


def test_it_is_cut_before_an_operator_that_cannot_be_read(tmp_path):
    source, path = keras_file(tmp_path / "float.tflite", "ZEROS_LIKE"), tmp_path / "int8.tflite"
    with pytest.raises(ModelError, match=r"ZEROS_LIKE.*--outputs heat"):
        quantkit.quantize(source, SAMPLES, path)
    quantkit.quantize(source, SAMPLES, path, outputs=["heat", "mask/conv"], effort="fast")
    assert ends(path)[1][1:] == [("Call:0", [1, 4, 8, 6], np.float32), ("mask/conv", [1, 8, 6, 2], np.float32)]
    assert quantkit.compare(source, path, SAMPLES, layer_samples=0).sqnr_db > 30


def test_free_sizes_are_fixed_with_the_shape(tmp_path):
    """Such a file states each free size as 1, and computes the true ones as it runs."""
    weights = np.random.default_rng(1).normal(0, 0.3, (4, 3))
    x, y = (Tensor(name, (1, 1, 1, depth), "float32") for name, depth in (("x", 3), ("y", 4)))
    rows, shape, kept = Tensor("rows", (1, 4), "float32"), Tensor("shape", (4,), "int32"), Tensor("kept", (4,), "int32")
    steps = [
        Operator("FULLY_CONNECTED", [x, constant(weights), None], [rows]),
        Operator("SHAPE", [x], [shape], {"outType": 2}),
        Operator("ADD", [shape, constant([0, 0, 0, 1])], [kept]),
        Operator("RESHAPE", [rows, kept], [y]),
    ]

    def set_free(_, tensors):
        for name in ("x", "rows", "y"):
            tensors[name].shapeSignature = [-1 if size == 1 else size for size in tensors[name].shape]

    source, path = edit(write(tmp_path / "float.tflite", [x], steps), set_free), tmp_path / "int8.tflite"
    with pytest.raises(OptionError, match=r"\[\?, \?, \?, 3\].*--shape"):
        quantkit.quantize(source, SAMPLES, path)
    with pytest.raises(OptionError, match="cannot be"):
        quantkit.quantize(source, SAMPLES, path, shape=["1,3,8,6"])
    quantkit.quantize(source, SAMPLES, path, shape=["1,8,6,3"], effort="fast")
    true = sqnr(SAMPLES @ weights.T, outputs_in_litert(path, SAMPLES))
    assert quantkit.compare(source, path, SAMPLES, layer_samples=0).sqnr_db == pytest.approx(true, abs=0.1)
    assert true > 30
