"""Runs Arm's kernels under QEMU, with Python outside. `.ci/arm` turns it on.

Each instruction set runs on the least CPU that has it, so an instruction from a later one ends the test.
"""

import os
import struct
import subprocess
import tempfile
from functools import cache
from itertools import accumulate
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from quantkit.engine.kernels.call_table import CallTable
from quantkit.engine.kernels.code.cpus import CPUS, available_cpus
from quantkit.engine.kernels.plans.calls import Machine
from quantkit.engine.kernels.steps import SLACK

_CORES = {"neon-i8mm": "max,sve=off,sme=off,pauth=off", "neon-dot": "cortex-a76", "neon": "cortex-a53"}
EMULATED = {cpu.name: cpu for cpu in CPUS if cpu.name in _CORES and os.environ.get("QUANTKIT_EMULATE_ARM")}
TESTED_CPUS = tuple(EMULATED.values()) or available_cpus()
_NUMBER, _KERNELS, _DATA, _RETURNED_DATA = range(4)


class EmulatedProgram:
    """Like `Program`. The work is divided as for several threads, but one does it all."""

    def __init__(self, steps, threads, cpu):
        self._table = table = CallTable(steps, Machine(EMULATED[cpu], threads))
        self.kernels, self.sizes = table.labels, table.sizes

    def run(self, memories):
        table, process = self._table, _process(self._table.cpu.name)
        constants = [array.tobytes() + bytes(SLACK) for array in table.constants]
        words = table.words([0, *accumulate(map(len, constants))])
        paths = [bytes(_library(kernel)) for kernel in (table.runner, *table.kernels)]
        arguments = [
            *(_data(table.phases), _numbers(_NUMBER, len(table.phases) - 1), _data(table.tasks), _data(words)),
            *(_numbers(_KERNELS, 0), _numbers(_NUMBER, 1), *[_numbers(_NUMBER, 0)] * 4),
            *(_data(b"".join(constants)), _data(b"\xff" * table.scratch_size)),
            *(_data(memory, _RETURNED_DATA) for memory in memories),
        ]
        named = [_numbers(len(path)) + path for path in paths]
        process.stdin.write(b"".join([_numbers(len(paths), len(arguments)), *named, *arguments]))
        process.stdin.flush()
        for memory in memories:
            result = process.stdout.read(memory.nbytes)
            if len(result) < memory.nbytes:
                _process.cache_clear()
                raise AssertionError(f"{self.kernels} ended the emulator with status {process.wait()}.")
            memory[:] = np.frombuffer(result, np.uint8)


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _data(values, kind=_DATA):
    return _numbers(kind, len(bytes(values))) + bytes(values)


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def _process(cpu):
    server = Path(_folder().name) / cpu
    subprocess.run(["aarch64-linux-gnu-gcc", "-O1", "-o", server, Path(__file__).with_suffix(".c")], check=True)
    command = ["qemu-aarch64", "-cpu", _CORES[cpu], "-L", "/usr/aarch64-linux-gnu", server]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@cache
def _library(kernel):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(opt=2, reloc="pic", codemodel="small")
    path = Path(_folder().name) / f"{_library.cache_info().misses}.o"
    path.write_bytes(machine.emit_object(kernel.optimized("kernel", machine)))
    subprocess.run(["aarch64-linux-gnu-ld", "-shared", "-o", path.with_suffix(".so"), path], check=True)
    return path.with_suffix(".so")
