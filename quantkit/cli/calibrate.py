"""`quantkit calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quantkit.cli.binding import DATA_HELP, with_options
from quantkit.cli.console import say
from quantkit.cli.progress import show_progress
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import LABEL_OPTIONS, DataOptions

Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers read the data and do the work."),
]


@with_options(CalibrationOptions, DataOptions, without=LABEL_OPTIONS)
def calibrate(
    model: Annotated[Path, typer.Argument(help="The float ONNX model.")],
    data: Annotated[Path, typer.Option(help=DATA_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON table to write.")],
    scheduler: Scheduler = None,
    **options: Any,
) -> None:
    """Measure a float model's activation ranges, and write them as a table for `quantize --calibration`."""
    from quantkit.calibration.calibrate import calibrate as calibrate_model

    with show_progress() as progress:
        table = calibrate_model(model, data, output, progress=progress, scheduler=scheduler, **options)
    say(f"Wrote {output}: {table.method} ranges of {len(table.tensors)} tensors, from {table.samples} samples.")
