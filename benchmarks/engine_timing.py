"""Timing in turns, so that a change in the machine's load falls on every contender alike."""

import time
from statistics import median

ROUNDS = 7
SECONDS_A_TURN = 0.04


def medians(runs, clock=time.process_time):
    """The median milliseconds of each run. A turn starts with an untimed call, which refills the caches.

    The process's CPU time leaves out the time that other processes take, so it suits runs on one thread.
    """
    spent = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            run()
            end = clock() + SECONDS_A_TURN
            while (start := clock()) < end:
                run()
                spent[name].append(clock() - start)
    return {name: median(times) * 1e3 for name, times in spent.items()}


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
