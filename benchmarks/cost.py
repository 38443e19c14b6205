"""The wall time and peak memory of quantizing, as whole processes in turns with the peers, on Linux.

    python benchmarks/cost.py [NAME ...] [--shared ../shared] [--runs default fast ...] [--repeats 3]

Times are medians and memory is the largest peak. The run `1280` is the default on the samples repeated to that number.
The run `fast-all` makes `--effort fast` read every sample, as the peers do. The run `nncf-best` needs nncf.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean, median

from engine_timing import print_table
from zoo_bench import CLASSIFIERS, command_line, open_zoo

MANY = 1280
EFFORTS, PEERS = ("default", "fast", "max"), ("ort-7bit", "nncf-best")
RUNS = (*EFFORTS, "fast-all", str(MANY), *PEERS)
TIME_RATIOS = [
    ("default", "nncf-best"),
    ("fast", "ort-7bit"),
    ("fast-all", "ort-7bit"),
    ("max", "default"),
    (str(MANY), "default"),
]
MEMORY_RATIOS = [(str(MANY), "default")]


def cost(command):
    """Seconds and gigabytes. A child's peak is never below its parent's size, so this script imports little."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"Failed: {' '.join(map(str, command))}\n{log.read()}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def command(zoo, name, run, scratch):
    if run in PEERS:
        return zoo.peer_command(name, run)
    if run in EFFORTS:
        return zoo.quantkit_command(name, run, "--effort", run)
    samples = sorted((zoo.folder(name) / "calib").iterdir())
    if run == "fast-all":
        return zoo.quantkit_command(name, run, "--effort", "fast", "--samples", len(samples))
    for index, sample in zip(range(MANY), cycle(samples)):
        (scratch / f"{index:04}.npy").symlink_to(sample.resolve())
    return zoo.quantkit_command(name, run, data=scratch)


def measure(zoo, name, runs, repeats):
    """The seconds and the gigabytes of each run."""
    with tempfile.TemporaryDirectory() as scratch:
        commands = {run: command(zoo, name, run, Path(scratch)) for run in runs}
        rounds = [{run: cost(commands[run]) for run in runs} for _ in range(repeats)]
    seconds = {run: median(costs[run][0] for costs in rounds) for run in runs}
    return seconds, {run: max(costs[run][1] for costs in rounds) for run in runs}


def table(title, figures, runs, ratios):
    ratios = [pair for pair in ratios if set(pair) <= set(runs)]
    rows = {name: [*(by[run] for run in runs), *(by[a] / by[b] for a, b in ratios)] for name, by in figures.items()}
    rows["geometric mean"] = list(map(geometric_mean, zip(*rows.values(), strict=True)))
    heading = {run: f"`{run}`" for run in runs} | {str(MANY): f"{MANY:,} samples"}
    header = ["Model", *(heading[run] for run in runs), *(f"{heading[a]} / {heading[b]}" for a, b in ratios)]
    print_table(title, header, [[name, *(f"{figure:.2f}" for figure in row)] for name, row in rows.items()])


def main():
    parser = command_line(__doc__, CLASSIFIERS)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    seconds, memory = {}, {}
    with open_zoo(arguments) as zoo:
        for name in arguments.names:
            seconds[name], memory[name] = measure(zoo, name, arguments.runs, arguments.repeats)
    table("Wall time, s", seconds, arguments.runs, TIME_RATIOS)
    table("Peak memory, GB", memory, arguments.runs, MEMORY_RATIOS)


if __name__ == "__main__":
    main()
