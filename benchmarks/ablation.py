"""Leaves out one step of the quantizer at a time, or halves and doubles one constant, and prints what the SQNR does.

    python benchmarks/ablation.py [NAME[.tflite|.qnn] ...] [--steps fits ...] [--constants MARGIN ...] [--orders 3]

It uses calibration images only. In each of several orders, the first half of them makes the file and the rest score it.
A step earns its place if, on some model, it gains more than the spread: the standard deviation that the order alone
gives the SQNR on the same images.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import mean, stdev
from unittest.mock import patch

import numpy as np
from engine_timing import print_table
from zoo_bench import command_line, open_zoo

from quantkit.data.dataset import Batch
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.upgrades import Kind
from quantkit.quantization import tuning
from quantkit.quantization.calibration import calibrate
from quantkit.quantization.checks.candidate import unless_overfitted
from quantkit.quantization.checks.checker import Checker
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.job import Job
from quantkit.quantization.opening import open_samples
from quantkit.quantization.placement.placed import place_model
from quantkit.quantization.planning import Planner
from quantkit.quantization.sensitivity.model import measure
from quantkit.quantization.sources.source import open_source
from quantkit.quantization.upgrades.choosing import first_plan
from quantkit.quantization.weights.sequential import round_weights
from quantkit.targets.registry import choose_target

MODELS = ("mobilenetv3_small.tflite", "mobilenetv2", "yunet", "selfie_seg.tflite", "face_landmark")
# Fields of `Effort` and constants of tuning.py, each of which switches a step off when it is zero.
STEPS = (
    *("trims_outliers", "probes", "COHERENT_SHARE", "FLAT_SHARE", "LEAK", "QUIET"),
    *("headroom", "QUIET_ROOM", "SPARE_MARGIN", "trims_flat_ends", "equalizing_rounds", "stretches_gates"),
    *("fits", "trusted_samples", "refits", "feeds_errors_on", "corrects_bias", "follows_clamps", "spares_logits"),
    *(kind.name for kind in Kind),
)
# What calibration and the measuring of sensitivity depend on. For the others, those steps are not repeated.
OF_CALIBRATION = {"trims_outliers", "fits"}
EARLY = OF_CALIBRATION | {"probes", "COHERENT_SHARE", "FLAT_SHARE", "MOST_FLAT", "LEAK", "QUIET"}
MOST_SAMPLES = 64


class Study:
    """One model with one order of its samples."""

    def __init__(self, folder, ending, order, effort, split=0):
        paths = sorted((folder / "calib").iterdir())
        half = min(len(paths) // 2, MOST_SAMPLES)
        random.Random(split).shuffle(paths)
        making, scoring = paths[:half], paths[half : 2 * half]
        random.Random(order).shuffle(making)
        self.options = QuantizationOptions(target="qnn" if ending == "qnn" else "portable", effort=effort)
        target = choose_target(self.options, f"file.{ending}", stated=ending == "qnn")
        source = open_source(folder / "model.onnx", list(map(np.load, making)), DataOptions(), self.options, target)
        self.open = lambda: open_samples(source, None, target, self.options, EvaluationOptions(), None)
        self.place = lambda opened: place_model(source.model, opened.normalized, target, self.options, opened.shapes)
        self.scoring = [Batch({source.model.graph.inputs[0].name: np.load(path)}, (path.name,), 1) for path in scoring]
        self.measured = None

    def sqnr_db(self, **changes):
        """The first file's, with these steps left out or constants multiplied. No search mends the damage."""
        effort = EFFORTS[self.options.effort]
        effort = replace(effort, upgrades=tuple(kind for kind in Kind if kind.name not in changes))
        effort = replace(effort, **{name: 0 for name in changes if name.islower()})
        with ExitStack() as stack:
            for name in changes.keys() & vars(tuning).keys():
                stack.enter_context(patch.object(tuning, name, getattr(tuning, name) * changes[name]))
            job = Job(self.options, effort, stack.enter_context(ThreadPoolExecutor(1)), lambda *_: None)
            first, early = self.measured, changes.keys() & EARLY
            opened, calibration = first[:2] if first and not early & OF_CALIBRATION else self._calibrate(job)
            sensitivity = first[2] if first and not early else measure(calibration, opened.scorer.parts, job)
            self.measured = first or (opened, calibration, sensitivity)
            checker = Checker(calibration.placed.model, opened.scorer, calibration.samples, job)
            rounded = round_weights(first_plan(Planner(calibration, sensitivity, job)), calibration, job)
            _, written = unless_overfitted(rounded, calibration, checker, opened.shapes)
            return checker.evaluate(written, self.scoring).sqnr_db

    def _calibrate(self, job):
        opened = self.open()
        return opened, calibrate(self.place(opened), opened, None, CalibrationOptions(), job)


def column(zoo, model, changes, arguments):
    name, _, ending = model.partition(".")
    usual, differences = [], []
    for order in range(arguments.orders):
        study = Study(zoo.folder(name), ending or "onnx", order, arguments.effort)
        usual.append(study.sqnr_db())
        differences.append([study.sqnr_db(**{name: times}) - usual[-1] for name, times in changes])
    cells = [f"{mean(usual):.1f}", f"{stdev(usual):.2f}", *(f"{each:+.2f}" for each in np.mean(differences, axis=0))]
    print(model, *cells, flush=True)
    return cells


def main():
    parser = command_line(__doc__, MODELS)
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--constants", nargs="*", choices=[name for name in vars(tuning) if name.isupper()], default=())
    parser.add_argument("--orders", type=int, default=3, help="two or more")
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    arguments = parser.parse_args()
    changes = [
        *((step, 0) for step in arguments.steps),
        *((c, times) for c in arguments.constants for times in (0.5, 2)),
    ]
    with open_zoo(arguments) as zoo:
        columns = [column(zoo, model, changes, arguments) for model in arguments.names]
    labels = ["SQNR", "spread", *(f"`{name}` x {times}" if times else f"without `{name}`" for name, times in changes)]
    print_table(
        "The worst output's SQNR and its changes, dB", ["", *arguments.names], list(zip(labels, *columns, strict=True))
    )


if __name__ == "__main__":
    main()
