"""Times the engine beside ONNX Runtime, OpenVINO and LiteRT, in turns within one run, and prints Markdown tables.

    python benchmarks/engine.py ZOO [--cpu avx2] [--tables peers threads start_up] [--models resnet18 ...]

ZOO has NAME/model.onnx and NAME/eval/*.npy, as zoo.py lays them out, and quantkit's file as NAME/int8.onnx. Beside
it lies an int8 file for each other runtime: onnxruntime.onnx, openvino.onnx and int8.tflite. A missing one is
left out. `--cpu avx2` also holds OpenVINO to AVX2, but not the other two.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from engine_timing import medians, print_table

import quantkit

CLASSIFIERS = ("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0")
FIRST_RESULT = """
import sys, time, numpy, quantkit
engine, x = quantkit.Engine, numpy.load(sys.argv[2])
start = time.process_time()
engine = engine(sys.argv[1], cpu=sys.argv[3] or None)
engine.run(None, {engine.get_inputs()[0].name: x})
print(time.process_time() - start)
"""


@dataclass(frozen=True)
class Models:
    zoo: Path
    cpu: str | None
    chosen: list[str] | None

    def names(self):
        return self.chosen or sorted(path.parent.name for path in self.zoo.glob("*/int8.onnx"))

    def samples(self, name, count=1):
        return np.concatenate([np.load(path) for path in sorted((self.zoo / name / "eval").glob("*.npy"))[:count]])

    def engine(self, name, x, threads=1):
        return bound(quantkit.Engine(self.zoo / name / "int8.onnx", threads, cpu=self.cpu), x)

    def contenders(self, name, x):
        """The engine and each peer that has a file for this model, on one thread."""
        runs = {"engine": self.engine(name, x), "float": onnx_runtime(self.zoo / name / "model.onnx", x)}
        for peer, (file, runtime) in PEERS.items():
            if (path := self.zoo / name / file).exists() and (run := runtime(path, x)):
                runs[peer] = run
        return runs


def bound(session, x):
    return partial(session.run, None, {session.get_inputs()[0].name: x})


def onnx_runtime(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return bound(onnxruntime.InferenceSession(path, options), x)


def openvino(path, x):
    import openvino as ov

    model = ov.Core().read_model(path)
    model.reshape(list(x.shape))
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return partial(ov.compile_model(model, "CPU", settings).create_infer_request().infer, [x], share_inputs=True)


def litert(path, x):
    """With XNNPACK, its default. Its files take channels last, in the one shape that they were converted for."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (source,), results = interpreter.get_input_details(), interpreter.get_output_details()
    x = x if x.shape == tuple(source["shape"]) else np.ascontiguousarray(x.transpose(0, 2, 3, 1))

    def run():
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(result["index"]) for result in results]

    return run if x.shape == tuple(source["shape"]) else None


PEERS = {
    "ONNX Runtime": ("onnxruntime.onnx", onnx_runtime),
    "OpenVINO": ("openvino.onnx", openvino),
    "LiteRT": ("int8.tflite", litert),
}


def peers(models):
    rows, ratios = [], []
    for name in models.names():
        ms = medians(models.contenders(name, models.samples(name)))
        ratios.append([ms["float"] / ms["engine"], min(ms[peer] for peer in PEERS if peer in ms) / ms["engine"]])
        times = (f"{ms[who]:.3g}" if who in ms else "" for who in ("engine", "float", *PEERS))
        rows.append([name, *times, *(f"{x:.2f}x" for x in ratios[-1])])
    rows.append(["Geometric mean", *[""] * 5, *(f"{geometric_mean(x):.2f}x" for x in zip(*ratios, strict=True))])
    header = ["Model", "engine", "float", *PEERS, "vs float", "vs fastest int8"]
    print_table("Batch 1, ms, one thread", header, rows)


def threads(models):
    rows = []
    for name in CLASSIFIERS:
        rows.append([name])
        for batch in (1, 16):
            runs = {count: models.engine(name, models.samples(name, batch), count) for count in (1, 2)}
            ms = medians(runs, time.perf_counter)
            rows[-1] += [f"{ms[1]:.3g}", f"{ms[2]:.3g}", f"{ms[1] / ms[2]:.2f}x"]
    header = [f"batch {batch}, {what}" for batch in (1, 16) for what in ("1 thread", "2 threads", "gain")]
    print_table("Threads, ms", ["Model", *header], rows)


def start_up(models):
    rows = []
    for name in CLASSIFIERS:
        sample = min((models.zoo / name / "eval").glob("*.npy"))
        command = [sys.executable, "-c", FIRST_RESULT, models.zoo / name / "int8.onnx", sample, models.cpu or ""]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"QUANTKIT_CACHE": cache}
            first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
        rows.append([name, f"{first:.2f}", f"{np.median(later):.2f}"])
    print_table("From loading the model to the first result, s", ["Model", "first run ever", "later runs"], rows)


TABLES = {table.__name__: table for table in (peers, threads, start_up)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--cpu", help="an instruction set to force")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", help="the models of the peers table; all unless given")
    given = parser.parse_args()
    if given.cpu == "avx2":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    for table in given.tables:
        TABLES[table](Models(given.zoo, given.cpu, given.models))


if __name__ == "__main__":
    main()
