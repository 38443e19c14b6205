"""Keeps docs/commands.md in step with the commands. Run this file to rewrite its option tables."""

import os
import re
from pathlib import Path

import typer

from quantkit.cli.app import app
from quantkit.options.data import DataOptions
from quantkit.options.declare import every_option, resolve

MANUAL = Path(__file__).parents[2] / "docs/commands.md"
START_OF_TABLES = "<!-- The rest is written by tests/cli/test_manual.py. -->\n"


def row(parameter):
    spelling = ", ".join(parameter.opts + parameter.secondary_opts)
    value = "" if parameter.is_flag else " " + (parameter.metavar or "PATH")
    meaning = re.sub(r"\s+\[default: (.*)\]$", r" Default: `\1`.", parameter.help or "")
    cells = [f"`{spelling}{value}`", meaning, "yes" if parameter.name in every_option() else ""]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def option_tables():
    """One table for each set of commands that share options."""
    takers = {}
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            if parameter.param_type_name == "option":
                takers.setdefault(row(parameter), []).append(f"`{name}`")
    tables = {}
    for line, names in sorted(takers.items(), key=lambda entry: len(entry[1])):
        tables.setdefault(", ".join(names), []).append(line)
    head = "| Option | Meaning | In a recipe |\n|---|---|---|\n"
    return "".join(f"\n### {names}\n\n{head}" + "\n".join(lines) + "\n" for names, lines in tables.items())


def current_manual():
    return MANUAL.read_text(encoding="utf-8").partition(START_OF_TABLES)[0] + START_OF_TABLES + option_tables()


def test_the_option_tables_are_current():
    assert MANUAL.read_text(encoding="utf-8") == current_manual(), f"Run: python {os.path.relpath(__file__)}"


def test_every_declared_option_is_on_a_command():
    commands = typer.main.get_command(app).commands.values()
    assert set(every_option()) <= {parameter.name for command in commands for parameter in command.params}


def test_the_example_recipe_is_valid(tmp_path):
    example = re.search(r"```toml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "recipe.toml").write_text(example, encoding="utf-8")
    assert resolve({"recipe": tmp_path / "recipe.toml"}, DataOptions)[0].labels == tmp_path / "val.txt"


if __name__ == "__main__":
    MANUAL.write_text(current_manual(), encoding="utf-8")
