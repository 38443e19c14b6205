"""Gives a command the options of its option groups."""

import inspect
import re
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from quantkit.cli.startup import load_libraries
from quantkit.options.declare import RECIPE, Declaration, declarations, flag
from quantkit.options.values import alternatives

Command = Callable[..., None]

DATA_HELP = "Samples: a folder of images or of .npy/.npz files, or one such file."


def with_options(*groups: type, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Add the groups' options and --recipe to a command, which receives those that were given as `**options`.

    Values stay text here: the library checks and converts them, as it does for recipes and Python.
    """
    declared = {name: option for name, option in declarations(*groups).items() if name not in without}
    declared = {"recipe": RECIPE} | declared

    def decorate(command: Command) -> Command:
        @wraps(command)
        def bound(**arguments: Any) -> None:
            load_libraries()
            given = {name: arguments.pop(name) for name in declared}
            # The commas of a shape are within one value.
            given = {name: value if name == "shape" else _joined(value) for name, value in given.items()}
            command(**arguments, **{name: value for name, value in given.items() if value not in (None, [])})

        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters = own + [_parameter(option) for option in declared.values()]
        bound.__dict__["__signature__"] = inspect.Signature(parameters)
        bound.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return bound

    return decorate


def metavar(option: Declaration) -> str:
    """What stands for the option's value in help texts. A switch has nothing."""
    kind = alternatives(option.type)[0]
    if get_origin(kind) is tuple:
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return option.metavar or "|".join(map(str, get_args(kind)))
    return option.metavar or {bool: "", int: "N", float: "X", Path: "FILE"}.get(kind, "NAME")


def default_text(option: Declaration) -> str:
    """The default as a user would type it, or nothing when the option is off or unset by default."""
    if option.default is None or option.default is False:
        return ""
    values = option.default if isinstance(option.default, tuple) else (option.default,)
    return ",".join("on" if value is True else str(value) for value in values)


def _parameter(option: Declaration) -> inspect.Parameter:
    kind = alternatives(option.type)[0]
    spelling = flag(option.name)
    typed: Any = str
    if kind is bool:
        typed, spelling = bool, f"{spelling}/--no-{spelling[2:]}"
    elif get_origin(kind) is tuple and get_args(kind)[0] not in (int, float):
        typed = list[str]
    text = f"{option.help}  [default: {default_text(option)}]" if default_text(option) else option.help
    info = typer.Option(spelling, help=text, metavar=metavar(option) or None, show_default=False)
    annotation = Annotated[typed | None, info]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _joined(value: Any) -> Any:
    """Names may be given by repeating the option or with commas. A backslash keeps a comma in a name."""
    if not isinstance(value, list):
        return value
    return [name.replace("\\,", ",") for text in value for name in re.split(r"(?<!\\),", text) if name]
