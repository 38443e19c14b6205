"""`quantkit.compile`: from a quantized model to an object file and its header."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantkit.engine.compiler.check_values import check_input, checksum, input_formula
from quantkit.engine.compiler.names import can_be_included, identifier
from quantkit.engine.compiler.object_file import Arena, object_file
from quantkit.engine.compiler.platforms import select_platform
from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import SIGNATURE, render
from quantkit.engine.compiler.whole_model import whole_model
from quantkit.engine.engine import Engine
from quantkit.engine.kernels.threads import exclusively
from quantkit.engine.ops.operator import Shape
from quantkit.errors import ModelError, OptionError
from quantkit.files import PathLike, atomic_write, check_output
from quantkit.graph.edit import name_of
from quantkit.graph.fixing import set_input_shapes
from quantkit.graph.limits import check_tensor_size
from quantkit.graph.load import ModelSource, load, source_files
from quantkit.numerics.rounding import Rounding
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
    rounding: Rounding | None
    threads: int
    object_bytes: int
    arena_bytes: int
    inputs: list[Port]
    outputs: list[Port]


def compile(
    model: ModelSource,
    output: PathLike,
    *,
    platform: str | None = None,
    cpu: str | None = None,
    threads: int | None = None,
    rounding: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    check_program: bool | None = None,
    recipe: PathLike | None = None,
) -> Compiled:
    """Write `output`, such as net.o, and net.h beside it. They compute what `Engine` does, to the bit.

    `shapes` gives inputs with free sizes their shapes, by name. A free batch is otherwise 1.
    """
    given = {"platform": platform, "cpu": cpu, "threads": threads, "rounding": rounding, "check_program": check_program}
    engine_options, options = resolve(given | {"recipe": recipe}, EngineOptions, CompilationOptions)
    system, instructions = select_platform(options.platform, options.cpu)
    loaded, name = load(model), identifier(Path(output).stem)
    path, header, check = _paths(Path(output), options.check_program, [*source_files(loaded), recipe])
    fixed = _fix_input_shapes(loaded, shapes or {})
    engine = Engine(loaded, 1, engine_options.rounding)
    if not engine.source.runs_natively:
        raise ModelError("The model is not quantized. Make it an int8 one with `quantkit quantize`.")
    table, inputs, outputs = exclusively(lambda: whole_model(engine.source, fixed, instructions, options.threads))
    code = exclusively(lambda: object_file(name, table, [*inputs, *outputs], system))
    compiled = Compiled(
        object_file=path,
        header=header,
        check_program=check,
        name=name,
        platform=system.name,
        cpu=instructions.name,
        rounding=engine_options.rounding,
        threads=table.threads,
        object_bytes=len(code),
        arena_bytes=Arena.of(table, len(inputs) + len(outputs)).size,
        inputs=inputs,
        outputs=outputs,
    )
    contents = {path: code, header: render("header.h", **vars(compiled)).encode()}
    if check:
        contents[check] = _check_program(compiled, engine).encode()
    _write_together(contents)
    return compiled


def _paths(output: Path, with_check: bool, inputs: Sequence[object]) -> tuple[Path, Path, Path | None]:
    """Of the object, the header and the check program."""
    check_output(output, inputs)
    if output.suffix.lower() not in (".o", ".obj"):
        raise OptionError(f"The output is an object file, so {output} must end in .o or .obj.")
    header, check = output.with_suffix(".h"), output.with_name(f"{output.stem}_check.c") if with_check else None
    if check and not can_be_included(header.name):
        raise OptionError(f"The check program could not include a file named {header.name!r}. Choose a plainer name.")
    for path in filter(None, (header, check)):
        check_output(path, inputs)
        # The user named only the object, and may well have a header of their own by that name.
        if path.exists() and path.stat().st_size and not path.read_bytes().startswith(SIGNATURE.encode()):
            raise OptionError(f"{path} would be replaced, but quantkit did not write it. Choose another name.")
    return output, header, check


def _fix_input_shapes(model: ir.Model, given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """A guess at an image's size would end up in the user's program, so only the batch has a default."""
    if not isinstance(given, Mapping):
        raise OptionError(f"shapes= takes a dict from an input's name to its shape, not {given!r}.")
    shapes = {}
    set_input_shapes(model, given)
    for value in model.graph.inputs:
        name, sizes = name_of(value), value.shape
        if sizes is None or not all(isinstance(size, int) for size in sizes[1:]):
            found = "no stated shape" if sizes is None else f"the shape {sizes}"
            raise OptionError(f"Input {name!r} has {found}, but an object is for one size. Give that with --shape.")
        shapes[name] = tuple(size if isinstance(size, int) else 1 for size in sizes)
        check_tensor_size(name, shapes[name])
    set_input_shapes(model, shapes)
    return shapes


def _check_program(compiled: Compiled, engine: Engine) -> str:
    """Every instruction set gives the same bits, so this machine's can say what the device must find."""
    results = engine.run(None, {port.name: check_input(port.shape, port.dtype) for port in compiled.inputs})
    formulas = [input_formula(port.dtype) for port in compiled.inputs]
    return render("check.c", **vars(compiled), input_formulas=formulas, checksums=list(map(checksum, results)))


def _write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are written, since an old header would give a new object too small an arena."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path))
            file.write(content)
            file.flush()
