"""Times the engine beside ONNX Runtime and OpenVINO, in turns within one run, and prints Markdown tables.

    python benchmarks/engine.py ZOO OURS PEERS [--cpu avx2] [--tables classifiers threads ...]

ZOO has NAME/model.onnx and NAME/eval/*.npy, OURS has NAME.portable.onnx, and PEERS has NAME.ort-u8u8.onnx,
NAME.ort-7bit.onnx and NAME.nncf-default.onnx. `--cpu avx2` also holds OpenVINO to AVX2, but not ONNX Runtime.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from engine_layers import layer_table, multiply_peak
from engine_timing import medians, print_table

import quantkit

CLASSIFIERS = ("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0")
FIRST_RESULT = """
import sys, time, numpy, quantkit
engine, x = quantkit.Engine, numpy.load(sys.argv[2])
start = time.perf_counter()
engine = engine(sys.argv[1], cpu=sys.argv[3] or None)
engine.run(None, {engine.get_inputs()[0].name: x})
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Models:
    zoo: Path
    ours: Path
    peers: Path
    cpu: str | None

    def names(self):
        return sorted(path.name.removesuffix(".portable.onnx") for path in self.ours.glob("*.portable.onnx"))

    def samples(self, name, count=1):
        return np.concatenate([np.load(path) for path in sorted((self.zoo / name / "eval").glob("*.npy"))[:count]])

    def engine(self, name, x, threads=1):
        return bound(quantkit.Engine(self.ours / f"{name}.portable.onnx", threads, cpu=self.cpu), x)

    def contenders(self, name, x):
        """The engine and each peer that has a file for this model, on one thread."""
        runs = {"engine": self.engine(name, x), "float": onnx_runtime(self.zoo / name / "model.onnx", x)}
        for peer, runtime in (("ort-u8u8", onnx_runtime), ("ort-7bit", onnx_runtime), ("nncf-default", openvino)):
            if (path := self.peers / f"{name}.{peer}.onnx").exists():
                runs[peer] = runtime(path, x)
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


def against_peers(title, models, cases):
    """`cases` maps a row's label to a model's name and input."""
    rows, ratios = [], []
    for label, (name, x) in cases.items():
        ms = medians(models.contenders(name, x))
        best = min(time for peer, time in ms.items() if peer not in ("engine", "float"))
        ratios.append([time / ms["engine"] for time in (ms["float"], ms["ort-u8u8"], ms["nncf-default"], best)])
        times = (ms.get(peer) for peer in ("engine", "float", "ort-u8u8", "ort-7bit", "nncf-default"))
        rows.append([label, *(f"{time:.3g}" if time else "" for time in times), *(f"{x:.2f}x" for x in ratios[-1])])
    rows.append(["geometric mean", *[""] * 5, *(f"{geometric_mean(x):.2f}x" for x in zip(*ratios, strict=True))])
    runtimes = ["engine", "ORT float", "ORT `ort-u8u8`", "ORT `ort-7bit`", "OpenVINO `nncf-default`"]
    gains = ["vs float", "vs `ort-u8u8`", "vs OpenVINO", "vs fastest int8"]
    print_table(f"{title}, ms, one thread", ["Model", *runtimes, *gains], rows)


def classifiers(models):
    against_peers("Classifiers, batch 1", models, {name: (name, models.samples(name)) for name in CLASSIFIERS})


def other_models(models):
    names = [name for name in models.names() if name not in CLASSIFIERS]
    against_peers("Other models, batch 1", models, {name: (name, models.samples(name)) for name in names})


def large_inputs(models):
    cases = {f"{name}, batch 32": (name, models.samples(name, 32)) for name in CLASSIFIERS}
    page = models.samples("ppocr_det")
    cases["ppocr_det, 1088x1920"] = "ppocr_det", np.ascontiguousarray(np.tile(page, (1, 1, 8, 8))[..., :1088, :1920])
    against_peers("Large inputs", models, cases)


def threads(models):
    rows = []
    for name in CLASSIFIERS:
        rows.append([name])
        for batch in (1, 16):
            ms = medians({count: models.engine(name, models.samples(name, batch), count) for count in (1, 2)})
            rows[-1] += [f"{ms[1]:.3g}", f"{ms[2]:.3g}", f"{ms[1] / ms[2]:.2f}x"]
    header = [f"batch {batch}, {what}" for batch in (1, 16) for what in ("1 thread", "2 threads", "gain")]
    print_table("Threads, ms", ["Model", *header], rows)


def start_up(models):
    rows = []
    for name in CLASSIFIERS:
        sample = min((models.zoo / name / "eval").glob("*.npy"))
        command = [sys.executable, "-c", FIRST_RESULT, models.ours / f"{name}.portable.onnx", sample, models.cpu or ""]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"QUANTKIT_CACHE": cache}
            first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
        rows.append([name, f"{first:.2f}", f"{np.median(later):.2f}"])
    print_table("From loading the model to the first result, s", ["Model", "first run ever", "later runs"], rows)


def peak(models):
    instruction, most = multiply_peak(models.cpu)
    rows = []
    for name in CLASSIFIERS:
        engine = quantkit.Engine(models.ours / f"{name}.portable.onnx", 1, cpu=models.cpu)
        macs = sum(layer.macs for layer in engine.inspect().layers)
        rate = macs / medians({name: bound(engine, models.samples(name))})[name] / 1e6
        rows.append([name, f"{rate:.0f}", f"{rate / most:.0%}"])
    title = f"Whole models against the multiply peak of one core, {most:.0f} GMAC/s with {instruction}"
    print_table(title, ["Model", "GMAC/s, counted as direct convolution", "Share of the peak"], rows)


def layers(models):
    layer_table(models.cpu)


TABLES = {table.__name__: table for table in (classifiers, other_models, large_inputs, threads, start_up, peak, layers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for folder in ("zoo", "ours", "peers"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--cpu", help="an instruction set to force")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    given = parser.parse_args()
    if given.cpu == "avx2":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    for table in given.tables:
        TABLES[table](Models(given.zoo, given.ours, given.peers, given.cpu))


if __name__ == "__main__":
    main()
