"""Prunes a float model's 1x1 layers in blocks, quantizes it, and times it in the engine beside the dense model.

    python benchmarks/engine_sparse.py FLOAT.onnx SAMPLES.npy [--sparsity 0.85] [--block 1 1] [--cpu avx2]

Each layer loses its smallest blocks, by default of 16 outputs by 4 inputs.
Nothing is trained again, so only the times count.
"""

import argparse
from collections import Counter
from functools import partial

import numpy as np
import onnx
from engine_timing import medians, print_table

import quantkit
from quantkit import Affine, GemmConv2d


def pruned(weights, sparsity, block):
    blocks = weights.reshape(len(weights) // block[0], block[0], -1, block[1])
    sizes = np.abs(blocks, dtype=np.float32).sum((1, 3), keepdims=True)
    return (blocks * (sizes > np.quantile(sizes, sparsity))).reshape(weights.shape)


def pruned_model(path, sparsity, block):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.dims[2:] == [1, 1] and not np.any(np.remainder(tensor.dims[:2], block)):
            weights = pruned(onnx.numpy_helper.to_array(tensor), sparsity, block)
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    return model


def layer_table(layers, sparsity, block, cpu):
    """Each shape of pruned layer on its own, with random weights."""
    rng, rows, totals = np.random.default_rng(0), [], Counter()
    for ((outputs, inputs), image), count in layers.items():
        weights = rng.normal(0, 18, (outputs, inputs, 1, 1)).clip(-64, 64).astype(np.int8)
        x, scale = rng.integers(0, 256, (1, *image, inputs), np.uint8), Affine(0.1, 128, "uint8")
        configure = partial(GemmConv2d.configure, input=scale, output=scale, weight_scale=0.003)
        forms = {"dense": configure(weights), "sparse": configure(pruned(weights, sparsity, block))}
        ms = medians({form: partial(own.run, x, layout="NHWC", threads=1, cpu=cpu) for form, own in forms.items()})
        totals.update({form: time * count for form, time in ms.items()})
        rows.append(row(f"{count} of {inputs} to {outputs}, {image[0]}x{image[1]}", ms))
    print_table("Pruned layers, ms, one thread", ["Layers", "dense", "sparse", "gain"], [*rows, row("all", totals)])


def row(label, ms):
    return [label, f"{ms['dense']:.3g}", f"{ms['sparse']:.3g}", f"{ms['dense'] / ms['sparse']:.2f}x"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("samples")
    parser.add_argument("--sparsity", type=float, default=0.85)
    parser.add_argument("--block", type=int, nargs=2, default=(16, 4), help="outputs and inputs")
    parser.add_argument("--effort", default="fast", help="the quantizer's")
    parser.add_argument("--cpu", help="an instruction set to force")
    given = parser.parse_args()
    samples, engines = np.load(given.samples), {}
    for form, model in (("dense", given.model), ("sparse", pruned_model(given.model, given.sparsity, given.block))):
        engines[form] = quantkit.Engine(quantkit.quantize(model, samples, effort=given.effort).model, 1, cpu=given.cpu)
    feed = {engines["dense"].get_inputs()[0].name: samples[:1]}
    ms = medians({form: partial(engine.run, None, feed) for form, engine in engines.items()})
    sparse = [layer for layer in engines["sparse"].inspect().layers if layer.kernel.startswith("sparse")]
    print_table("The model, ms, one thread", ["", "dense", "sparse", "gain"], [row(f"{len(sparse)} sparse layers", ms)])
    shapes = Counter((tuple(layer.weight_shape[:2]), tuple(layer.output_shape[2:])) for layer in sparse)
    layer_table(shapes, given.sparsity, given.block, given.cpu)


if __name__ == "__main__":
    main()
