from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from quantkit.errors import OptionError
from quantkit.options.declare import option, resolve


@dataclass(frozen=True)
class Group:
    count: int = option(1, "", minimum=1, maximum=9)
    bits: Literal[4, 8] = option(8, "")
    mode: Literal["fast", "default"] | None = option(None, "")
    weights: tuple[float, ...] = option((), "")
    names: tuple[str, ...] = option((), "")
    strict: bool = option(False, "")
    table: Path | None = option(None, "")


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("count", None, 1),
        ("count", "3", 3),
        ("count", np.int64(3), 3),
        ("bits", "4", 4),
        ("mode", "Fast", "fast"),
        ("weights", "[1, 2.5]", (1, 2.5)),
        ("weights", np.array([1, 2], np.float32), (1, 2)),
        ("weights", 2, (2,)),
        ("names", "conv,1", ("conv,1",)),
        ("names", ["a", "b"], ("a", "b")),
        ("table", "a.json", Path("a.json")),
    ],
)
def test_values_take_their_declared_type(name, given, expected):
    assert resolve({name: given}, Group) == (Group(**{name: expected}),)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("cuont", 1, "Did you mean 'count'"),
        ("count", 0, "at least 1"),
        ("count", 10, "at most 9"),
        ("count", 1.5, "whole number"),
        ("count", True, "whole number"),
        ("weights", "1,nan", "a number, not 'nan'"),
        ("mode", "fats", "one of fast, default.*Did you mean 'fast'"),
        ("strict", "no", "true or false"),
        ("names", [1], "text"),
        ("recipe", 3, "a path"),
    ],
)
def test_a_wrong_value_names_its_option(name, given, message):
    with pytest.raises(OptionError, match=f"'{name}'.*{message}"):
        resolve({name: given}, Group)
