"""The tables of a comparison as text, for the terminal and the report alike."""

from collections.abc import Sequence
from typing import NamedTuple

from quantkit.analysis.report.verdict import db_text, metric_text, size_text
from quantkit.analysis.results import Comparison, LayerError


class Table(NamedTuple):
    """`align` has a '<' or '>' for each column."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str


def output_table(result: Comparison) -> Table:
    """One row for each part of the outputs."""
    rows = [(o.name, db_text(o.sqnr_db), f"{o.cosine:.5f}", f"{o.largest_error:.4g}") for o in result.parts]
    return Table(("Output", "SQNR", "Cosine", "Largest error"), rows, "<>>>")


def ops_text(layer: LayerError) -> str:
    """The layer's op types, cut short where it has many, and the widths of its tensors unless all have 8 bits."""
    ops = layer.ops if len(layer.ops) <= 3 else (layer.ops[0], "...", layer.ops[-1])
    widths = [str(tensor.bits) for tensor in layer.quantized_tensors]
    wide = f" ({' to '.join(dict.fromkeys(widths))} bits)" * ("16" in widths)
    return "+".join(ops) + " (float)" * layer.in_float + wide


def layer_table(layers: Sequence[LayerError]) -> Table:
    """One row a layer. The option holds the name, which can be long, so that comes last and only once."""
    rows = [
        (
            str(layer.depth),
            ops_text(layer),
            db_text(layer.own_sqnr_db),
            db_text(layer.output_sqnr_db),
            db_text(layer.accumulated_sqnr_db),
            f"{layer.clipped_percent:.2f}%",
            "" if layer.range_used_percent is None else f"{layer.range_used_percent:.0f}%",
            layer.option,
        )
        for layer in layers
    ]
    header = (
        "Depth",
        "Ops",
        "Own error",
        "At output",
        "Built up",
        "Clipped",
        "Range used",
        "Option that leaves it in float",
    )
    return Table(header, rows, "><>>>>><")


def model_table(results: Sequence[Comparison]) -> Table:
    """One row a model. A column that no model has a figure for is left out."""
    classes, name = [result.classification for result in results], results[0].metric.name
    columns: dict[str, Sequence[str]] = {
        "Model": [result.model for result in results],
        "Grade": [result.grade for result in results],
        name.capitalize() if name.islower() else name: [
            metric_text(result) for result in results if not result.classification
        ],
        "SQNR": [db_text(result.sqnr_db) for result in results],
        "Agreement": [f"{c.agreement_percent:.1f}%" for c in classes if c],
        "Top-1": [f"{c.top1.quantized_percent:.1f}%" for c in classes if c and c.top1],
        "Speed": [f"{result.speedup:.2f}x" if result.speedup else "" for result in results],
        "In int8": [f"{result.int8_percent:.0f}%" for result in results],
        "Size": [size_text(result.size_bytes) for result in results],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(columns), list(zip(*columns.values(), strict=True)), "<".ljust(len(columns), ">"))
