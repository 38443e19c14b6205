"""One self-contained HTML page for a comparison: the verdict first, then where the error comes from."""

from collections.abc import Iterable, Sequence
from importlib.resources import files

from quantkit.analysis.report import charts
from quantkit.analysis.report.markup import element, text
from quantkit.analysis.report.tables import Table, layer_table, model_table, ops_text, output_table
from quantkit.analysis.report.verdict import RUNTIME_NAMES, Verdict, costliest, db_text, size_text
from quantkit.analysis.results import Comparison, LayerError
from quantkit.files import PathLike, atomic_write

_CLOSE_UPS = 5
_OPEN_ROWS = 15
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_report(results: Sequence[Comparison], path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Write the page atomically, and never over one of `inputs`."""
    style = element("style", files("quantkit.analysis.report").joinpath("page.css").read_text(encoding="utf-8"))
    title = element("title", text(f"quantkit: {', '.join(result.model for result in results)}"))
    overview = _section("Models side by side", _table(model_table(results))) if len(results) > 1 else ""
    body = element("body", element("main", overview, *map(_article, results)))
    with atomic_write(path, inputs=inputs) as file:
        file.write(f"<!doctype html>{element('html', element('head', _HEAD, title, style), body, lang='en')}".encode())


def _article(result: Comparison) -> str:
    parts = [_verdict(result)]
    if result.layers:
        parts += [_by_depth(result), _close_ups(result.layers), _all_layers(result.layers)]
    return element("article", *parts, _section("Outputs", _table(output_table(result))))


def _section(heading: str, *markup: str) -> str:
    return element("section", element("h2", text(heading)), *markup)


def _note(words: str) -> str:
    return element("p", text(words), class_="note")


def _legend(**meanings: str) -> str:
    keys = (element("span", element("i", class_=style), text(words)) for style, words in meanings.items())
    return element("p", *keys, class_="legend")


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        styles = ("number" if side == ">" else "name" for side in table.align)
        return element("tr", *(element(tag, text(c), class_=style) for c, style in zip(cells, styles, strict=True)))

    body = element("tbody", *(row("td", cells) for cells in table.rows))
    return element("div", element("table", element("thead", row("th", table.header)), body), class_="scroll")


def _verdict(result: Comparison) -> str:
    verdict = Verdict.of(result)
    answers = {"Still right?": text(verdict.accuracy), "Faster?": text(verdict.speed)}
    for question, blame in zip(("Worst layer?", "Costliest layer?"), verdict.layers, strict=False):
        answers[question] = text(f"{blame.sentence} ") + element("code", text(blame.option))
    alerts = (element("p", text(words), class_="alert") for words in (*result.failures, *result.warnings))
    return element(
        "header",
        element("h1", text(verdict.headline)),
        _note(f"{result.model} against {result.float_model}, in {RUNTIME_NAMES[result.runtime]}"),
        *alerts,
        element("div", *_tiles(result), class_="tiles"),
        element("dl", *(element("dt", text(q)) + element("dd", a) for q, a in answers.items())),
        *map(_note, result.notes),
        class_=verdict.grade if result.passed else "poor",
    )


def _tiles(result: Comparison) -> list[str]:
    tiles = {"SQNR": db_text(result.sqnr_db)}
    if classes := result.classification:
        tiles["same top class"] = f"{classes.agreement_percent:.1f}%"
        if classes.top1:
            tiles[f"top-1; float {classes.top1.float_percent:.1f}%"] = f"{classes.top1.quantized_percent:.1f}%"
    tiles["the speed of float"] = f"{result.speedup:.2f}x"
    tiles["of the work in int8"] = f"{result.int8_percent:.0f}%"
    tiles[f"float {size_text(result.float_size_bytes)}"] = size_text(result.size_bytes)
    return [element("div", element("b", text(figure)), text(words)) for words, figure in tiles.items()]


def _by_depth(result: Comparison) -> str:
    marked = min(_CLOSE_UPS, 1 + len(result.layers) // 8)
    return _section(
        "Error by depth",
        _note(
            "A bar is the error that a layer adds when its inputs are exact, and a dot what that alone does to the "
            f"outputs. The line is all the error in the layer's result. Measured on {result.layer_samples} samples. "
            "Point at a bar for the layer's name."
        ),
        _legend(
            bar="own error", worst="own error of the worst layers, by rank", dot="at the output", line="built-up error"
        ),
        element("div", charts.error_by_depth(result.layers, marked), class_="scroll wide"),
    )


def _close_ups(layers: Sequence[LayerError]) -> str:
    other = costliest(layers)
    shown = [(rank, layer) for rank, layer in enumerate(layers, 1) if rank <= _CLOSE_UPS or layer is other]
    return _section(
        "The worst layers",
        _note(
            "Values far narrower than their range waste levels; values past it are clipped, which does no harm where "
            "an activation is flat. Weights in the file differ from the float ones where channels were equalized."
        ),
        *(_close_up(rank, layer) for rank, layer in shown),
    )


def _close_up(rank: int, layer: LayerError) -> str:
    figures = [
        _figure(
            f"{tensor.name}: range {tensor.low:.3g} to {tensor.high:.3g}, {tensor.clipped_percent:.2f}% clipped",
            charts.histogram(tensor),
            _legend(bar="float values", range="chosen range", worst="outside it"),
        )
        for tensor in layer.quantized_tensors
    ]
    if layer.weights:
        legend = _legend(bar="float model", stored="quantized file")
        figures.append(_figure("Weight range by channel", charts.weights_by_channel(layer.weights), legend))
    errors = f"own error {db_text(layer.own_sqnr_db)}, built up {db_text(layer.accumulated_sqnr_db)}"
    errors += "" if layer.output_sqnr_db is None else f", at the output {db_text(layer.output_sqnr_db)}"
    return element(
        "div",
        element("h3", element("span", str(rank)), text(layer.name)),
        element(
            "p", text(f"{ops_text(layer)} at depth {layer.depth}: {errors}. "), element("code", text(layer.option))
        ),
        element("div", *figures, class_="figures"),
        class_="layer",
    )


def _figure(caption: str, *markup: str) -> str:
    return element("figure", element("figcaption", text(caption)), *markup)


def _all_layers(layers: Sequence[LayerError]) -> str:
    shown = len(layers) if len(layers) <= 2 * _OPEN_ROWS else _OPEN_ROWS
    parts = [_table(layer_table(layers[:shown]))]
    if rest := layers[shown:]:
        parts.append(element("details", element("summary", f"The other {len(rest)} layers"), _table(layer_table(rest))))
    return _section("Layers, worst first", *parts)
