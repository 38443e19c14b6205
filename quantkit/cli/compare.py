"""`quantkit compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.binding import DATA_HELP, with_options
from quantkit.cli.calibrate import Scheduler
from quantkit.cli.console import plain, say, say_json, say_table, warn
from quantkit.cli.progress import show_progress
from quantkit.errors import BudgetError
from quantkit.options.comparison import ComparisonOptions
from quantkit.options.data import DataOptions
from quantkit.options.engine import EngineOptions
from quantkit.options.evaluation import EvaluationOptions

if TYPE_CHECKING:
    from quantkit.analysis.results import Comparison


@with_options(ComparisonOptions, EvaluationOptions, EngineOptions, DataOptions, without=("threads",))
def compare(
    float_model: Annotated[Path, typer.Argument(metavar="FLOAT", help="The float ONNX model.")],
    quantized: Annotated[list[Path], typer.Argument(help="Models made from it, by any quantizer.")],
    data: Annotated[Path, typer.Option(help=DATA_HELP)],
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write a page with charts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON, with every layer.")] = False,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="How many of the worst layers to print.")] = 10,
    scheduler: Scheduler = None,
    **options: Any,
) -> None:
    """Show whether a quantized model is still right, whether it is faster, and which layer is at fault."""
    from quantkit.analysis.comparison import compare as compare_models

    with show_progress() as progress:
        results = compare_models(
            float_model, quantized, data, report=report, progress=progress, scheduler=scheduler, **options
        )
    if as_json:
        records = [result.to_dict() for result in results]
        say_json(records[0] if len(records) == 1 else {"passed": all(r.passed for r in results), "models": records})
    else:
        _show(results, worst)
        if report:
            say(f"\nWrote {plain(report)}.")
    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        warn(f"Warning: {plain(warning)}")
    if failures := [plain(f"{result.model}: {failure}") for result in results for failure in result.failures]:
        raise BudgetError("\n".join(failures))


def _show(results: "list[Comparison]", worst: int) -> None:
    from quantkit.analysis.report.tables import layer_table, model_table, output_table
    from quantkit.analysis.report.verdict import Verdict, by_harm

    for position, result in enumerate(results):
        verdict = Verdict.of(result)
        say("\n" * bool(position) + plain(f"{result.model}: {verdict.headline}."))
        for line in (verdict.accuracy, verdict.speed, *map(" ".join, verdict.layers), *result.notes):
            say(f"  {plain(line)}")
        if result.parts:
            say()
            say_table(*output_table(result))
        if layers := by_harm(result.layers)[:worst]:
            say(f"\nThe {len(layers)} worst of {len(result.layers)} layers, on {result.layer_samples} samples:")
            say_table(*layer_table(layers))
    if len(results) > 1:
        say()
        say_table(*model_table(results))
