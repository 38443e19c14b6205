"""Cuts a very large graph into pieces that run in turn: ONNX Runtime's start-up grows faster than a graph does."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import nodes_behind, values_read


class Piece(NamedTuple):
    """Nodes in running order, and the values of theirs that the caller or a later piece wants."""

    nodes: list[ir.Node]
    outputs: list[ir.Value]


def cut(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], size: int) -> list[Piece]:
    """Pieces of `size` nodes of like depth, so that few tensors pass between them.

    What only prepares constants, as a weight's DequantizeLinear does, goes with each piece that reads it.
    """
    depths = _depths(nodes)
    order = {node: place for place, node in enumerate(nodes)}
    running = sorted(depths, key=depths.__getitem__)
    wanted, pieces = set(outputs), list[Piece]()
    for start in reversed(range(0, max(len(running), 1), size)):
        band = running[start : start + size]
        given = [value for node in band for value in node.outputs if value in wanted]
        if not pieces:
            given += [value for value in outputs if value.producer() not in depths]
        read = [value for node in band for value in values_read(node)]
        wanted.update(read)
        pieces.append(Piece(sorted({*band, *nodes_behind([*given, *read], depths)}, key=order.__getitem__), given))
    return pieces[::-1]


def _depths(nodes: Sequence[ir.Node]) -> dict[ir.Node, int]:
    """The longest path from an input to each node that depends on one."""
    depths: dict[ir.Node, int] = {}
    for node in nodes:
        sources = [value.producer() for value in values_read(node) if value.const_value is None]
        before = [0 if source is None else depths[source] for source in sources if source is None or source in depths]
        if before:
            depths[node] = max(before) + 1
    return depths
