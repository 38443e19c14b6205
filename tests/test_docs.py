"""Runs the examples of the manual, and checks its links, options and names.

Each ```sh and ```python block runs, in the page's order, in a scratch folder with a copy of calibration/. A page's
Python blocks share their names. A block that cannot run has the line `<!-- not run: REASON -->` just above it.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest
import typer

import quantkit
from quantkit.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.relative_to(ROOT).as_posix() for p in ("*.md", "[!.]*/*.md") for path in ROOT.glob(p))
NOTEBOOKS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("notebooks/*.ipynb"))
FENCE = re.compile(r"^( *<!-- not run: [^\n]+ -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "bash", "shell")


def text_of(page):
    if page.endswith(".ipynb"):
        cells = nbformat.read(ROOT / page, as_version=4).cells
        return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return (ROOT / page).read_text(encoding="utf-8")


def examples(text):
    """The language and code of each block that runs."""
    return [
        (language, re.sub(f"(?m)^{indent}", "", code))
        for skip, indent, language, code in FENCE.findall(text)
        if not skip and language in (*SHELLS, "python")
    ]


def run_examples(text, folder):
    """A page is one Python script, which calls the shell for its shell blocks."""
    shutil.copytree(ROOT / "calibration", folder / "calibration")
    steps = (
        code if language == "python" else _SHELL_CALL.format(command=["bash", "-euo", "pipefail", "-c", code])
        for language, code in examples(text)
    )
    (folder / "page.py").write_text("\n".join(steps), encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "page.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)


# A process pool imports the script again in each worker, which must not repeat the commands.
_SHELL_CALL = "if __name__ == '__main__':\n    __import__('subprocess').run({command!r}, check=True)\n"


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The selected pages run two at a time, since each spends most of its time starting processes."""
    chosen = [item.callspec.params["page"] for item in request.session.items if "runs" in item.fixturenames]
    with ThreadPoolExecutor(2) as pool:
        yield {page: pool.submit(run_examples, text_of(page), tmp_path_factory.mktemp("page")) for page in chosen}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(text_of(page))])
def test_the_examples_run(page, runs):
    finished = runs[page].result()
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```sh\necho 1 > a\n```\n```python\nx = open('a').read()\n```\n```python\nassert x == '1\\n'\n```", True),
        ("<!-- not run: it fails -->\n```sh\nfalse\n```", True),
        ("```sh\nfalse | cat\ntrue\n```", False),
        ("1. In a list:\n   ```python\n   assert False\n   ```", False),
    ],
)
def test_a_broken_example_is_noticed(text, passes, tmp_path):
    assert (run_examples(text, tmp_path).returncode == 0) == passes


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = unquote(link).partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text_of(page)))
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose)
    assert {link for link in links if not resolves(link, ROOT / page)} == set()


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS)
def test_the_commands_and_public_names_in_a_page_exist(page):
    commands, text = typer.main.get_command(app).commands, text_of(page).replace("\\\n", " ")
    for name, arguments in re.findall(rf"\bquantkit ({'|'.join(commands)})\b([^`\n#&;]*)", text):
        known = {"--help"} | {flag for option in commands[name].params for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"--[a-z][\w-]*", arguments)) <= known, f"quantkit {name}{arguments}"
    packages = {path.stem for path in (ROOT / "quantkit").iterdir()}
    assert set(re.findall(r"(?<![/\w])quantkit\.(\w+)", text)) <= {*quantkit.__all__, *packages}


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("benchmarks", "calibration", "notebooks", "quantkit", "tests")
    sources = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", text_of(page)):
        assert (ROOT / name).exists() or any(source.endswith(f"/{name}") for source in sources), name


def test_nothing_says_to_install_by_a_name_that_is_a_strangers_on_pypi():
    files = [*(ROOT / page for page in PAGES + NOTEBOOKS), *(ROOT / "quantkit").rglob("*.py")]
    by_name = re.compile(r"install\W+(-U\W+)?quantkit|quantkit\[\w+")
    assert [path.name for path in files if by_name.search(path.read_text(encoding="utf-8"))] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page}" not in text_of("README.md")] == []


def test_the_api_pages_name_every_public_name_and_result_field(sample):
    result = quantkit.quantize(sample.model, sample.calibration, effort="fast", samples=4, exclude=["stem"])
    comparison = quantkit.compare(sample.model, result.model, sample.evaluation, labels=sample.labels, samples=4)
    values = [result, comparison, quantkit.Engine(result.model).inspect()]
    values.append(quantkit.calibrate(sample.model, sample.calibration, samples=1))
    names = set(quantkit.__all__)
    for value in values:
        if is_dataclass(value):
            public = [field.name for field in fields(value) if not field.name.startswith("_")]
            names.update(public)
            values += [getattr(value, name) for name in public]
        elif isinstance(value, list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value
    written = " ".join(re.findall(r"`[^`\n]+`", text_of("docs/api.md") + text_of("docs/compare.md")))
    assert names - set(re.findall(r"\w+", written)) == set()
