"""Small questions about, and edits of, an onnx-ir graph."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.numerics.affine import Array

Dims = tuple[int | str, ...]


def constant(value: ir.Value | None) -> Array | None:
    """The contents of an initializer, which callers must not write to; None for any other value."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def new_constant(name: str, array: Array | np.generic) -> ir.Value:
    """A value that holds the array, ready for `graph.register_initializer`."""
    tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)


def name_of(item: ir.Value | ir.Node) -> str:
    """The name of a tensor or node; in a loaded model each has one."""
    return item.name or ""


def describe(node: ir.Node) -> str:
    """A node as messages name it."""
    return f"node {node.name!r} ({node.domain + '.' if node.domain else ''}{node.op_type})"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, with lists as tuples."""
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    return tuple(value) if isinstance(value, list) else value


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be absent or empty."""
    return node.inputs[index] if index < len(node.inputs) else None


def required_input(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op cannot go without."""
    value = node.inputs[index]
    assert value is not None, f"{describe(node)} lacks input {index}"
    return value


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is one of the named standard ops."""
    return node is not None and node.domain == "" and node.op_type in op_types


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes the value, if it is one of the named standard ops."""
    node = value.producer() if value is not None else None
    return node if is_op(node, *op_types) else None


def is_used(value: ir.Value) -> bool:
    """Whether a node reads the value, or it is an output."""
    return value.is_graph_output() or bool(value.uses())


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads the value, if there is a single read and the value is no output."""
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None


def private_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Like `producer`, for a value that has a single reader and so may be rewritten away."""
    return producer(value, *op_types) if value is not None and sole_consumer(value) is not None else None


def dims(value: ir.Value | None) -> Dims | None:
    """The shape, with a name for each free size: equal names mean equal sizes. None if the rank is unknown."""
    if value is None or value.shape is None:
        return None
    names = [dim if isinstance(dim, int) else dim.value for dim in value.shape.dims]
    # Exporters write "?" for sizes that have nothing to do with each other.
    return tuple(f"{value.name}:{axis}" if dim in (None, "", "?") else dim for axis, dim in enumerate(names))


def rank(value: ir.Value | None) -> int | None:
    """The number of axes, if known."""
    return None if value is None or value.shape is None else len(value.shape)


def is_float(value: ir.Value | None) -> bool:
    """Whether the value is known to be float32."""
    return value is not None and value.dtype == ir.DataType.FLOAT


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    """The graphs that a node such as If or Loop holds."""
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and the bodies inside it, at any depth."""
    yield graph
    for node in graph:
        for body in bodies(node):
            yield from all_graphs(body)


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes of a graph and of the bodies inside it."""
    return [node for inner in all_graphs(graph) for node in inner]


def values_read(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values that its bodies take from outside."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        inside = [*body.outputs, *(value for inner in body for value in values_read(inner))]
        values += [value for value in inside if value.graph is not body]
    return values


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """The inputs, initializers and node outputs of one graph."""
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    return {value.name: value for value in values if value.name}


def nodes_behind(values: Iterable[ir.Value], stop_at: Container[ir.Node] = ()) -> set[ir.Node]:
    """The nodes that the values depend on, as far back as those in `stop_at`, which are left out."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and node not in stop_at:
            found.add(node)
            pending += values_read(node)
    return found


def nodes_needed(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that the values depend on, in the graph's order."""
    return list(filter(nodes_behind(values).__contains__, graph))


def _reads_values(node: ir.Node) -> bool:
    return not is_op(node, "Shape", "Size")


def values_leading_to(
    graph: ir.Graph, ends: Container[ir.Node], through: Callable[[ir.Node], bool] = _reads_values
) -> set[ir.Value]:
    """The tensors that reach one of `ends` through the accepted nodes; by default, all that read more than a shape."""
    leading: set[ir.Value] = set()
    for node in reversed(graph):
        if node in ends or (not leading.isdisjoint(node.outputs) and through(node)):
            leading.update(values_read(node))
    return leading


def become(
    node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, ir.Attr] = {}
) -> None:
    """Make a node another op, which keeps its name and its outputs."""
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update(attributes)
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def remove_if_unused(node: ir.Node) -> None:
    """Remove a node that nothing reads, and then the nodes and initializers that only it read."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        read = values_read(node)
        for reader in [node, *(inner for body in bodies(node) for inner in all_nodes(body))]:
            for index in range(len(reader.inputs)):
                reader.replace_input_with(index, None)
        node.graph.remove(node)
        for value in read:
            if (source := value.producer()) is not None:
                pending.append(source)
            elif value.is_initializer() and value.graph is not None and not is_used(value):
                del value.graph.initializers[name_of(value)]


def remove_unused(graph: ir.Graph) -> None:
    """Remove every node and initializer that no output depends on."""
    for node in reversed(list(graph)):
        remove_if_unused(node)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]
