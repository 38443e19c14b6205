"""Timing in turns, so that a change in the machine's load falls on every contender alike."""

import time
from statistics import median

ROUNDS = 7
SECONDS_A_TURN = 0.04


def medians(runs):
    """The median milliseconds of each run. A turn starts with an untimed call, which refills the caches."""
    spent = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            run()
            end = time.perf_counter() + SECONDS_A_TURN
            while (start := time.perf_counter()) < end:
                run()
                spent[name].append(time.perf_counter() - start)
    return {name: median(times) * 1e3 for name, times in spent.items()}


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
