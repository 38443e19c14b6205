"""Scores quantkit's .tflite files in LiteRT and in the engine, and prints Markdown tables.

    python benchmarks/tflite.py [NAME ...] [--target NAME] [--limit N] [--cycles] [--npus] [--arm-nn] [--onnx]

`--cycles` estimates one call on a Cortex-A76, under emulation. `--npus` compiles each file with `vela`, which must be
on the PATH, and runs one image through LiteRT Micro. `--arm-nn` runs one image of each model's `acl` file through
Arm NN under emulation. `--onnx` also scores the acl target's .onnx files, in the engine. `--peers` is a folder with a
NAME.tflite from TensorFlow's converter (the shared peers_litert.py makes one), for the speed beside it.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from engine_timing import print_table
from zoo_bench import Elsewhere, call, command_line, open_zoo

import quantkit
from quantkit.graph.record import TARGET_KEY
from quantkit.graph.tflite.flatbuffer import decode
from quantkit.targets.tflite.facts import peak_bytes

NPUS = "ethos-u85-256", "ethos-u55-128"


def written(zoo, name, target, *more):
    folder, path = zoo.folder(name), zoo.work / f"{name}.{'.'.join([target or 'default', *more[1::2]])}.tflite"
    options = "--data", folder / "calib", "-o", path, *(("--target", target) if target else ()), *more
    if not path.exists():
        call([sys.executable, "-m", "quantkit", "quantize", folder / "model.onnx", *options])
    return path


def printed(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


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


def accuracy_row(zoo, name, arguments):
    path, judge = written(zoo, name, arguments.target), zoo.module("judge_litert")
    (row,), speed = judge.score(name, [path], arguments.limit), ""
    if arguments.peers and (peer := arguments.peers / f"{name}.tflite").exists():
        ours, theirs = judge.milliseconds([judge.Model(path), judge.Model(peer)])
        speed = f"{theirs / ours:.2f}x"
    task = [f"top-1 {row['top1']:.1f} of {row['float_top1']:.1f}"] if "top1" in row else []
    task += [f"`{key}` {row[key]:.1f}" for key in ("ap", "kept", "miou", "lines") if key in row]
    target = decode(path.read_bytes(), path.name).metadata[TARGET_KEY]
    on_acl = f"{on_acl_db(zoo, name, path, arguments.limit):.1f}" if target == "acl" else ""
    decibels = f"{row['sqnr_db']:.1f}", best_peer_db(zoo, name), on_acl
    size = 100 * path.stat().st_size / (zoo.folder(name) / "model.onnx").stat().st_size
    shares = f"{row['int8_macs']:.1f}", f"{row['float_ops']:.0f}", f"{size:.0f}"
    return name, f"`{target}`", *decibels, ", ".join(task), *shares, speed


def cycles_row(zoo, name, target):
    tool = zoo.shared / "armcycles"
    ours = json.loads(printed(sys.executable, tool / "cycles.py", "a76", "litert", written(zoo, name, target)))
    rows = map(json.loads, (tool / "baselines.jsonl").read_text().splitlines())
    recorded = {
        row["file"]: row["million_cycles"] for row in rows if (row["core"], row["runtime"]) == ("a76", "litert")
    }
    cycles = ours["million_cycles"], *(recorded.get(f"{name}, {peer}") for peer in ("litert-dynamic", "float"))
    return name, *(f"{count:.1f}" if count else "" for count in cycles)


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
        call(["vela", path, "--accelerator-config", npu, "--output-dir", folder])
        compiled = decode(next(Path(folder).glob("*.tflite")).read_bytes(), "Vela's file")
    return str(sum(operator.kind != "ethos-u" for operator in compiled.operators))


def in_micro_db(zoo, name, path):
    """LiteRT Micro's worst output against that of LiteRT's reference kernels."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    judge, micro = zoo.module("judge_litert"), Interpreter.from_file(str(path), arena_size=2**26)
    model = judge.Model(path, judge.OpResolverType.BUILTIN_REF)
    feed, ratios = model.feed(next(zoo.module("zoo").samples(name, "eval"))), [0]
    model.interpreter.set_tensor(model.input["index"], feed)
    model.interpreter.invoke()
    micro.set_input(feed, 0)
    micro.invoke()
    for place, output in enumerate(model.outputs):
        y = model.interpreter.get_tensor(output["index"]).astype(float)
        ratios.append(np.sum((y - micro.get_output(place)) ** 2) / np.sum((y - output["quantization"][1]) ** 2 + 1e-30))
    return f"{-10 * np.log10(max(ratios)):.0f} dB" if max(ratios) else "equal"


def npu_row(zoo, name, target):
    path = written(zoo, name, target)
    peak = f"{peak_bytes(decode(path.read_bytes(), path.name)) / 1e3:.0f}"
    return name, *(left_to_the_cpu(path, npu) for npu in NPUS), in_micro_db(zoo, name, path), peak


def main():
    parser = command_line(__doc__, [])
    parser.add_argument("--limit", type=int, help="score on the first so many images")
    parser.add_argument("--target", choices=("litert", "acl", "ethos-u"), help="quantkit chooses unless given")
    parser.add_argument("--cycles", action="store_true")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--npus", action="store_true")
    parser.add_argument("--arm-nn", action="store_true")
    parser.add_argument("--onnx", action="store_true")
    arguments = parser.parse_args()
    with open_zoo(arguments) as zoo:
        names = arguments.names or zoo.names()
        header = "Model", "Target", "LiteRT, dB", "Best peer, dB", "ACL, dB", "Task", "In int8, %", "Float operators"
        rows = [accuracy_row(zoo, name, arguments) for name in names]
        print_table("In LiteRT", (*header, "Size, % of float", "Speed"), rows)
        if arguments.cycles:
            rows = [cycles_row(zoo, name, arguments.target) for name in names]
            print_table("Millions of cycles on a Cortex-A76", ("Model", "quantkit", "`litert-dynamic`", "Float"), rows)
        if arguments.npus:
            header = "Model", "Left to the CPU, U85", "U55", "LiteRT Micro against LiteRT", "Peak of activations, kB"
            print_table("On Ethos-U", header, [npu_row(zoo, name, arguments.target) for name in names])
        if arguments.arm_nn:
            files = {name: written(zoo, name, "acl", "--io-type", "int8") for name in names}
            rows = [(name, against_arm_nn(zoo, name, path)) for name, path in files.items()]
            print_table("In Arm NN", ("Model", "Against the engine"), rows)
        if arguments.onnx:
            header = "Model", "SQNR, dB", "Top-1", "Nodes that ACL refuses"
            print_table("As .onnx", header, [onnx_row(zoo, name, arguments.limit) for name in names])


if __name__ == "__main__":
    main()
