"""Takes every zoo model through calibrate, quantize, inspect and run on the command line, for both targets.

    python benchmarks/zoo_flow.py [--shared ../shared] [--zoo FOLDER] [--samples 32] [NAME ...]

Each file must pass onnx.checker in full. The table gives the SQNR of the worst output against the float model, as the
engine and as ONNX Runtime compute it, how far one layer's levels can be apart in the two, and how many
of the file's layers the engine runs in integers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

from quantkit import Engine
from quantkit.numerics.metrics import ErrorEnergy

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Failed: {' '.join(map(str, arguments))}\n{done.stderr}")
    return done.stdout


def quantkit(*arguments):
    return python("-m", "quantkit", *arguments)


def as_written(model):
    """Each node as written, since ONNX Runtime's fused kernels may saturate."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def in_onnx_runtime(path, samples):
    session = as_written(str(path))
    results = [session.run(None, {session.get_inputs()[0].name: sample[None]}) for sample in samples]
    return {output.name: np.concatenate(parts) for output, *parts in zip(session.get_outputs(), *results, strict=True)}


def worst_sqnr(expected, actual):
    energies = {name: ErrorEnergy() for name in expected}
    for name, energy in energies.items():
        energy.add(expected[name], actual[name])
    return min(energy.sqnr_db for energy in energies.values())


def largest_step(path, sample):
    """How far any QuantizeLinear's levels are from ONNX Runtime's, when each layer is given ONNX Runtime's inputs."""
    model = onnx.load(path)
    graph, feed = model.graph, {model.graph.input[0].name: sample[None]}
    names = [node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    expected = as_written(model.SerializeToString()).run(names, feed)
    given = {name: f"{name}/given" for name in names}
    for node in graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    for name, levels in zip(given.values(), expected, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(levels.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, levels.shape))
        feed[name] = levels
    actual = Engine(model).run(names, feed)
    return max(np.abs(ours.astype(int) - theirs).max() for ours, theirs in zip(actual, expected, strict=True))


def flow(folder, work, count):
    """A table row for each target."""
    model, table, data = folder / "model.onnx", work / "table.json", work / "samples.npy"
    samples = np.concatenate([np.load(path) for path in sorted((folder / "eval").glob("*.npy"))[:count]])[:count]
    np.save(data, samples)
    expected = in_onnx_runtime(model, samples)
    calibration = "--data", folder / "calib", "--samples", count
    quantkit("calibrate", model, *calibration, "-o", table)
    for target, source in (("portable", calibration), ("acl", calibration), ("portable", ("--calibration", table))):
        quantized, outputs = work / "int8.onnx", work / "outputs.npz"
        quantkit("quantize", model, *source, "--target", target, "-o", quantized)
        onnx.checker.check_model(quantized, full_check=True)
        found = json.loads(
            quantkit("inspect", quantized, "--json", "--shape", ",".join(map(str, (1, *samples.shape[1:]))))
        )
        quantkit("run", quantized, "--data", data, "-o", outputs)
        with np.load(outputs) as arrays:
            scores = worst_sqnr(expected, arrays), worst_sqnr(expected, in_onnx_runtime(quantized, samples))
        layers, floats = found["layers"], found["float_nodes"]
        total = len(layers) + sum(node["op_type"] in LAYERS for node in floats)
        yield [
            target if source is calibration else f"{target}, from the table",
            *(f"{score:.1f}" for score in scores),
            largest_step(quantized, samples[0]),
            f"{len(layers)} of {total}",
            sum(layer["acl_accepts"] for layer in layers),
            len({node["session"] for node in floats} - {None}),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="all models unless given")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the folder with zoo.py")
    parser.add_argument("--zoo", type=Path, help="where zoo.py has laid out NAME/, or is to")
    parser.add_argument("--samples", type=int, default=32, help="to calibrate on, and as many to score")
    arguments = parser.parse_args()
    names = arguments.names or list(json.loads((arguments.shared / "zoo/catalog.json").read_text()))
    print("| Model | Target | Engine, dB | ONNX Runtime, dB | Largest step | In integers | ACL accepts | Sessions |")
    print("|---" * 8 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            folder = (arguments.zoo or Path(work)) / name
            if not folder.exists():
                python(arguments.shared / "zoo.py", name, folder)
            for row in flow(folder, Path(work), arguments.samples):
                print("|", " | ".join(map(str, (name, *row))), "|", flush=True)


if __name__ == "__main__":
    main()
