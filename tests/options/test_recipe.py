import pytest

from quantkit.errors import OptionError
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve

VERSION_1 = 'version = 1\n\npixel-max = 1\nmean = [0.5]\nsamples = 8\nlabels = "val.txt"\nmethod = "mse"\n'


@pytest.fixture
def recipe(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
        return tmp_path / "recipe.toml"

    return write


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n"), VERSION_1.split("\n", 1)[1]])
def test_one_recipe_serves_every_group_and_explicit_values_win(recipe, tmp_path, text):
    (data,) = resolve({"recipe": recipe(text), "samples": 4, "mean": None}, DataOptions)
    assert data == DataOptions(samples=4, pixel_max=1, mean=(0.5,), labels=tmp_path / "val.txt")
    assert resolve({"recipe": recipe(text)}, CalibrationOptions)[0].method == "mse"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methd = 'mse'", "Did you mean 'method'"),
        ("method = 'mes'", "Did you mean 'mse'"),
        ("version = 2\nlater = 1", "version is 2"),
        ("[data]\nsamples = 1", r"Remove the line \[data\]"),
        ("pixel_max = 1\npixel-max = 255", "twice"),
        ("\npreset = imagenet", "not valid TOML.*line 2"),
    ],
)
def test_a_wrong_recipe_is_named(recipe, text, message):
    with pytest.raises(OptionError, match=rf"recipe\.toml.*{message}"):
        resolve({"recipe": recipe(text)}, DataOptions)


def test_another_encoding_is_refused(recipe):
    with pytest.raises(OptionError, match="Save it as UTF-8"):
        resolve({"recipe": recipe(VERSION_1, "utf-16")}, DataOptions)
