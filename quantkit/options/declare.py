"""Option groups: frozen dataclasses whose fields serve the command line, recipes and Python alike."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_type_hints, overload

from quantkit.errors import OptionError, suggestion
from quantkit.options.recipe import read_recipe
from quantkit.options.values import convert

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


def option(
    default: Any, help: str, *, metavar: str | None = None, minimum: float | None = None, maximum: float | None = None
) -> Any:
    """Declare a field of an option group. The bounds are inclusive and hold for each number of a list."""
    return field(default=default, metadata={"help": help, "metavar": metavar, "minimum": minimum, "maximum": maximum})


def flag(name: str) -> str:
    """How the command line spells an option."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Declaration:
    """All that is declared about one option."""

    name: str
    type: Any
    default: Any
    help: str
    metavar: str | None
    minimum: float | None
    maximum: float | None

    def checked(self, given: Any) -> Any:
        """The given value in the declared type."""
        subject = f"Option {self.name!r} ({flag(self.name)})"
        try:
            value = convert(given, self.type)
        except ValueError as error:
            raise OptionError(f"{subject} {error}") from None
        for number in value if isinstance(value, tuple) else (value,):
            if self.minimum is not None and number < self.minimum:
                raise OptionError(f"{subject} must be at least {self.minimum:g}, not {number:g}.")
            if self.maximum is not None and number > self.maximum:
                raise OptionError(f"{subject} must be at most {self.maximum:g}, not {number:g}.")
        return value


RECIPE = Declaration("recipe", Path, None, "TOML file of options. Options given beside it win.", None, None, None)


@cache
def _declared_by(group: type) -> dict[str, Declaration]:
    types = get_type_hints(group)
    return {f.name: Declaration(f.name, types[f.name], f.default, **f.metadata) for f in fields(group) if f.metadata}


def declarations(*groups: type) -> dict[str, Declaration]:
    """The options of the groups by name, in the order of their declaration."""
    return {name: declared for group in groups for name, declared in _declared_by(group).items()}


def every_option() -> dict[str, Declaration]:
    """The options of all groups in this package."""
    modules = [import_module(f"{__package__}.{m.name}") for m in pkgutil.iter_modules([str(Path(__file__).parent)])]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return declarations(*filter(is_dataclass, classes))


@overload
def resolve(given: Mapping[str, Any], a: type[A], /) -> tuple[A]: ...
@overload
def resolve(given: Mapping[str, Any], a: type[A], b: type[B], /) -> tuple[A, B]: ...
@overload
def resolve(given: Mapping[str, Any], a: type[A], b: type[B], c: type[C], /) -> tuple[A, B, C]: ...
@overload
def resolve(given: Mapping[str, Any], a: type[A], b: type[B], c: type[C], d: type[D], /) -> tuple[A, B, C, D]: ...
def resolve(given: Mapping[str, Any], *groups: type) -> tuple[Any, ...]:
    """One instance of each group, from the given values, then the recipe, then the defaults. None means not given."""
    declared = {"recipe": RECIPE} | declarations(*groups)
    for name in given:
        if name not in declared:
            hint = suggestion(name, declared) or f" The options are: {', '.join(declared)}."
            raise OptionError(f"Unknown option {name!r}.{hint}")
    values = {name: declared[name].checked(value) for name, value in given.items() if value is not None}
    if "recipe" in values:
        values = read_recipe(values["recipe"], {name: known.checked for name, known in every_option().items()}) | values
    return tuple(group(**{name: values[name] for name in declarations(group) if name in values}) for group in groups)
