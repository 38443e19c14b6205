"""`quantkit run`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.binding import DATA_HELP, with_options
from quantkit.cli.console import plain, say, warn
from quantkit.cli.progress import show_progress
from quantkit.data.progress import Progress
from quantkit.files import check_kind, check_output
from quantkit.options.data import LABEL_OPTIONS, DataOptions
from quantkit.options.declare import resolve
from quantkit.options.engine import EngineOptions

if TYPE_CHECKING:
    from quantkit.data.dataset import Batch

_BATCHES_CHECKED = 8


@with_options(EngineOptions, DataOptions, without=LABEL_OPTIONS)
def run(
    model: Annotated[Path, typer.Argument(help="Any ONNX model, or a .tflite file.")],
    data: Annotated[Path, typer.Option(help=DATA_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    **options: Any,
) -> None:
    """Run a model in the engine, and write one array for each output, with the samples along axis 0."""
    from quantkit.analysis.diagnostics.input_range import range_warnings
    from quantkit.data.dataset import open_dataset
    from quantkit.engine.engine import Engine
    from quantkit.engine.recording import record_outputs
    from quantkit.graph.load import input_specs, load, source_files
    from quantkit.parallel.mapping import peek

    engine_options, data_options = resolve(options, EngineOptions, DataOptions)
    loaded = load(model)
    check_output(output, [*source_files(loaded), data, options.get("recipe")])
    check_kind(output, ".npz")
    dataset = open_dataset(data, input_specs(loaded), data_options)
    first, batches = peek(dataset, _BATCHES_CHECKED)
    for warning in range_warnings(loaded, [batch.feed for batch in first]):
        warn(warning)
    engine = Engine(loaded, **vars(engine_options))
    # In low memory mode the engine repacks 4-bit weights, and this would keep the larger form alive.
    del loaded
    if engine.adapter:
        warn(f"Running on {engine.adapter}.")
    with show_progress() as progress:
        written = record_outputs(engine, _counted(batches, dataset.count, progress), output)
    say(f"Wrote {output}, from {dataset.count} samples:")
    for name, arrays in written.items():
        say(f"  {plain(name)}: {_described(name, arrays)}")


def _counted(batches: Iterable["Batch"], total: int | None, progress: Progress) -> Iterator["Batch"]:
    done = 0
    for batch in batches:
        progress("Running", done, total)
        yield batch
        done += batch.count


def _described(name: str, arrays: Mapping[str, tuple[int, ...]]) -> str:
    if name in arrays:
        return str(list(arrays[name]))
    first, *_, last = map(plain, arrays)
    return f"its shape varies, so there is one array a call, {first} to {last}"
