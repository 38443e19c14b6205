"""The GPU path against the two-thread CPU engine, on the same machine and the same batch.

    python benchmarks/gpu.py resnet18.int8.onnx mobilenetv2.int8.onnx

Both times are for whole calls of Engine.run, from a float32 array to the outputs, so the GPU's includes quantizing on
the host and both transfers. The two engines take turns, and their outputs must be equal.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np

from quantkit import Engine


def seconds(engine, feed):
    start = time.perf_counter()
    engine.run(None, feed)
    return time.perf_counter() - start


def measure(path, arguments):
    cpu, gpu = Engine(path, threads=2), Engine(path, threads=arguments.host_threads, device="gpu")
    (info,) = cpu.get_inputs()
    shape = [arguments.batch, *(size if isinstance(size, int) else 224 for size in info.shape[1:])]
    feed = {info.name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    for expected, actual in zip(cpu.run(None, feed), gpu.run(None, feed), strict=True):
        np.testing.assert_array_equal(actual, expected)
    cpu_times, gpu_times = [], []
    for _ in range(arguments.rounds):
        cpu_times.append(seconds(cpu, feed))
        gpu_times += [seconds(gpu, feed) for _ in range(20)]
    return gpu.adapter, statistics.median(cpu_times), statistics.median(gpu_times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="quantized models with one input and a free batch")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7, help="each times the CPU once and the GPU twenty times")
    parser.add_argument("--host-threads", type=int, default=os.cpu_count(), help="threads that feed the GPU")
    arguments = parser.parse_args()
    print("| Model | CPU, 2 threads, ms | GPU, ms | Ratio |\n|---|---|---|---|")
    for path in arguments.models:
        adapter, cpu, gpu = measure(path, arguments)
        print(f"| {path.stem} | {cpu * 1e3:.1f} | {gpu * 1e3:.2f} | {cpu / gpu:.1f}x |", flush=True)
    print(f"\nBatch {arguments.batch}, medians, {arguments.host_threads} host threads. Adapter: {adapter}.")


if __name__ == "__main__":
    main()
