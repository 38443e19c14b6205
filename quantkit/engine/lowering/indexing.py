"""ArgMax, ArgMin and TopK, and the gathers whose indices are computed at run time."""

from collections.abc import Callable
from functools import partial
from math import prod

from quantkit.engine.lowering.float_node import FloatNode, Operand
from quantkit.engine.ops.indexing import Take, TopK
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.ops.typed_map import TYPES
from quantkit.engine.plan import NEEDS_ORIGINAL, Kernel, Layout, Layouts, Operation, Step, Tensor
from quantkit.graph.edit import attribute, is_op, required_input
from quantkit.graph.qdq import spread


def arg_extreme(site: FloatNode) -> list[Step]:
    operator = TopK(1, is_op(site.node, "ArgMax"), bool(attribute(site.node, "select_last_index")))
    return [_ranking(site, operator, attribute(site.node, "axis", 0), site.output)]


def top_k(site: FloatNode) -> list[Step]:
    """The indices, and the values at those. They are sorted whether or not the node asks for that."""
    supported(len(site.step.outputs) == 2, "One of its outputs has no name.")
    x, (values, indices) = site.tensor(), site.step.outputs
    axis = attribute(site.node, "axis", -1) % len(x.shape)
    operator = TopK(indices.shape[axis], bool(attribute(site.node, "largest", 1)))
    return [_ranking(site, operator, axis, indices), _along_axis(site, x, indices, axis, values)]


def _ranking(site: FloatNode, operator: TopK, axis: int, y: Tensor) -> Step:
    x = site.tensor()
    supported(x.dtype == "float32" and x.shape, "It does not rank float32 values.")
    axis %= len(x.shape)

    def kernel(layouts: Layouts) -> Kernel:
        shape = _around(layouts[0].shape(x.shape), layouts[0].order(len(x.shape)).index(axis))
        return Kernel(operator, (shape, operator.output_shape(shape)))

    # The best channel of each pixel comes out in the same order from either layout.
    sources = Layout if operator.count == axis == 1 else [Layout.ORIGINAL]
    return Step(site.step.name, Operation({(own, Layout.ORIGINAL): 0 for own in sources}, kernel), (x,), (y,))


def gather(site: FloatNode) -> list[Step]:
    """A table behind a DequantizeLinear stays in its 8 bits, and only the rows that are read are dequantized."""
    indices, y, value = site.tensor(1), site.output, required_input(site.node)
    table = site.source.constants.quantized(value)
    packed = table and not table.block and table.levels.dtype.bitwidth == 8 and table.levels.shape == table.shape
    shape = table.shape if table and packed else site.operands[0].shape
    axis = attribute(site.node, "axis", 0) % len(shape)

    def taken(data: Operand, output: Tensor, part: int = 0) -> Step:
        shapes = _around(data.shape, axis), (1, prod(indices.shape), 1, 1)
        return _taking(site, [data, indices], shapes, shape[axis : axis + 1], output, part)

    if table is None or not packed:
        return [taken(site.operands[0], y)]
    steps, terms = [], list[Operand]()
    figures = (spread(own, shape, table.axis) for own in (table.zero_point, table.scale))
    for part, term in enumerate((table.levels.numpy(), *figures)):
        sizes = (1,) * (len(shape) - term.ndim) + term.shape
        if sizes[axis] == shape[axis] and (part == 0 or term.size > 1):
            result = Tensor(y.name, (*sizes[:axis], *indices.shape, *sizes[axis + 1 :]), term.dtype.name)
            steps.append(taken(term.reshape(sizes), result, part))
            terms.append(result)
        else:
            terms.append(term.reshape(*sizes[:axis], *(1,) * len(indices.shape), *sizes[axis + 1 :], -1)[..., 0])
    return [*steps, site.mapped(lambda levels, zero_point, scale: (levels - zero_point) * scale, terms)]


def gather_elements(site: FloatNode) -> list[Step]:
    data, indices = site.operands
    return [_along_axis(site, data, indices, attribute(site.node, "axis", 0) % len(data.shape), site.output)]


def _along_axis(site: FloatNode, data: Operand, indices: Operand, axis: int, y: Tensor) -> Step:
    others = {(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (data, indices)}
    supported(len(others) == 1, "Its indices leave out a part of another axis.")
    shapes = _around(data.shape, axis), (*_around(indices.shape, axis)[1:], 1)
    return _taking(site, [data, indices], shapes, data.shape[axis : axis + 1], y)


def gather_nd(site: FloatNode) -> list[Step]:
    (data, indices), first = site.operands, attribute(site.node, "batch_dims", 0)
    outer, sizes = prod(data.shape[:first]), data.shape[first : first + indices.shape[-1]]
    shapes = (
        (1, outer, prod(sizes), prod(data.shape[first + len(sizes) :])),
        (outer, prod(indices.shape[first:-1]), 1, len(sizes)),
    )
    return [_taking(site, [data, indices], shapes, sizes, site.output)]


def _around(shape: Shape, axis: int) -> Shape:
    return 1, prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def _taking(
    site: FloatNode, operands: list[Operand], shapes: tuple[Shape, Shape], sizes: Shape, y: Tensor, part: int = 0
) -> Step:
    """All plans share the operator of a table that the model holds. `part` tells those of one node apart."""
    supported(str(y.dtype) in TYPES, f"The engine has no {y.dtype}.")
    if not isinstance(indices := operands[1], Tensor):
        supported(((indices + sizes >= 0) & (indices < sizes)).all(), "An index lies outside its axis.")
    tensors = tuple(x for x in operands if isinstance(x, Tensor))
    constants = tuple(
        None if isinstance(x, Tensor) else x.reshape(own) for x, own in zip(operands, shapes, strict=True)
    )
    make: Callable[[], Take] = partial(Take, sizes, constants, tuple(str(x.dtype) for x in (*tensors, y)))
    operator = site.source.remember((site.node, part), make) if site.node.inputs[0] in site.source.constants else make()
    read = [shape for shape, own in zip(shapes, constants, strict=True) if own is None]
    action = Operation.of(operator, NEEDS_ORIGINAL, (*read, operator.output_shape(*read)))
    return Step(site.step.name, action, tensors, (y,))
