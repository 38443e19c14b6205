"""One self-contained HTML page for a comparison: the verdict first, then where the error comes from."""

from collections.abc import Iterable, Sequence

from quantkit.analysis.outputs import OutputsJob
from quantkit.analysis.report import charts, tables, verdict
from quantkit.analysis.report.pictures import Picture, pictures
from quantkit.analysis.report.templates import TEMPLATES
from quantkit.analysis.results import Comparison
from quantkit.evaluation.results import SampleError
from quantkit.evaluation.runtimes import Run, Runtime
from quantkit.evaluation.scorer import Scorer
from quantkit.files import PathLike, atomic_write
from quantkit.options.data import DataOptions


def write_report(
    results: Sequence[Comparison],
    job: OutputsJob,
    path: PathLike,
    inputs: Iterable[object],
    reading: DataOptions,
) -> None:
    """Write the page atomically, and never over one of `inputs`. The `job`'s models run again on the worst samples."""
    run_float, drawn = Runtime().open(job.reference, arena=False).run, []
    for result, (model, runtime) in zip(results, job.candidates, strict=True):
        run = runtime.open(model, arena=False).run
        drawn.append([(worst, _drawn(job.scorer, worst, run_float, run, reading)) for worst in result.worst_samples])
    template = TEMPLATES.get_template("page.html")
    page = template.render(results=results, drawn=drawn, charts=charts, tables=tables, words=verdict)
    with atomic_write(path, inputs=inputs) as file:
        file.write(page.encode())


def _drawn(scorer: Scorer, worst: SampleError, run_float: Run, run: Run, reading: DataOptions) -> list[Picture]:
    assert worst.batch is not None
    samples = scorer.split(worst.batch, run_float(worst.batch.feed), run(worst.batch.feed))
    return pictures(scorer.task, next(sample for names, sample in samples if ", ".join(names) == worst.name), reading)
