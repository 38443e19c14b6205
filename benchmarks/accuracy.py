"""Scores quantkit's files with the zoo's judge, beside the best peer, and prints Markdown tables.

    python benchmarks/accuracy.py [NAME ...] [--shared ../shared] [--tables default fast ...] [--limit N]

The best peer's SQNR is the one recorded in baselines.jsonl, on all evaluation images, so `--limit` spoils that
comparison. Speeds are measured here, in turns, on one thread. The table `openvino` needs that package.
"""

import sys
from types import SimpleNamespace

from engine_timing import print_table
from zoo_bench import CLASSIFIERS, Elsewhere, command_line, open_zoo

# The options of each file, and its samples.
FILES = {
    "portable": ((), "calib"),
    "fast": (("--effort", "fast"), "calib"),
    "max": (("--effort", "max"), "calib"),
    "per-tensor": (("--no-per-channel",), "calib"),
    "w8": (("--weights-only",), None),
    "w8-data": (("--weights-only",), "calib"),
    "w4-data": (("--weights-only", "--weight-bits", "4"), "calib"),
}


def in_openvino(path):
    import openvino

    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs = [SimpleNamespace(name=port.any_name) for port in compiled.inputs]

    def run(names, feed):
        results = compiled(feed)
        return [results[port] for port in names or compiled.outputs]

    return SimpleNamespace(get_inputs=lambda: inputs, run=run)


def measure(zoo, name, labels, limit):
    """The judge's row for each label."""
    made = dict.fromkeys("portable" if label == "openvino" else label for label in labels)
    files = {label: zoo.quantized(name, label, *FILES[label][0], data=FILES[label][1]) for label in made}
    if "openvino" in labels:
        files["openvino"] = Elsewhere(files["portable"], in_openvino)
    rows = zoo.judged(name, files, limit)
    baselines = zoo.baselines(name)
    rows["best peer"] = max(baselines.values(), key=lambda row: row["sqnr_db"], default={})
    return rows


def figure(label, key, form="{:.1f}"):
    return lambda rows: form.format(rows[label][key]) if key in rows[label] else ""


def difference(label, other, key="sqnr_db", other_key=None):
    return lambda rows: f"{rows[label][key] - rows[other][other_key or key]:+.1f}" if rows[other] else ""


def accuracy(label, heading):
    return {f"{heading}, dB": figure(label, "sqnr_db"), f"{heading}, top-1": figure(label, "top1")}


def task(label):
    def cell(rows):
        row = rows[label]
        if "top1" in row:
            return f"top-1 {row['top1']:.1f} of {row['float_top1']:.1f}"
        return ", ".join(f"`{key}` {row[key]:.1f}" for key in ("ap", "kept", "miou", "lines") if key in row)

    return cell


def against_default(label, heading):
    return {
        f"{heading}, dB": figure(label, "sqnr_db"),
        "Over the default, dB": difference(label, "portable"),
        "Speed vs float": figure(label, "speedup", "{:.2f}x"),
    }


DEFAULT_COLUMNS = {
    "SQNR, dB": figure("portable", "sqnr_db"),
    "Best peer, dB": figure("best peer", "sqnr_db"),
    "By": figure("best peer", "peer", "`{}`"),
    "Gain, dB": difference("portable", "best peer"),
    "Task": task("portable"),
    "In int8, %": figure("portable", "int8_macs"),
    "Speed vs float": figure("portable", "speedup", "{:.2f}x"),
    "MB": figure("portable", "mb", "{:.2f}"),
}
# Each table's title, its models (None for all), the files that it needs, and its columns.
TABLES = {
    "default": ("Default options, in ONNX Runtime", None, ("portable",), DEFAULT_COLUMNS),
    "per-tensor": (
        "Per-tensor weights",
        ("resnet18", "mobilenetv2"),
        ("per-tensor",),
        {
            **accuracy("per-tensor", "Per tensor"),
            "Against float top-1": difference("per-tensor", "per-tensor", "top1", "float_top1"),
        },
    ),
    "fast": ("`--effort fast`", None, ("portable", "fast"), against_default("fast", "Fast")),
    "max": ("`--effort max`", None, ("portable", "max"), against_default("max", "Max")),
    "weights": (
        "Weights only",
        CLASSIFIERS,
        ("w8", "w8-data", "w4-data"),
        {
            "int8, MB": figure("w8", "mb", "{:.2f}"),
            **accuracy("w8", "No data"),
            **accuracy("w8-data", "With data"),
            "int4, MB": figure("w4-data", "mb", "{:.2f}"),
            **accuracy("w4-data", "int4"),
        },
    ),
    "openvino": (
        "The default files in OpenVINO",
        CLASSIFIERS,
        ("portable", "openvino"),
        {**accuracy("openvino", "OpenVINO"), "Over ONNX Runtime, dB": difference("openvino", "portable")},
    ),
}


def main():
    parser = command_line(__doc__, [])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--limit", type=int, help="score on this many images only")
    arguments = parser.parse_args()
    with open_zoo(arguments) as zoo:
        tables = [TABLES[table] for table in arguments.tables]
        tables = [(title, arguments.names or names or zoo.names(), *rest) for title, names, *rest in tables]
        results = {}
        for name in dict.fromkeys(name for _, names, _, _ in tables for name in names):
            labels = [label for _, names, needed, _ in tables if name in names for label in needed]
            results[name] = measure(zoo, name, labels, arguments.limit)
            print(name, {label: row.get("sqnr_db") for label, row in results[name].items()}, file=sys.stderr)
    for title, names, _, columns in tables:
        rows = [[name, *(cell(results[name]) for cell in columns.values())] for name in names]
        print_table(title, ["Model", *columns], rows)


if __name__ == "__main__":
    main()
