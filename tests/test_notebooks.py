"""Runs the notebooks, and checks what is saved in them."""

import ast
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import onnx
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from PIL import Image

import quantkit
from notebooks import photos, resnet18
from notebooks.refresh import FOLDER, execute

NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))
REAL_NETWORK = "2-real-network.ipynb"
TABBY_AND_KIN = range(281, 286)


def read(name):
    return nbformat.read(FOLDER / name, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def run(name, **settings):
    """Execute a notebook with other values for its settings. Each cell that plots must give a picture."""
    notebook = read(name)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    execute(notebook)
    check_pictures(notebook)
    return "".join(output.get("text", "") for cell in code_cells(notebook) for output in cell.outputs)


def check_pictures(notebook):
    plotting = [cell for cell in code_cells(notebook) if re.search(r"^(plt\.show|plot_\w+)\(", cell.source, re.M)]
    assert plotting
    for cell in plotting:
        assert any("image/png" in output.get("data", {}) for output in cell.outputs), cell.source


@pytest.fixture(scope="module")
def weights():
    try:
        return resnet18.download_weights()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"ResNet-18's weights cannot be downloaded from Hugging Face: {type(error).__name__}")


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name != REAL_NETWORK])
def test_a_notebook_runs(name):
    assert run(name)


@pytest.mark.slow
@pytest.mark.usefixtures("weights")
def test_the_real_network_runs_on_the_public_photos():
    assert "dB with exclude=" in run(REAL_NETWORK, SAMPLES=2, EFFORT="fast")


def test_the_real_network_notebook_takes_your_model_and_photos(sample, tmp_path):
    for index, digit in enumerate(np.load(sample.evaluation)[:20, 0]):
        Image.fromarray(np.uint8(255 * digit)).save(tmp_path / f"{index}.PNG")
    printed = run(REAL_NETWORK, MODEL=str(sample.model), PHOTOS=str(tmp_path), PREPROCESSING={"preset": "unit"})
    assert printed.startswith("10 calls to calibrate with, 10 to evaluate on") and "dB with exclude=" in printed


def test_the_built_resnet_sees_a_cat(weights):
    model = resnet18.build(weights)
    onnx.checker.check_model(model, full_check=True)
    (feed,) = quantkit.read_samples(model, photos.FOLDER / "chelsea.png", preset="imagenet")
    assert quantkit.Engine(model).run(None, feed)[0].argmax() in TABBY_AND_KIN


def test_calibration_and_evaluation_share_no_photo(tmp_path):
    assert set(photos.PUBLIC_CALIBRATION).isdisjoint(photos.PUBLIC_EVALUATION)
    for shade in range(6):
        Image.new("L", (4, 4), shade).save(tmp_path / f"{shade}.png")
        shutil.copy(tmp_path / f"{shade}.png", tmp_path / f"{shade} (copy).png")
    calibration, evaluation = photos.own_photos(tmp_path, 10)
    assert len(calibration) == len(evaluation) == 3
    assert sorted(path.name[0] for path in calibration + evaluation) == list("012345")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_saved_outputs_are_whole_and_name_no_machine(name):
    notebook = read(name)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "Run: python dev.py notebooks"
    check_pictures(notebook)
    for output in (output for cell in cells for output in cell.outputs):
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/(home|Users|tmp|var|root|usr|opt|work)/|[A-Z]:\\", text), text


@pytest.mark.parametrize("path", [*NOTEBOOKS, *sorted(path.name for path in FOLDER.glob("*.py"))])
def test_only_public_names_are_used(path):
    is_notebook = Path(path).suffix == ".ipynb"
    sources = [cell.source for cell in code_cells(read(path))] if is_notebook else [(FOLDER / path).read_text()]
    for node in ast.walk(ast.parse("\n".join(sources))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("quantkit"):
            assert node.module == "quantkit" and {alias.name for alias in node.names} <= set(quantkit.__all__)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "quantkit":
            assert node.attr in quantkit.__all__
