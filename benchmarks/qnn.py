"""Scores the files of --target qnn on the simulator of Qualcomm's NPU, and prints a Markdown table.

    python benchmarks/qnn.py [NAME ...] [--shared ../shared] [--limit N] [--activations TYPE]

It needs `pip install onnxruntime-qnn`. The simulator says nothing about speed.
"""

import json
import math
import subprocess
import sys

import onnx
from engine_timing import print_table
from zoo_bench import CLASSIFIERS, command_line, open_zoo


def wide_shares(path):
    """How many of a file's activations have 16 bits, and their share of all activations' values."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type for value in graph.value_info}
    tensors = [types[node.output[0]] for node in graph.node if node.op_type == "QuantizeLinear"]
    sizes = [(math.prod(d.dim_value for d in t.shape.dim), t.elem_type == onnx.TensorProto.UINT16) for t in tensors]
    wide = [size for size, is_wide in sizes if is_wide]
    return f"{len(wide)} of {len(sizes)}", f"{100 * sum(wide) / sum(size for size, _ in sizes):.0f}"


def peer_db(zoo, name, peer):
    rows = map(json.loads, (zoo.shared / "baselines-devices.jsonl").read_text().splitlines())
    return next((f"{row['sqnr_db']:.1f}" for row in rows if (row["model"], row["peer"]) == (name, peer)), "")


def table_row(zoo, name, limit, options):
    path = zoo.quantized(name, "qnn", "--target", "qnn", *options)
    command = [sys.executable, zoo.shared / "judge_qnn.py", name, path, "--limit", str(limit)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    row = json.loads(next(line for line in printed.splitlines() if line.startswith('{"model"')))
    task = ", ".join(f"`{key}` {row[key]:.1f}" for key in ("flips", "ap", "kept", "miou") if key in row)
    peers = (peer_db(zoo, name, peer) for peer in ("ort-qnn", "ort-qnn-16"))
    return name, f"{row['sqnr_db']:.1f}", *peers, task, *wide_shares(path), ", ".join(row["on_cpu"]) or "nothing"


def main():
    parser = command_line(__doc__, [*CLASSIFIERS, "yolov8n", "deit_tiny"])
    parser.add_argument("--limit", type=int, default=48, help="score on so many images")
    parser.add_argument("--activations", choices=["uint8", "uint16"])
    arguments = parser.parse_args()
    options = ("--activations", arguments.activations) if arguments.activations else ()
    header = "Model", "SQNR, dB", "`ort-qnn`", "`ort-qnn-16`", "Task", "16-bit tensors", "Their values, %", "On the CPU"
    with open_zoo(arguments) as zoo:
        rows = [table_row(zoo, name, arguments.limit, options) for name in arguments.names]
    print_table("On the simulator", header, rows)


if __name__ == "__main__":
    main()
