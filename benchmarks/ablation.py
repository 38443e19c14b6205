"""Leaves one step out of the default effort at a time, and prints what the output SQNR loses.

python benchmarks/ablation.py [NAME ...] [--shared ../shared] [--steps fits ...] [--limit 256]
"""

from dataclasses import replace
from unittest.mock import patch

from engine_timing import print_table
from zoo_bench import command_line, open_zoo

import quantkit
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.mixed_precision import self_check

MODELS = ("mobilenetv2", "mobilenetv3_small", "yunet", "selfie_seg")
# Each field of `Effort` that switches a step off when it is zero.
STEPS = {
    "trims_outliers": "trimming outliers",
    "headroom": "headroom beyond the extremes seen",
    "trims_flat_ends": "trimming where the activation is flat",
    "probes": "measured sensitivity, and the float layers that need it",
    "equalizing_rounds": "equalization",
    "precise_share": "8-bit weights for a few layers",
    "float_share": "a few layers in float",
    "refits": "the least-squares refit",
    "feeds_errors_on": "error feedback in rounding",
    "corrects_bias": "bias correction",
    "fits": "all fitting on samples",
}


def measure(zoo, name, steps, limit):
    """The SQNR with each group of steps left out. A step that the model does not use costs no second judging."""
    folder, files, by_content = zoo.folder(name), {}, {}
    for label, fields in {"nothing": [], **{step: [step] for step in steps}, "everything": STEPS}.items():
        path = zoo.file(name, f"without-{label}")
        effort = replace(EFFORTS["default"], **dict.fromkeys(fields, 0))
        # The self-check would mend the very damage that is to be shown.
        with patch.dict(EFFORTS, default=effort), patch.object(self_check, "_is_suspect", lambda _: False):
            quantkit.quantize(folder / "model.onnx", folder / "calib", path)
        files[label] = by_content.setdefault(path.read_bytes(), path)
    rows = zoo.judged(name, {path: path for path in files.values()}, limit)
    return {label: rows[path]["sqnr_db"] for label, path in files.items()}


def main():
    parser = command_line(__doc__, MODELS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--limit", type=int, default=256, help="score on at most this many images")
    arguments = parser.parse_args()
    with open_zoo(arguments) as zoo:
        results = [measure(zoo, name, arguments.steps, arguments.limit) for name in arguments.names]
    rows = [["nothing", *(f"{sqnr['nothing']:.1f}" for sqnr in results)]]
    for step in (*arguments.steps, "everything"):
        rows.append([STEPS.get(step, step), *(f"{sqnr[step] - sqnr['nothing']:+.1f}" for sqnr in results)])
    print_table("Output SQNR, and its change without each step, dB", ["Left out", *arguments.names], rows)


if __name__ == "__main__":
    main()
