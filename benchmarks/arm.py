"""Estimates the cycles of compiled models on Arm cores, beside LiteRT's on the same file. Prints a Markdown table.

    python benchmarks/arm.py ZOO CYCLES [--file int8.tflite] [--models resnet18 ...] [--cores a76 ...] [--known FILE]

ZOO has NAME/FILE. CYCLES is cycles.py, which runs a program or LiteRT under QEMU, counts how often each block of
instructions runs, and prices the blocks with llvm-mca. It models no caches, and no Arm hardware has checked it. Each
program's outputs are held to the engine's on this machine. LiteRT is slow to emulate, so its figures are kept in
`--known`, by the digest of the file. Needs aarch64-linux-gnu-gcc.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from engine_timing import print_table

import quantkit
from quantkit.engine.compiler.check_values import check_input

INSTRUCTION_SETS = {"a76": "neon-dot", "a710": "neon-i8mm", "a72": "neon", "a53": "neon"}
# Each buffer is a mapped file. The calls of getsid tell cycles.py what to count.
MAIN = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include "net.h"

static void *mapped(const char *path) {
    int file = open(path, O_RDWR);
    return mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

int main(int count, char **paths) {
    void *arena = malloc(NET_ARENA_BYTES), *buffers[count];
    for (int i = 1; i < count; i++) buffers[i - 1] = mapped(paths[i]);
    getsid(0x7ffffff1);
    int status = net_run(arena, %s);
    getsid(0x7ffffff2);
    return status;
}
"""


def estimate(cycles, *arguments):
    """Millions of cycles and of instructions."""
    done = subprocess.run([sys.executable, cycles, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    figures = json.loads(done.stdout.splitlines()[-1])
    return figures["million_cycles"], figures["million_instructions"]


def compiled_estimates(cycles, cpu, cores, path, work):
    """The figures of one object on each of these cores."""
    compiled = quantkit.compile(path, work / "net.o", platform="linux-arm64", cpu=cpu)
    feed = {port.name: check_input(port.shape, port.dtype) for port in compiled.inputs}
    expected = quantkit.Engine(path, threads=1).run(None, feed)
    files = [work / f"buffer{index}" for index in range(len(feed) + len(expected))]
    (work / "main.c").write_text(MAIN % ", ".join(f"buffers[{index}]" for index in range(len(files))))
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "-O1", "main.c", "net.o", "-o", "net"], cwd=work, check=True)
    for core in cores:
        for file, array in zip(files, [*feed.values(), *map(np.zeros_like, expected)], strict=True):
            array.tofile(file)
        figures = estimate(cycles, core, "program", work / "net", *files)
        for file, array in zip(files[len(feed) :], expected, strict=True):
            np.testing.assert_array_equal(np.fromfile(file, array.dtype), array.ravel(), f"{path} on {core}")
        yield figures


def own_estimates(cycles, cores, path):
    """Cores that follow each other with one instruction set share an object."""
    for cpu, alike in groupby(cores, INSTRUCTION_SETS.get):
        with tempfile.TemporaryDirectory() as work:
            yield from compiled_estimates(cycles, cpu, alike, path, Path(work))


def litert_estimate(cycles, core, path, kept):
    known = json.loads(kept.read_text()) if kept.exists() else {}
    key = f"{core} {hashlib.sha256(path.read_bytes()).hexdigest()}"
    if key not in known:
        known[key] = estimate(cycles, core, "litert", path)
        kept.write_text(json.dumps(known, indent=0))
    return known[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("cycles", type=Path)
    parser.add_argument("--file", default="int8.tflite")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--cores", nargs="+", choices=INSTRUCTION_SETS, default=list(INSTRUCTION_SETS))
    parser.add_argument("--known", type=Path, default=Path("litert-cycles.json"))
    given = parser.parse_args()
    names = given.models or sorted(path.parent.name for path in given.zoo.glob(f"*/{given.file}"))
    rows, gains = [], []
    for name in names:
        path, cells = given.zoo / name / given.file, []
        for core, own in zip(given.cores, own_estimates(given.cycles, given.cores, path), strict=True):
            peer = litert_estimate(given.cycles, core, path, given.known)
            print(name, core, "millions of cycles and instructions:", own, "LiteRT:", tuple(peer), file=sys.stderr)
            gains.append(np.divide(peer, own))
            cells.append(f"{own[0]:.4g} ({peer[0] / own[0]:.2f}x)")
        rows.append([name, *cells])
    by_core = np.reshape(gains, (len(names), -1, 2)).T
    rows.append(["Geometric mean", *(f"{geometric_mean(own):.2f}x" for own in by_core[0])])
    rows.append(["Slowest", *(f"{min(own):.2f}x" for own in by_core[0])])
    rows.append(["Mean by instructions", *(f"{geometric_mean(own):.2f}x" for own in by_core[1])])
    print_table("Millions of cycles, estimated, and the gain over LiteRT", ["Model", *given.cores], rows)


if __name__ == "__main__":
    main()
