"""Recipes: TOML files of options. One file serves every command."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantkit.errors import OptionError, suggestion

RECIPE_VERSION = 1
MAX_RECIPE_BYTES = 16 * 2**20


def read_recipe(path: Path, known: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """A recipe's values, each passed through the check in `known`, with paths taken from the recipe's own folder."""
    values: dict[str, Any] = {}
    try:
        entries = _parse(path)
        _check_version(entries.pop("version", RECIPE_VERSION))
        for key, given in entries.items():
            name = key.replace("-", "_")
            if isinstance(given, dict):
                raise OptionError(f"A recipe has no sections. Remove the line [{key}].")
            if name not in known:
                raise OptionError(f"Unknown option {key!r}.{suggestion(name.lower(), [*known, 'version'])}")
            if name in values:
                raise OptionError(f"Option {name!r} is given twice. Keep one.")
            value = known[name](given)
            values[name] = path.parent / value if isinstance(value, Path) else value
    except OptionError as error:
        raise OptionError(f"Recipe {path}: {error}") from None
    return values


def _parse(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise OptionError(f"The file is larger than the limit of {MAX_RECIPE_BYTES >> 20} MiB for a recipe.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OptionError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise OptionError("The file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        example = "Lines look like preset = 'imagenet' or mean = [0, 0, 0]."
        raise OptionError(f"The file is not valid TOML: {error}. {example}") from None


def _check_version(version: object) -> None:
    if str(version) != str(RECIPE_VERSION):
        raise OptionError(f"Its version is {version!r}, but this quantkit reads version {RECIPE_VERSION}. Upgrade it.")
