import base64
import io
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from PIL import Image

import quantkit
from tests.analysis.networks import DATA, chain, float_model, qdq_model, spoiled
from tests.evaluation.support import model_of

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

    @property
    def addresses(self):
        return [value for name, value in self.attributes if name in ("src", "href")]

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
    assert f"{SPELLED_OUT} does the most harm" in done.stdout and "\x1b" not in done.stdout
    markup = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(markup)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not page.addresses and "url(" not in markup
    assert any(text.startswith(f"Layer {SPELLED_OUT} does the most harm") for text in page.texts)
    assert page.texts.index("Broken: far from the float model") < page.texts.index("Error by depth")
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


def page_of(tmp_path, signature, bodies, data, options=(), **constants):
    models = (model_of(f"{signature} {{ {body} }}", **constants) for body in bodies)
    result = quantkit.compare(*models, data, report=tmp_path / "report.html", layer_samples=0, **dict(options))
    return result, Page((tmp_path / "report.html").read_text(encoding="utf-8"))


def test_the_worst_sample_comes_first_with_the_pixels_that_differ(tmp_path):
    data = np.full((6, 1, 20, 20), -1, np.float32)
    data[:, :, :5], data[4, :, 15:, :10] = 1, 0.1
    signature = "(float[4,1,20,20] x) => (float[4,1,20,20] y)"
    result, page = page_of(tmp_path, signature, ("y = Sigmoid(x)", "s = Sub(x, k) y = Sigmoid(s)"), data, k=0.2)
    assert result.worst_samples[0].name == "data[4]" and result.worst_samples[0].name in page.texts
    assert all(address.startswith("data:image/jpeg;base64,") for address in page.addresses)
    assert "img-src data:" in dict(page.attributes)["content"]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(page.addresses[2].split(",")[1]))), int)
    is_red = pixels[..., 0] - pixels[..., 2] > 60
    assert is_red[305:, :195].all() and not is_red[:295].any() and not is_red[:, 205:].any()


def test_each_models_boxes_are_drawn_where_they_are(tmp_path):
    boxes, logits = np.tile(np.float32([[[10], [5], [8], [4]]]), 64), np.full((1, 1, 64), -9.0)
    logits[..., 0] = 2
    signature = "(float[1,3,20,40] x) => (float[1,5,64] y)"
    bodies = (f"l = {op}(logits) s = Sigmoid(l) y = Concat<axis = 1>(boxes, s)" for op in ("Identity", "Relu"))
    _, page = page_of(tmp_path, signature, bodies, np.ones((1, 3, 20, 40), "f"), boxes=boxes, logits=logits)
    assert [value for name, value in page.attributes if name == "d"] == ["M60.0 30.0H140.0V70.0H60.0Z"] * 2
    assert page.texts.count("0: 0.88") == 2


@pytest.mark.parametrize(
    "options",
    [{"preset": "caffe"}, {"preset": "yolox"}, {"preset": "imagenet"}, {"preset": "imagenet", "color": "bgr"}],
    ids=str,
)
def test_an_input_is_shown_in_its_true_colours(tmp_path, options):
    orange = (230, 120, 30)
    signature, bodies = "(float[1,3,16,16] x) => (float[1,3,1,1] y)", ["y = GlobalMaxPool(x)"] * 2
    _, page = page_of(tmp_path, signature, bodies, [Image.new("RGB", (16, 16), orange)], options)
    shown = Image.open(io.BytesIO(base64.b64decode(page.addresses[0].split(",")[1])))
    assert shown.getpixel((200, 200)) == pytest.approx(orange, abs=3)
