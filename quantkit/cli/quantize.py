"""`quantkit quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quantkit.cli.binding import DATA_HELP, with_options
from quantkit.cli.console import say
from quantkit.cli.progress import show_progress
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions


@with_options(QuantizationOptions, EvaluationOptions, CalibrationOptions, DataOptions)
def quantize(
    model: Annotated[Path, typer.Argument(help="The float ONNX model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx or .tflite file to write.")],
    data: Annotated[Path | None, typer.Option(help=DATA_HELP)] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A table from `quantkit calibrate`. Add --data to fit the weights too.")
    ] = None,
    **options: Any,
) -> None:
    """Quantize a float model to a standard int8 file: QDQ ONNX, or .tflite."""
    from quantkit.quantization.quantize import quantize as quantize_model

    with show_progress() as progress:
        result = quantize_model(model, data, output, calibration=calibration, progress=progress, **options)
    say(f"Wrote     {output}\n{result.summary}")
