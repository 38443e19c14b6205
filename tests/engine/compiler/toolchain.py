"""Builds and runs compiled models, as a user's program would."""

import ctypes
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.engine.kernels.harness import CANARY, fenced

UNTIMED = "-DTIMED_MILLISECONDS=0"
STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")


def tool(name):
    """CI must have every tool."""
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed.")
    return name


def output_of(*command, status=0, **how):
    command = [tool(str(command[0])), *map(str, command[1:])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **how)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


class Library:
    """An object linked as a shared library, with no undefined symbol and no relocation in its code."""

    def __init__(self, compiled):
        path = compiled.object_file.with_suffix(".so")
        output_of("cc", "-shared", "-Wl,-z,text,-z,defs,--fatal-warnings", compiled.object_file, "-o", path)
        library, self.compiled = ctypes.CDLL(str(path)), compiled
        self.run, self.begin, self.work = (library[f"{compiled.name}_{verb}"] for verb in ("run", "begin", "work"))

    def call(self, feed, how=None, misalignment=0):
        """The outputs. Reading or writing past any buffer ends the process, and nothing before one may change."""
        compiled, margin = self.compiled, 64
        sizes = [compiled.arena_bytes + misalignment, *(port.nbytes for port in compiled.inputs + compiled.outputs)]
        blocks = [fenced(margin + size) for size in sizes]
        arena, *buffers = (block[margin:] for block in blocks)
        arena = arena[: compiled.arena_bytes]
        for port, buffer in zip(compiled.inputs, buffers, strict=False):
            buffer.view(port.dtype)[:] = feed[port.name].ravel()
        assert (how or self.run)(*(ctypes.c_void_p(array.ctypes.data) for array in (arena, *buffers))) == 0
        assert all((block[:margin] == CANARY).all() for block in blocks)
        assert (blocks[0][margin + compiled.arena_bytes :] == CANARY).all()
        ports = compiled.inputs + compiled.outputs
        arrays = [buffer.view(port.dtype).reshape(port.shape) for port, buffer in zip(ports, buffers, strict=True)]
        assert_equal(arrays[: len(feed)], [feed[port.name] for port in compiled.inputs])
        return arrays[len(feed) :]


def assert_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
