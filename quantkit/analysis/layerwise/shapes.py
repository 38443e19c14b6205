"""Checks the matches by shape, without holding the tensors."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Checkpoint, Counterpart
from quantkit.data.dataset import Feed
from quantkit.graph.edit import values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session

Shapes = dict[str, tuple[int, ...]]


def alike_in_shape(
    checkpoints: list[Checkpoint], normalized: ir.Model, quantized: ir.Model, feed: Feed
) -> tuple[list[Checkpoint], Shapes]:
    """The checkpoints that hold, and their float tensors' shapes. One that shares only a name is another tensor."""
    names = [tensor.name for point in checkpoints for tensor in point.tensors]
    floats, stored = (
        _float_shapes(normalized, names, feed),
        _shapes(quantized, [p.result.stored for p in checkpoints], feed),
    )

    def fits(tensor: Counterpart) -> bool:
        return tensor.name in floats and (tensor.factors is None or tensor.factors.shape == floats[tensor.name][1:2])

    return [
        replace(point, before_activation=tuple(filter(fits, point.before_activation)))
        for point in checkpoints
        if fits(point.result) and floats[point.result.name] == stored[point.result.stored]
    ], floats


def _float_shapes(model: ir.Model, names: Sequence[str], feed: Feed) -> Shapes:
    """ONNX cannot infer what a vendor's op returns, so only a run shows whether such a tensor is float."""
    values = values_by_name(model.graph)
    untyped = Session(model, [name for name in names if values[name].type is None], arena=False).run(feed)
    others = {name for name, array in untyped.items() if getattr(array, "dtype", None) != "float32"}
    return _shapes(model, [name for name in names if name not in others], feed)


def _shapes(model: ir.Model, names: Sequence[str], feed: Feed) -> Shapes:
    model = model.clone()
    values = values_by_name(model.graph)
    fresh, node_names = Names(values), Names.of_nodes(model.graph)
    shapes = {name: fresh.fresh(f"{name}/shape") for name in names}
    # Each Shape comes right after its tensor, so that the tensor can go as soon as its readers are done.
    for name, shape in shapes.items():
        node = ir.Node("", "Shape", [values[name]], outputs=[ir.Value(name=shape)], name=node_names.fresh("shape"))
        source = values[name].producer()
        model.graph.insert_after(source, node) if source else model.graph.append(node)
    results = Session(model, list(shapes.values()), optimize=False, arena=False).run(feed)
    return {name: tuple(results[shape].tolist()) for name, shape in shapes.items()}
