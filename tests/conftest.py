"""Fixtures for all tests: the sample in calibration/, and the command line."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from quantkit.cli import main

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Sample:
    """The digits model, whose input `image` is [batch, 1, 8, 8] and whose output `logits` is [batch, 10]."""

    model: Path = ROOT / "calibration/digits.onnx"
    calibration: Path = ROOT / "calibration/digits-calibration.npy"
    evaluation: Path = ROOT / "calibration/digits-evaluation.npy"
    labels: Path = ROOT / "calibration/digits-labels.txt"
    recipe: Path = ROOT / "calibration/digits.toml"


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither use nor fill the user's cache of compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTKIT_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session")
def sample():
    return Sample()


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process. An error that a user would see as a traceback fails the test."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Finished(ending.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def cli_process():
    """Runs the command line in a new process, with `env` added to the environment."""

    def run(*arguments, env=None, **how):
        command = [sys.executable, "-m", "quantkit", *map(str, arguments)]
        environment = os.environ | {"PYTHONIOENCODING": "utf-8"} | (env or {})
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=300, **how)
        return Finished(done.returncode, done.stdout, done.stderr)

    return run
