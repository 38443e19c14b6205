"""Compiles ready-made files, links them with `cc`, holds them to the engine and times them. Prints Markdown tables.

    python benchmarks/compiled.py ZOO [--files int8.onnx int8.tflite] [--models resnet18 ...] [--cpu avx2]

ZOO has NAME/model.onnx and NAME/eval/*.npy, as zoo.py lays them out, and each of the files beside the model. A missing
one is left out. The object, the engine and the float model in ONNX Runtime take turns on one thread. The first call is
timed in new processes against the best later call there, without and with the time that the system takes to supply the
pages of the arena and the buffers.
"""

import argparse
import ctypes
import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from engine_timing import medians, print_table

import quantkit
from quantkit.engine.compiler.check_values import check_input

HEADER = (
    "Model",
    "ms",
    "Against float",
    "Against the engine",
    "First call",
    "With fresh memory",
    "Object, MB",
    "Of the file",
    "Arena, MB",
)
FIRST_CALLS = 3


def float_run(folder, sample):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: sample})


def object_run(compiled, x):
    """A call of the object on this input, and the arrays that it fills."""
    library = compiled.object_file.with_suffix(".so")
    subprocess.run(["cc", "-shared", compiled.object_file, "-o", library], check=True)
    outputs = [np.empty(port.shape, port.dtype) for port in compiled.outputs]
    arrays = np.empty(compiled.arena_bytes, np.uint8), x, *outputs
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
    return partial(ctypes.CDLL(str(library)).net_run, *pointers), outputs


def first_call(compiled):
    """Its time over that of a later call, without and with that of getting fresh memory."""
    program, times = compiled.object_file.with_suffix(""), []
    sources = compiled.check_program, compiled.object_file
    subprocess.run(["cc", "-O1", "-DTIMED_MILLISECONDS=20", *sources, "-o", program], check=True)
    for _ in range(FIRST_CALLS):
        printed = subprocess.run([program], check=True, capture_output=True, text=True).stdout
        times.append([float(ms) for ms in re.findall(r"([\d.]+) ms", printed)])
    first, later, allocating = np.min(times, 0)
    return first / later, (first + allocating) / later


def measured(path, cpu, work):
    """The figures of one row."""
    sample, engine = np.load(min((path.parent / "eval").glob("*.npy"))), quantkit.Engine(path, threads=1, cpu=cpu)
    (info,) = engine.get_inputs()
    shapes = {info.name: sample.shape} if path.suffix == ".onnx" else None
    compiled = quantkit.compile(path, work / "net.o", cpu=cpu, shapes=shapes, check_program=True)
    (port,) = compiled.inputs
    # A .tflite file may hold the image with its channels last, or as levels.
    alike = (x for x in (sample, np.moveaxis(sample, 1, -1)) if (x.shape, x.dtype) == (port.shape, port.dtype))
    x = np.ascontiguousarray(next(alike, check_input(port.shape, port.dtype)))
    run, outputs = object_run(compiled, x)
    runs = {"object": run, "engine": partial(engine.run, None, {info.name: x}), "float": float_run(path.parent, sample)}
    assert run() == 0
    for actual, expected in zip(outputs, runs["engine"](), strict=True):
        np.testing.assert_array_equal(actual, expected, str(path), strict=True)
    ms, size = medians(runs), compiled.object_bytes
    speeds = ms["float"] / ms["object"], ms["engine"] / ms["object"]
    return (
        ms["object"],
        *speeds,
        *first_call(compiled),
        size / 1e6,
        size / path.stat().st_size,
        compiled.arena_bytes / 1e6,
    )


def rows(paths, cpu):
    formats, table = ("{:.3g}", "{:.2f}x", "{:.2f}x", "{:.2f}x", "{:.2f}x", "{:.2f}", "{:.2f}x", "{:.2f}"), []
    for path in paths:
        with tempfile.TemporaryDirectory() as work:
            table.append(measured(path, cpu, Path(work)))
        yield [path.parent.name, *map(str.format, formats, table[-1])]
    means = zip(formats, map(geometric_mean, zip(*table, strict=True)), strict=True)
    yield ["Geometric mean", *(form.format(mean) if form.endswith("x") else "" for form, mean in means)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--files", nargs="+", default=["int8.onnx"])
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--cpu")
    given = parser.parse_args()
    for name in given.files:
        paths = [
            path for path in sorted(given.zoo.glob(f"*/{name}")) if path.parent.name in (given.models or path.parts)
        ]
        if not paths:
            parser.error(f"{given.zoo} has no NAME/{name}.")
        print_table(name, HEADER, rows(paths, given.cpu))


if __name__ == "__main__":
    main()
