"""Scores arrays as if a model had given them. Only the model's tail matters, which says what they are."""

import numpy as np
import onnx.parser

from quantkit.data.dataset import Batch
from quantkit.evaluation.scorer import Scorer
from quantkit.graph.load import load


def model_of(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype("f") if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def evaluate(model, expected, actual, labels=None, image=(64, 64), **options):
    """`expected` and `actual` hold each sample's outputs: a dict by name, or the array of the output `y`."""
    sides = [[each if isinstance(each, dict) else {"y": each} for each in side] for side in (expected, actual)]
    score = Scorer.of(load(model), sides[0][0], **options).new_score()
    for index, outputs in enumerate(zip(*sides, strict=True)):
        label = None if labels is None else np.array([labels[index]])
        score.add(Batch({"x": np.zeros((1, 3, *image))}, (str(index),), 1, label), *outputs)
    return score.result()


def passing(shape, op="Neg"):
    return model_of(f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = {op}(x) }}")


def yolov8(anchors=100, classes=2):
    sizes = (f"float[1,{channels},{anchors}]" for channels in (4, classes, 4 + classes))
    body = "b = Abs(x) s = Sigmoid(z) y = Concat<axis = 1>(b, s)"
    return model_of("({} x, {} z) => ({} y) ".format(*sizes) + f"{{ {body} }}")


def yolox():
    """Strides of 8, 16 and 32, with free shapes as the exporter leaves them."""
    levels = " ".join(
        f"""p{s} = MaxPool<kernel_shape = [{s}, {s}], strides = [{s}, {s}]>(x)
            b{s} = Conv(p{s}, w4) l{s} = Conv(p{s}, w1) o{s} = Sigmoid(l{s}) k{s} = Conv(p{s}, w2) c{s} = Sigmoid(k{s})
            j{s} = Concat<axis = 1>(b{s}, o{s}, c{s}) f{s} = Reshape(j{s}, flat)"""
        for s in (8, 16, 32)
    )
    tail = "all = Concat<axis = 2>(f8, f16, f32) y = Transpose<perm = [0, 2, 1]>(all)"
    weights = {f"w{count}": np.random.default_rng(count).normal(size=(count, 3, 1, 1)) for count in (1, 2, 4)}
    return model_of(f"(float[N,3,H,W] x) => (float[N,A,7] y) {{ {levels} {tail} }}", flat=[0, 7, -1], **weights)
