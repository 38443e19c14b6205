"""`quantkit compile`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.binding import with_options
from quantkit.cli.console import plain, say
from quantkit.errors import ModelError
from quantkit.options.compilation import CompilationOptions
from quantkit.options.engine import EngineOptions

if TYPE_CHECKING:
    import onnx_ir as ir

    from quantkit.engine.compiler.compile import Compiled

_SHAPE_HELP = "The shape of an input with free sizes, such as 1,3,480,640. A free batch is otherwise 1."
_REFERENCE_HELP = "The float model, to time against. Without it, one is estimated from the quantized file."


@with_options(EngineOptions, CompilationOptions, without=("device", "memory"))
def compile(
    model: Annotated[Path, typer.Argument(help="A quantized .onnx or .tflite file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The object, such as net.o, with net.h beside it.")],
    shape: Annotated[list[str] | None, typer.Option(metavar="[NAME=]N,...", help=_SHAPE_HELP)] = None,
    reference: Annotated[Path | None, typer.Option(help=_REFERENCE_HELP)] = None,
    **options: Any,
) -> None:
    """Write a quantized model as an object file and a C header, which need no Python and no runtime."""
    from quantkit.analysis.compiled_speed import paired
    from quantkit.analysis.models import NamedModel
    from quantkit.engine.compiler.compile import compile as compile_model
    from quantkit.graph.edit import name_of
    from quantkit.graph.fixing import named_shapes

    quantized = NamedModel.of(model, "")
    pair = paired(NamedModel.of(reference, ""), quantized) if reference else None
    shapes = named_shapes(shape or (), [name_of(value) for value in quantized.model.graph.inputs])
    compiled = compile_model(quantized.model, output, shapes=shapes, **options)
    for label, text in _facts(compiled, options.get("threads") or 1):
        _say_row(label, text)
    _say_row("Speed", _speed(compiled, quantized.model, pair))


def _say_row(label: str, text: object) -> None:
    say(f"{label:10}{plain(text)}")


def _facts(compiled: "Compiled", threads: int) -> Iterator[tuple[str, object]]:
    from rich.filesize import decimal

    from quantkit.engine.compiler.platforms import PLATFORMS
    from quantkit.targets.file import Port

    paths = compiled.object_file, compiled.header, compiled.check_program
    cpus = [cpu.name for cpu in reversed(PLATFORMS[compiled.platform].cpus)]
    newer = ", ".join(cpus[cpus.index(compiled.cpu) + 1 :])
    yield "Wrote", ", ".join(str(path) for path in paths if path)
    yield "For", f"{compiled.platform} with {compiled.cpu}" + f"; newer CPUs can take --cpu {newer}" * bool(newer)
    yield "Size", decimal(compiled.object_bytes, precision=2)
    yield "Arena", decimal(compiled.arena_bytes, precision=2)
    if max(compiled.threads, threads) > 1:
        too_small = ", since the model is too small for more" * (compiled.threads < threads)
        yield "Threads", f"up to {compiled.threads} can share a call{too_small}"
    for label, ports in (("Input", compiled.inputs), ("Output", compiled.outputs)):
        for port in ports:
            scale = None if (port.scale, port.zero_point) == (1, 0) else port.scale
            yield label, Port(port.name, port.shape, port.dtype, port.layout, scale, port.zero_point)


def _speed(compiled: "Compiled", model: "ir.Model", pair: "tuple[ir.Model, ir.Model] | None") -> str:
    from quantkit.analysis.compiled_speed import compiled_speed, runs_here, with_stand_in

    if not runs_here(compiled):
        program = compiled.check_program or "the program that --check-program writes"
        return f"not measured, as this machine cannot run it; {program} times it on the device"
    try:
        speed = compiled_speed(compiled, *(pair or with_stand_in(model, compiled)))
    except ModelError as error:
        return f"not measured, as the model does not run in float. {error}"
    times = f"{speed.latency_ms:.3g} ms against {speed.float_latency_ms:.3g} in ONNX Runtime, from Python on one thread"
    if pair:
        return f"{speed.speedup:.2f}x float: {times}"
    caveat = "That is this file's graph in float; --reference times the original"
    return f"about {speed.speedup:.1f}x float: {times}. {caveat}"
