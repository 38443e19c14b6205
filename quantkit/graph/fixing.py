"""Fixes the shapes of a model's inputs, for runtimes that plan their memory ahead."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantkit.errors import OptionError, suggestion
from quantkit.graph.edit import name_of, remove_unused
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.shapes import infer_shapes

Shapes = Mapping[str, Sequence[int]]


def named_shapes(texts: Sequence[str], names: Sequence[str]) -> dict[str, list[int]]:
    """The shapes that --shape gives as `[NAME=]N,...`, for a model with these inputs."""
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name and len(names) != 1:
            raise OptionError(f"The model has the inputs {list(names)}. Name one, as in --shape NAME={text}.")
        try:
            shapes[name or names[0]] = [int(size) for size in sizes.strip("[]() ").replace("x", ",").split(",")]
        except ValueError:
            raise OptionError(f"--shape takes whole numbers, such as 1,3,224,224, not {sizes!r}.") from None
    return shapes


def fits(shape: ir.Shape | None, sizes: Sequence[int]) -> bool:
    """Whether a tensor that is declared so may have these sizes."""
    pairs = zip(shape or (), sizes, strict=False)
    return shape is None or (len(shape) == len(sizes) and all(a == b for a, b in pairs if isinstance(a, int)))


def set_input_shapes(model: ir.Model, shapes: Shapes) -> None:
    """Declare these shapes, in place, and infer what follows from them."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    for name, sizes in shapes.items():
        if name not in inputs:
            raise OptionError(f"The model has no input {name!r}.{suggestion(name, inputs)}")
        if min(sizes, default=1) < 1 or not fits(inputs[name].shape, sizes):
            raise OptionError(
                f"Input {name!r} has the shape {inputs[name].shape}, so it cannot be {list(sizes)}. "
                "Give every axis in the model's own order, and keep the sizes that the model fixes."
            )
        inputs[name].shape = ir.Shape(sizes)
    for value in model.graph.outputs if shapes else ():
        if value.shape is not None and not value.shape.is_static() and value.producer() is not None:
            value.shape = None
    infer_shapes(model)


def require_shapes(model: ir.Model, shapes: Shapes, reason: str) -> None:
    """Refuse to go on without the shape of every input."""
    if free := [value.name for value in model.graph.inputs if value.name not in shapes]:
        raise OptionError(f"{reason} Give that of {free[0]!r} with --shape, or give --data.")


def with_fixed_shapes(model: ir.Model, shapes: Shapes) -> ir.Model:
    """A copy for these input shapes, in which all arithmetic on shapes has become constants."""
    fixed = model.clone()
    set_input_shapes(fixed, shapes)
    Rewriter(fixed).settle(lambda _, rule: rule.name in ("fold_constants", "fold_shapes"))
    remove_unused(fixed.graph)
    return fixed
