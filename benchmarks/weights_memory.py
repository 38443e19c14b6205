"""The memory that the engine holds for a weights-only model, in each mode, beside the float model's weights.

    python benchmarks/weights_memory.py FLOAT.onnx WEIGHTS_ONLY.onnx ...

Each figure comes from a new process on Linux: its resident set after loading and one run, less that before loading.
So it counts all that is kept: the graph, ONNX Runtime's sessions and their copies too. Before both readings, the C
library gives freed pages back, and before the first a small model has run, so that the libraries' code is in memory.
The column for arrays counts only the engine's own, which are the weights, scales and biases.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import time
from pathlib import Path
from types import FunctionType, ModuleType

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnx

import quantkit

SAMPLE = Path(__file__).parents[1] / "calibration/digits.onnx"


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def array_bytes(root):
    """The bytes behind every numpy array that can be reached from an object, each counted once."""
    seen, pending, buffers = set(), [root], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            while isinstance(item.base, np.ndarray):
                item = item.base
            buffers[item.ctypes.data] = item.nbytes
        pending += gc.get_referents(item)
    return sum(buffers.values())


def started(path, memory):
    """The engine and a function that runs it, which has run once."""
    engine = quantkit.Engine(path, threads=1, memory=memory)
    (info,) = engine.get_inputs()
    shape = [1, *(size if isinstance(size, int) else 224 for size in info.shape[1:])]

    def run():
        engine.run(None, {info.name: np.random.default_rng(0).standard_normal(shape, np.float32)})

    run()
    return engine, run


def measure(path, memory):
    started(SAMPLE, memory)
    np.ones((512, 4096), np.float32) @ np.ones((4096, 512), np.float32)
    before = resident_bytes()
    engine, run = started(path, memory)
    held, times = resident_bytes() - before, []
    for _ in range(9):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return held, array_bytes(engine), float(np.median(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("float_model", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    initializers = onnx.load(arguments.float_model).graph.initializer
    float_bytes = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in initializers)
    print("| Model | Memory mode | Resident | Arrays | One thread, ms |\n|---|---|---|---|---|")
    runs = [(arguments.float_model, "normal"), *((path, m) for path in arguments.models for m in ("normal", "low"))]
    for path, memory in runs:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            held, arrays, seconds = process.apply(measure, (path, memory))
        sizes = " | ".join(f"{size / 1e6:.1f} MB, {size / float_bytes:.0%}" for size in (held, arrays))
        print(f"| {path.name} | {memory} | {sizes} | {seconds * 1e3:.1f} |", flush=True)
    print(f"\nShares are of the float weights, {float_bytes / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
