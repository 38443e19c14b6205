"""`quantkit.compile`: from a quantized model to an object file and its header."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.engine.compiler.check_values import check_feed, checksum, input_formula
from quantkit.engine.compiler.names import identifier
from quantkit.engine.compiler.object_file import Arena, object_file
from quantkit.engine.compiler.platforms import select_platform
from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import render
from quantkit.engine.compiler.whole_model import whole_model
from quantkit.engine.engine import Engine
from quantkit.engine.inspection import example_shapes
from quantkit.engine.kernels.threads import exclusively
from quantkit.errors import ModelError, OptionError
from quantkit.files import PathLike, atomic_write, check_output
from quantkit.graph.load import ModelSource, load, source_files
from quantkit.options.compilation import CompilationOptions
from quantkit.options.declare import resolve
from quantkit.options.engine import EngineOptions


@dataclass(frozen=True)
class Compiled:
    """What was written. `name` starts each symbol, and `threads` is how many can share one call."""

    object_file: Path
    header: Path
    check_program: Path | None
    name: str
    platform: str
    cpu: str
    threads: int
    object_bytes: int
    arena_bytes: int
    inputs: list[Port]
    outputs: list[Port]


def compile(
    model: ModelSource, output: PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None, **options: Any
) -> Compiled:
    """Write `output`, such as net.o, and net.h beside it. They compute what `Engine` does, to the bit.

    The options are `platform`, `cpu`, `threads`, `rounding` and `check_program`. `shapes` fixes inputs' free sizes.
    """
    own, engine_options = resolve(options, CompilationOptions, EngineOptions)
    platform, cpu = select_platform(own.platform, engine_options.cpu)
    loaded, path = load(model), Path(output)
    if path.suffix.lower() not in (".o", ".obj"):
        raise OptionError(f"The output is an object file, so {path} must end in .o or .obj.")
    header, check = path.with_suffix(".h"), path.with_name(f"{path.stem}_check.c") if own.check_program else None
    for each in filter(None, (path, header, check)):
        check_output(each, [*source_files(loaded), options.get("recipe")])
    engine = Engine(loaded, threads=1, rounding=engine_options.rounding)
    source, name = engine._source, identifier(path.stem)
    if not source.has_integer_work:
        raise ModelError("The model has no quantized activations. Quantize it first, with `quantkit quantize`.")
    fixed = example_shapes(engine.get_inputs(), shapes or {})
    table, inputs, outputs = exclusively(lambda: whole_model(source, fixed, cpu, engine_options.threads or 1))
    code = exclusively(lambda: object_file(name, table, [*inputs, *outputs], platform))
    arena = Arena.of(table, len(inputs) + len(outputs))
    compiled = Compiled(
        path, header, check, name, platform.name, cpu.name, table.threads, len(code), arena.size, inputs, outputs
    )
    contents = {path: code, header: render("header.h", **vars(compiled)).encode()}
    if check:
        sums = list(map(checksum, engine.run(None, check_feed(inputs))))
        formulas = list(map(input_formula, inputs))
        contents[check] = render("check.c", **vars(compiled), input_formulas=formulas, checksums=sums).encode()
    # No file is replaced until all are written: an old header would give a new object the wrong arena.
    with ExitStack() as stack:
        for each, content in contents.items():
            file = stack.enter_context(atomic_write(each))
            file.write(content)
            file.flush()
    return compiled
