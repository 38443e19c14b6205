"""Runs the default files in ONNX Runtime on an emulated x86 CPU with AVX2 and no VNNI, where int8 weights saturate.

    python benchmarks/portability.py [NAME ...] [--shared ../shared] [--samples 2]

Needs Linux, VNNI and qemu-x86_64 (Debian: qemu-user). Every layer is also run on the levels that it read natively, so
that a last-bit difference in a float op neither hides a saturation nor passes for one. The control, `ort-u8s8`, has
full-range int8 weights. The exit is non-zero unless all our layers are right and some of the control's are not.
"""

import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from engine_timing import print_table
from onnx import helper, numpy_helper
from zoo_bench import call, command_line, open_zoo
from zoo_flow import worst_sqnr

from quantkit.graph.session import ort

EMULATOR = ("qemu-x86_64", "-cpu", "Haswell")
CONTROL = "ort-u8s8"
RUN = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds, names = numpy.load(sys.argv[2]), [value.name for value in session.get_inputs()]
results = [session.run(None, dict(zip(names, feed))) for feed in zip(*(feeds[name] for name in names))]
numpy.savez(sys.argv[3], *map(numpy.stack, zip(*results)))
"""


def outputs(model, feeds, emulator=()):
    """Each output by name, from ONNX Runtime's default options. Feeds and outputs have a first axis of samples."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("model.onnx", "feeds.npz", "outputs.npz")]
        onnx.save(model, paths[0])
        np.savez(paths[1], **feeds)
        call([*emulator, sys.executable, "-c", RUN, *paths])
        with np.load(paths[2]) as arrays:
            return dict(zip((value.name for value in model.graph.output), arrays.values(), strict=True))


def fused(path):
    """The model as ONNX Runtime runs it, but for the changes of layout."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level, options.optimized_model_filepath = 3, str(Path(folder, "fused.onnx"))
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        ort.InferenceSession(path, options)
        return onnx.load(options.optimized_model_filepath)


def layers_alone(model, feeds):
    """A model of the integer layers side by side, and the levels that each one reads on this CPU."""
    layers = [node for node in model.graph.node if node.op_type in ("QLinearConv", "QGemm")]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(n.input[0] for n in layers))
    levels = outputs(model, feeds)
    given = {f"given{index}": levels[node.input[0]] for index, node in enumerate(layers)}
    inputs = []
    for node, (name, x) in zip(layers, given.items(), strict=True):
        node.input[0] = name
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape[1:]))
    results = [onnx.ValueInfoProto(name=node.output[0]) for node in layers]
    graph = helper.make_graph(layers, "layers", inputs, results, model.graph.initializer)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), given


def kind(node, weights):
    groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
    if weights.dtype == np.uint8:
        return "uint8"
    if np.abs(weights.astype(int)).max() <= 64:
        return "7-bit int8"
    return "8-bit int8, depthwise" if groups > 1 and weights.shape[:2] == (groups, 1) else "8-bit int8, other"


def wrong_layers(path, feeds):
    """By kind of weights, how many layers give other results on the emulated CPU, and how many there are."""
    model, given = layers_alone(fused(path), feeds)
    native, emulated = outputs(model, given), outputs(model, given, EMULATOR)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    wrong, total = Counter(), Counter()
    for node in model.graph.node:
        label, name = kind(node, weights[node.input[3]]), node.output[0]
        total[label] += 1
        wrong[label] += not np.allclose(emulated[name], native[name], rtol=1e-5, atol=1e-5)
    return wrong, total


def measure(zoo, name, count):
    """A table row for our file and for the control, and whether each has wrong layers."""
    reference = onnx.load(zoo.folder(name) / "model.onnx")
    files = {"quantkit": zoo.quantized(name, "portable"), CONTROL: zoo.by_peer(name, CONTROL)}
    samples = np.stack(list(islice(zoo.module("zoo").samples(name, "eval"), count)))
    feeds = {onnx.load(files["quantkit"]).graph.input[0].name: samples}
    expected = outputs(reference, feeds)
    for label, path in files.items():
        scores = [worst_sqnr(expected, outputs(onnx.load(path), feeds, emulator)) for emulator in ((), EMULATOR)]
        wrong, total = wrong_layers(path, feeds)
        layers = "; ".join(f"{wrong[label]} of {total[label]} {label}" for label in sorted(total))
        yield [name, f"`{label}`", *(f"{score:.1f}" for score in scores), layers], wrong.total() > 0


def main():
    parser = command_line(__doc__, ("mobilenetv2", "mobilenetv3_small"))
    parser.add_argument("--samples", type=int, default=2)
    arguments = parser.parse_args()
    with open_zoo(arguments) as zoo:
        rows, wrong = zip(
            *(row for name in arguments.names for row in measure(zoo, name, arguments.samples)), strict=True
        )
    header = ["Model", "File", "This CPU, dB", "AVX2 without VNNI, dB", "Layers whose results differ"]
    print_table("Output SQNR on two CPUs", header, rows)
    if any(wrong[::2]):
        sys.exit("A quantkit file gives other results without VNNI.")
    if not all(wrong[1::2]):
        sys.exit("The control did not differ, so this shows nothing. Run it on a CPU with VNNI.")


if __name__ == "__main__":
    main()
