"""Turns what a user typed, or passed from Python, into the declared type of an option."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from quantkit.errors import suggestion


def alternatives(kind: Any) -> list[Any]:
    """The members of a union other than None, or the type itself."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return [member for member in members if member is not NoneType]


def convert(value: Any, kind: Any) -> Any:
    """`value` as `kind`. The message of the ValueError continues a sentence that names the option."""
    *others, last = alternatives(kind)
    for other in others:
        with suppress(ValueError):
            return convert(value, other)
    origin = get_origin(last)
    if origin is Literal:
        return _choice(value, get_args(last))
    if origin is tuple:
        return _list(value, get_args(last)[0])
    if last in (int, float):
        return _number(value, last)
    if last is Path and isinstance(value, str | os.PathLike):
        return Path(value).expanduser()
    if isinstance(value, origin or last):
        return value
    expected = {bool: "true or false", str: "text"}.get(last, "a path")
    raise ValueError(f"must be {expected}, not {value!r}.")


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    by_spelling = {str(choice).lower(): choice for choice in choices}
    spelling = (f"{value:g}" if isinstance(value, float) else str(value)).strip().lower()
    if spelling not in by_spelling:
        raise ValueError(f"must be one of {', '.join(by_spelling)}, not {value!r}.{suggestion(spelling, by_spelling)}")
    return by_spelling[spelling]


def _list(value: Any, kind: Any) -> tuple[Any, ...]:
    if isinstance(value, str) and kind in (int, float):
        value = re.split(r"\s*[,;x]\s*|\s+", value.strip("[]() "))
    elif isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        value = [value]
    return tuple(convert(item, kind) for item in value)


def _number(value: Any, kind: type[int] | type[float]) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) and (kind is float or number.is_integer()):
                return int(value) if kind is int and isinstance(value, Integral) else kind(number)
    raise ValueError(f"must be {'a whole number' if kind is int else 'a number'}, not {value!r}.")
