import errno
import json
import logging
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from quantkit.cli.app import app
from quantkit.cli.binding import with_options
from quantkit.cli.console import say_json, say_table
from quantkit.cli.progress import show_progress
from quantkit.errors import DataError
from quantkit.options.declare import option, resolve

HOSTILE_NAME = "[red]a\x1b[2J\rb\u202e"
HOSTILE_NAME_SHOWN = r"[red]a\x1b[2J\rb\u202e"


@dataclass(frozen=True)
class Group:
    names: tuple[str, ...] = option((), "Some names.")
    sizes: tuple[int, ...] = option((1, 2), "Some sizes.")
    dry_run: bool = option(True, "A switch.")


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(app, "registered_commands", [])
    return app.command("probe")


def test_a_command_gets_the_options_that_were_given(cli, register):
    seen = []

    @register
    @with_options(Group)
    def probe(model: Path, **options: Any):
        seen.append((model, set(options), *resolve(options, Group)))

    cli("probe", "m")
    cli("probe", "m", "--names", r"a,b\,c", "--names", "d", "--sizes", "3x4", "--no-dry-run")
    assert seen == [
        (Path("m"), set(), Group()),
        (Path("m"), {"names", "sizes", "dry_run"}, Group(("a", "b,c", "d"), (3, 4), False)),
    ]
    assert "Some sizes. [default: 1,2]" in " ".join(cli("probe", "--help").stdout.split())
    misspelt = cli("probe", "m", "--nmaes", "a")
    assert misspelt.code == 2
    assert "--names" in misspelt.stderr


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (DataError(f"No {HOSTILE_NAME}."), 1, f"Error: No {HOSTILE_NAME_SHOWN}.\n"),
        (OSError(errno.ENOSPC, "No space left", "out.onnx"), 1, "Error: out.onnx: No space left.\n"),
        (MemoryError(), 1, "Error: Out of memory. Use smaller inputs or fewer samples.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_one_message_on_stderr(cli, register, error, code, message):
    @register
    def probe():
        raise error

    finished = cli("probe")
    assert (finished.code, finished.stdout, finished.stderr) == (code, "", message)


def test_ctrl_c_within_an_import_is_still_ctrl_c(cli, register):
    @register
    def probe():
        raise ImportError("initialization failed") from KeyboardInterrupt()

    assert cli("probe").code == 130


def test_progress_and_notes_leave_stdout_to_strict_json(cli, register):
    @register
    def probe():
        with show_progress() as progress:
            for done in range(1000):
                progress(f"Stage {done % 2}", done, 1000)
        logging.getLogger("quantkit.engine").info("Compiling")
        say_json({"sqnr_db": float("inf"), "name": HOSTILE_NAME})

    finished = cli("probe")
    assert json.loads(finished.stdout) == {"sqnr_db": 999, "name": HOSTILE_NAME}
    assert finished.stderr.splitlines() == ["Stage 0 0/1000", "Stage 1 1/1000", "Compiling"]


def test_a_terminal_gets_a_bar_in_which_names_stay_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with show_progress() as progress:
        progress("Reading", 1, None)
        progress(HOSTILE_NAME, 2, 4)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert HOSTILE_NAME_SHOWN in shown.err
    assert "2/4" in shown.err


def test_tables_line_up_and_names_stay_text(capsys):
    say_table(["name", "dB"], [["写真", 1], ["a\nb\x1b", 100]], align="<>")
    assert capsys.readouterr().out.splitlines() == ["name       dB", "写真        1", r"a\nb\x1b  100"]


def test_version(cli):
    assert cli("--version").stdout == f"quantkit {version('quantkit')}\n"


@pytest.mark.parametrize("command", [(), ("quantize",)])
def test_help_loads_no_heavy_library(cli_process, command):
    finished = cli_process(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.code == 0
    assert finished.stdout.startswith(" ".join(["Usage: quantkit", *command]))
    assert "typer" in loaded
    assert not loaded & {"numpy", "onnx", "onnxruntime", "numba", "PIL", "rich", "scipy", "pydantic"}
