"""What the quantizer's benchmarks share: the zoo, its judge and its peers, all from the shared folder."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

CLASSIFIERS = ("resnet18", "mobilenetv2", "mobilenetv3_small", "efficientnet_b0")


def command_line(description, default_names):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=default_names, help="zoo models")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the folder with zoo.py")
    parser.add_argument("--zoo", type=Path, help="where zoo.py has laid out NAME/, or is to")
    parser.add_argument("--keep", type=Path, help="a folder for the files that are made; temporary unless given")
    return parser


@contextmanager
def open_zoo(arguments):
    sys.path.append(str(arguments.shared))
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        yield Zoo(arguments.shared, arguments.zoo or Path(scratch), work)


def call(command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Failed: {' '.join(map(str, command))}\n{done.stderr}")


@dataclass(frozen=True)
class Elsewhere(os.PathLike):
    """A file that the judge is to run in another runtime. `start` turns its path into a session."""

    path: Path
    start: Callable

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__


@dataclass(frozen=True)
class Zoo:
    shared: Path
    folders: Path
    work: Path

    def names(self):
        return list(self.module("zoo").CATALOG)

    def module(self, name):
        return importlib.import_module(name)

    def folder(self, name):
        """Holds model.onnx, calib/ and eval/."""
        if not (self.folders / name).exists():
            call([sys.executable, self.shared / "zoo.py", name, self.folders / name])
        return self.folders / name

    def file(self, name, label):
        return self.work / f"{name}.{label}.onnx"

    def quantkit_command(self, name, label, *options, data="calib"):
        folder = self.folder(name)
        options += ("--data", folder / data) if data else ()
        return [
            sys.executable,
            "-m",
            "quantkit",
            "quantize",
            folder / "model.onnx",
            "-o",
            self.file(name, label),
            *options,
        ]

    def peer_command(self, name, peer):
        return [sys.executable, self.shared / "peers.py", peer, self.folder(name), self.file(name, peer)]

    def quantized(self, name, label, *options, data="calib"):
        call(self.quantkit_command(name, label, *options, data=data))
        return self.file(name, label)

    def by_peer(self, name, peer):
        call(self.peer_command(name, peer))
        return self.file(name, peer)

    def baselines(self, name):
        """The peers' recorded rows for a model, by peer."""
        rows = map(json.loads, (self.shared / "baselines.jsonl").read_text().splitlines())
        return {row["peer"]: row for row in rows if row["model"] == name and "sqnr_db" in row}

    def judged(self, name, files, limit):
        """The judge's row for each of the labelled files. One call runs the float model once for them all."""
        judge = self.module("judge")
        usual = judge.session
        with patch.object(judge, "session", lambda f: f.start(f.path) if isinstance(f, Elsewhere) else usual(f)):
            return dict(zip(files, judge.judge(name, files.values(), limit), strict=True))
