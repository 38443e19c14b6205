"""The `quantkit` command and its sub-commands."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from quantkit.cli.calibrate import calibrate
from quantkit.cli.compare import compare
from quantkit.cli.compile import compile
from quantkit.cli.console import plain, say
from quantkit.cli.inspect import inspect
from quantkit.cli.quantize import quantize
from quantkit.cli.run import run

# Plain help: rich would take most of the start-up time, and would read brackets in the text as markup.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


class _Command(TyperCommand):
    """Says how to give what was probably meant by a word that is left over."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, args):
            more = f" and {len(extra) - 1} more" if extra[1:] else ""
            ctx.fail(
                f"Unexpected argument '{plain(extra[0])}'{more}. Give samples as one file or folder after --data, "
                "join an option's values with commas, and quote a path that has spaces."
            )
        return extra


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"quantkit {version('quantkit')}")
        raise typer.Exit


def _show_help(context: typer.Context, asked: bool) -> None:
    if asked:
        say(context.get_help())
        raise typer.Exit


# With its own help option here, typer would load pydantic on the way to a command's help, which doubles its time.
@app.callback(add_help_option=False)
def quantkit(
    help: Annotated[
        bool, typer.Option("-h", "--help", callback=_show_help, is_eager=True, help="Show this message and exit.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Int8 post-training quantization of ONNX CNNs."""


for command in (quantize, calibrate, compare, inspect, run, compile):
    app.command(cls=_Command, no_args_is_help=True, short_help=command.__doc__)(command)
