"""`quantkit compile`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quantkit.cli.binding import with_options
from quantkit.cli.console import say
from quantkit.options.compilation import CompilationOptions
from quantkit.options.engine import EngineOptions


@with_options(CompilationOptions, EngineOptions, without=("device", "memory"))
def compile(
    model: Annotated[Path, typer.Argument(help="A quantized .onnx or .tflite file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The object file to write, such as net.o.")],
    shape: Annotated[list[str] | None, typer.Option(metavar="[NAME=]N,...", help="An input's shape.")] = None,
    **options: Any,
) -> None:
    """Write a quantized model as an object file and a C header, which need no Python and no runtime."""
    from quantkit.engine.compiler.compile import compile
    from quantkit.graph.edit import name_of
    from quantkit.graph.fixing import named_shapes
    from quantkit.graph.load import load

    loaded = load(model)
    shapes = named_shapes(shape or (), [name_of(value) for value in loaded.graph.inputs])
    compiled = compile(loaded, output, shapes=shapes, **options)
    say(f"Wrote {compiled.object_file}: {compiled.object_bytes} bytes, arena {compiled.arena_bytes}, {compiled.cpu}")
