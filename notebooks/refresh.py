"""Runs the notebooks and saves their outputs: `python notebooks/refresh.py [NOTEBOOK...]`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parent


def execute(notebook: nbformat.NotebookNode) -> None:
    """Run every cell in a new kernel, with this folder as the working directory."""
    config = Config(KernelManager={"transport_encryption": "auto"})
    NotebookClient(notebook, config=config, record_timing=False, coalesce_streams=True).execute(cwd=FOLDER)


def refresh(path: Path) -> None:
    """What goes to stderr, such as a download's progress or a warning with a path, belongs to this machine."""
    notebook = nbformat.read(path, as_version=4)
    execute(notebook)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        print(f"Running {path.name}", flush=True)
        refresh(path)
