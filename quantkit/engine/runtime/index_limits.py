"""Inputs that index a table, as tokens do. A kernel cannot fail, so their range is checked before it runs."""

from collections.abc import Mapping

from quantkit.engine.lowering.source import Source
from quantkit.errors import DataError
from quantkit.graph.edit import attribute, dims, is_op, name_of, producer, required_input
from quantkit.graph.traits import RESHAPING_OPS
from quantkit.numerics.affine import Array


def index_limits(source: Source) -> list[tuple[str, int]]:
    """Each such input, and the size of the axis that it indexes."""
    limits = []
    for node in (node for node in source.nodes if is_op(node, "Gather", "GatherElements")):
        table, indices = required_input(node), required_input(node, 1)
        while (earlier := producer(indices, "Cast", *RESHAPING_OPS)) is not None:
            indices = required_input(earlier)
        shape = source.constants.shape(table) if table in source.constants else dims(table)
        axis = attribute(node, "axis", 0)
        if indices.is_graph_input() and shape and axis < len(shape) and isinstance(size := shape[axis], int):
            limits.append((name_of(indices), size))
    return limits


def check_indices(feed: Mapping[str, Array], limits: list[tuple[str, int]]) -> None:
    for name, size in limits:
        for index in (feed[name].min(initial=0), feed[name].max(initial=0)):
            if not -size <= int(index) < size:
                raise DataError(f"Input {name!r} holds the index {index}, but what it indexes has {size} entries.")
