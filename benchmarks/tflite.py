"""Scores quantkit's .tflite files in LiteRT and in the engine, and prints Markdown tables.

    python benchmarks/tflite.py [NAME ...] [--shared ../shared] [--limit N] [--peers DIR] [--devices] [--onnx]

`--peers` is a folder with a NAME.tflite from TensorFlow's converter (the shared peers_litert.py makes one), for the
speed beside it. `--devices` also writes each model with `--io-type int8`, runs one image through Arm NN under
emulation, and compiles it with `vela`, which must be on the PATH. `--onnx` also scores the acl target's
.onnx files, in the engine.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from engine_timing import print_table
from zoo_bench import Elsewhere, call, command_line, open_zoo

import quantkit

NPUS = "ethos-u85-256", "ethos-u55-128"


def written(zoo, name, io_type):
    folder, path = zoo.folder(name), zoo.work / f"{name}.{io_type}.tflite"
    options = "--data", folder / "calib", "-o", path, "--io-type", io_type
    call([sys.executable, "-m", "quantkit", "quantize", folder / "model.onnx", *options])
    return path


def best_peer_db(zoo, name):
    rows = map(json.loads, (zoo.shared / "baselines-devices.jsonl").read_text().splitlines())
    scores = [row["sqnr_db"] for row in rows if row["model"] == name and "qnn" not in row["peer"] and "sqnr_db" in row]
    return f"{max(scores):.1f}" if scores else ""


def on_acl_db(zoo, name, path, limit):
    """The judge's SQNR for the file in the engine."""
    judge, models = zoo.module("judge"), zoo.module("zoo")
    litert, engine = zoo.module("judge_litert").Model(path), quantkit.Engine(path, rounding="acl-24")
    reference, expected, actual = judge.session(models.model_path(name)), [], []
    for x in itertools.islice(models.samples(name, "eval"), limit):
        expected.append(judge.run(reference, x))
        outputs = engine.run(None, {engine.get_inputs()[0].name: litert.feed(x)})
        actual.append(
            [y if y.shape == e.shape else np.moveaxis(y, -1, 1) for y, e in zip(outputs, expected[-1], strict=True)]
        )
    return judge.accuracy(name, expected, actual)["sqnr_db"]


def accuracy_row(zoo, name, limit, peers):
    path, judge = written(zoo, name, "float32"), zoo.module("judge_litert")
    (row,), speed = judge.score(name, [path], limit), ""
    if peers and (peer := peers / f"{name}.tflite").exists():
        ours, theirs = judge.milliseconds([judge.Model(path), judge.Model(peer)])
        speed = f"{theirs / ours:.2f}x"
    task = [f"top-1 {row['top1']:.1f} of {row['float_top1']:.1f}"] if "top1" in row else []
    task += [f"`{key}` {row[key]:.1f}" for key in ("ap", "kept", "miou") if key in row]
    decibels = f"{row['sqnr_db']:.1f}", best_peer_db(zoo, name), f"{on_acl_db(zoo, name, path, limit):.1f}"
    return name, *decibels, ", ".join(task), f"{row['int8_macs']:.1f}", f"{row['float_ops']:.0f}", speed


def onnx_row(zoo, name, limit):
    path = zoo.quantized(name, "acl", "--target", "acl")
    row = zoo.judged(name, {"acl": Elsewhere(path, quantkit.Engine)}, limit)["acl"]
    refused = Counter(node.op_type for node in quantkit.Engine(path).inspect().nodes if not node.acl_accepts)
    top1 = f"{row['top1']:.1f}" if "top1" in row else ""
    return name, f"{row['sqnr_db']:.1f}", top1, ", ".join(f"{count} {op}" for op, count in refused.items()) or "none"


def against_arm_nn(zoo, name, path):
    engine, x = quantkit.Engine(path, rounding="acl-24"), next(zoo.module("zoo").samples(name, "eval"))
    feed = {engine.get_inputs()[0].name: zoo.module("judge_litert").Model(path).feed(x)}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/in.npz", **{key: array[None] for key, array in feed.items()})
        call([zoo.shared / "armnn" / "run", path, f"{folder}/in.npz", f"{folder}/out.npz"])
        real = dict(np.load(f"{folder}/out.npz"))
    pairs = [
        (real[o.name].ravel(), y.ravel()) for o, y in zip(engine.get_outputs(), engine.run(None, feed), strict=True)
    ]
    worst = max(np.abs(a.astype(float) - b).max() / (np.abs(b).max() if b.dtype.kind == "f" else 1) for a, b in pairs)
    if not worst:
        return "equal"
    return f"float tail, within {worst:.0e}" if any(b.dtype.kind == "f" for _, b in pairs) else f"within {worst:.0f}"


def left_to_the_cpu(path, npu):
    with tempfile.TemporaryDirectory() as folder:
        command = ["vela", path, "--accelerator-config", npu, "--output-dir", folder]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.search(r"CPU operators = (\d+)", report)[1]


def device_row(zoo, name):
    path = written(zoo, name, "int8")
    return name, against_arm_nn(zoo, name, path), *(left_to_the_cpu(path, npu) for npu in NPUS)


def main():
    parser = command_line(__doc__, [])
    parser.add_argument("--limit", type=int, help="score on the first so many images")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--devices", action="store_true")
    parser.add_argument("--onnx", action="store_true")
    arguments = parser.parse_args()
    with open_zoo(arguments) as zoo:
        names = arguments.names or [name for name in zoo.names() if name != "deit_tiny"]
        header = "Model", "LiteRT, dB", "Best peer, dB", "ACL, dB", "Task", "In int8, %", "Float operators", "Speed"
        print_table("In LiteRT", header, [accuracy_row(zoo, name, arguments.limit, arguments.peers) for name in names])
        if arguments.devices:
            header = "Model", "Arm NN against the engine", "Left to the CPU, U85", "U55"
            print_table("On Arm NN and Ethos-U", header, [device_row(zoo, name) for name in names])
        if arguments.onnx:
            header = "Model", "SQNR, dB", "Top-1", "Nodes that ACL refuses"
            print_table("As .onnx", header, [onnx_row(zoo, name, arguments.limit) for name in names])


if __name__ == "__main__":
    main()
