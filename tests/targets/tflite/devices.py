"""The real runtimes of .tflite files. Each gives a file's outputs in order, or else the text with which it refuses."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantkit.graph.tflite.flatbuffer import decode

ARENA_BYTES = 2**26


def in_a_fork(function, *arguments):
    """The result, or None after a crash or an error, and all that was printed. These runtimes abort on some files."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
                os.write(result.fileno(), pickle.dumps(function(*arguments)))
            except Exception as error:
                print(repr(error))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        result.seek(0)
        log.seek(0)
        return pickle.loads(result.read() or pickle.dumps(None)), log.read().decode(errors="replace")


def in_litert(contents, feed, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(model_content=contents, num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for given, x in zip(interpreter.get_input_details(), feed.values(), strict=True):
        interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(made["index"]) for made in interpreter.get_output_details()]


def _micro(contents, feed, count):
    from tflite_micro.python.tflite_micro.runtime import Interpreter as Micro

    interpreter = Micro.from_bytes(contents, arena_size=ARENA_BYTES)
    for place, x in enumerate(feed.values()):
        interpreter.set_input(x, place)
    interpreter.invoke()
    interpreter.print_allocations()
    return [interpreter.get_output(place) for place in range(count)]


def in_micro(contents, feed, count=1):
    """And the bytes of its arena that activations take."""
    pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    outputs, log = in_a_fork(_micro, contents, feed, count)
    return (log or "crashed", 0) if outputs is None else (outputs, int(re.search(r"head (\d+) bytes", log)[1]))


def left_to_the_cpu(contents, accelerator):
    """The operators that Vela does not give to this Ethos-U, or its text if it fails."""
    main = pytest.importorskip("ethosu.vela.vela").main
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.tflite")
        path.write_bytes(contents)
        status, log = in_a_fork(main, [str(path), "--accelerator-config", accelerator, "--output-dir", folder])
        if status != 0:
            return log or "crashed"
        compiled = decode(Path(folder, "m_vela.tflite").read_bytes(), "Vela's file")
    return [operator.kind for operator in compiled.operators if operator.kind != "ethos-u"]


def in_armnn(files):
    """For (contents, feed) pairs, in one emulator. Outputs go by name. `.ci/armnn` sets ARM_PYTHON."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.tflite") for number in range(len(files))]
        for path, (contents, feed) in zip(paths, files, strict=True):
            path.write_bytes(contents)
            np.savez(path.with_suffix(".in.npz"), **feed)
        script = Path(__file__).parents[3] / ".ci" / "armnn_run.py"
        subprocess.run([*os.environ["ARM_PYTHON"].split(), script, *paths], check=True, cwd=folder, capture_output=True)
        return [
            dict(np.load(made)) if made.exists() else path.with_suffix(".log").read_text() or "crashed"
            for path in paths
            for made in [path.with_suffix(".out.npz")]
        ]
