"""The disk cache, as separate processes see it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import quantkit

SCRIPT = """
import logging, numpy as np, quantkit
logging.basicConfig(level=logging.INFO)
conv = quantkit.FullyConnected.configure(
    np.full((1, 4), 3, np.int8), input=quantkit.Affine(1, 0, "uint8"), output="int32", weight_scale=1
)
print(conv.run(np.full((1, 4), 5, np.uint8)).item())
"""


def start(cache, folder=None):
    environment = os.environ | {"QUANTKIT_CACHE": str(cache)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, cwd=folder, text=True, **pipes)


def compiled(process):
    """Whether the process, which must get the right answer, said that it compiled."""
    output, messages = process.communicate(timeout=120)
    assert output == "60\n", messages
    return "Compiling" in messages


def test_two_processes_compile_at_once_and_a_third_need_not(tmp_path):
    first, second = start(tmp_path), start(tmp_path)
    assert True in (compiled(first), compiled(second))
    assert not compiled(start(tmp_path))


def test_damaged_files_are_replaced(tmp_path):
    compiled(start(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-40])
    assert compiled(start(tmp_path))
    assert not compiled(start(tmp_path))


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert compiled(start(tmp_path / "file/cache"))


def test_a_changed_generator_is_compiled_again(tmp_path):
    copy, cache = tmp_path / "quantkit", tmp_path / "cache"
    shutil.copytree(Path(quantkit.__file__).parent, copy)
    compiled(start(cache, tmp_path))
    with (copy / "engine/kernels/code/finish.py").open("a") as source:
        source.write("\n")
    assert compiled(start(cache, tmp_path))
