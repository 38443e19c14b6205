from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from tests.analysis.networks import DATA, chain, float_model, qdq_model, spoiled

NAME = '</title></svg><script>alert("x")</script>&amp; [red]\x1b[2J\u202e'
SPELLED_OUT = '</title></svg><script>alert("x")</script>&amp; [red]\\x1b[2J\\u202e'


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def command(tmp_path):
    layers = chain(("Relu", "Relu", None), names=["first", NAME, "last"])
    onnx.save(float_model(layers), tmp_path / "float.onnx")
    onnx.save(spoiled(qdq_model(layers), f"{NAME}.act.scale", 0.1), tmp_path / "int8.onnx")
    np.save(tmp_path / "data.npy", DATA)
    return "compare", tmp_path / "float.onnx", tmp_path / "int8.onnx", "--data", tmp_path / "data.npy"


def test_the_page_is_self_contained_and_names_stay_text(command, cli, tmp_path):
    done = cli(*command, "--report", tmp_path / "report.html")
    assert f"{SPELLED_OUT} adds the most error" in done.stdout and "\x1b" not in done.stdout
    markup = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(markup)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not {"src", "href"} & {name for name, _ in page.attributes} and "url(" not in markup
    assert any(text.startswith(f"Layer {SPELLED_OUT} adds the most error") for text in page.texts)
    assert page.texts.index("Far from the float model") < page.texts.index("Error by depth")
    charts = [value for name, value in page.attributes if name == "aria-label"]
    assert charts[:3] == ["Error by depth", f"Histogram of {SPELLED_OUT}.act", "Weight range by channel"]


@pytest.mark.parametrize("value", [0.0, 1e30])
def test_degenerate_data_still_gives_a_drawable_page(value, command, cli, tmp_path):
    np.save(tmp_path / "data.npy", np.full_like(DATA, value))
    assert cli(*command, "--report", tmp_path / "report.html").code == 0
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    numbers = [float(value) for name, value in page.attributes if name in ("x", "y", "cy", "width", "height")]
    assert numbers and np.isfinite(numbers).all()


def test_the_report_never_replaces_a_model(command, cli, tmp_path):
    before = (tmp_path / "int8.onnx").read_bytes()
    assert cli(*command, "--report", tmp_path / "int8.onnx").code == 1
    assert (tmp_path / "int8.onnx").read_bytes() == before
