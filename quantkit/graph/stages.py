"""Runs a model on many samples a few nodes at a time, stopping at the input of each layer."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_op, name_of, values_read
from quantkit.graph.session import EXACT_KERNELS, Session
from quantkit.numerics.affine import Array

_TASKS = 8


def run_in_stages(
    graph: ir.Graph, stops: Sequence[ir.Value], feeds: Sequence[Feed], pool: Executor, exact: bool
) -> Iterator[list[Array]]:
    """Each stop's value for every feed. Nodes run only when a stop needs them, with the weights that they then have."""
    states = [dict(feed) for feed in feeds]
    stages, original = _stages(graph, stops), set(graph)
    last_read = {name_of(value): index for index, (_, reads) in enumerate(stages) for value in reads}
    for index, (stop, (nodes, _)) in enumerate(zip(stops, stages, strict=True)):
        if nodes:
            made = [name_of(value) for node in nodes for value in node.outputs]
            kept = {name for name in (*made, *states[0]) if last_read.get(name, -1) > index or name == stop.name}
            needed = [*_dequantizers(nodes, original), *nodes]
            session = Session.of_nodes(
                needed, [name for name in made if name in kept], config=EXACT_KERNELS if exact else {}
            )
            list(pool.map(partial(_advance, session, kept), (states[task::_TASKS] for task in range(_TASKS))))
        yield [state[name_of(stop)] for state in states]


def _advance(session: Session, kept: set[str], states: list[Feed]) -> None:
    for state in states:
        # A copy, since a result would keep all of its session's memory alive.
        state.update({name: x.copy() if isinstance(x, np.ndarray) else x for name, x in session.run(state).items()})
        for name in state.keys() - kept:
            del state[name]


def _stages(graph: ir.Graph, stops: Sequence[ir.Value]) -> list[tuple[list[ir.Node], list[ir.Value]]]:
    """For each stop, the nodes that no earlier stop needed, and the earlier values that they read."""
    order = {node: index for index, node in enumerate(graph)}
    done: set[ir.Node] = set()
    stages = []
    for stop in stops:
        nodes, reads, pending = set[ir.Node](), [stop], [stop]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or node in done:
                reads.append(value)
            elif node not in nodes:
                # Dequantizing is repeated wherever it is needed, so that what is kept between stages has 8 bits.
                nodes.update(() if is_op(node, "DequantizeLinear") else (node,))
                pending += values_read(node)
        done |= nodes
        stages.append((sorted(nodes, key=order.__getitem__), reads))
    return stages


def _dequantizers(nodes: Sequence[ir.Node], original: set[ir.Node]) -> list[ir.Node]:
    """What dequantizes the nodes' inputs, and what has been added since the start to give them their weights."""
    sources = dict.fromkeys(value.producer() for node in nodes for value in values_read(node))
    found = [node for node in sources if node is not None and (is_op(node, "DequantizeLinear") or node not in original)]
    return [*_dequantizers(found, original), *found] if found else []
