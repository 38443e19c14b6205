"""What the engine does with each layer of a model, as plain data."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import inf, prod
from typing import Any

import onnx_ir as ir

from quantkit.engine.lowering.acl_verdicts import ROW_SCALES_REFUSAL, node_refusal
from quantkit.engine.lowering.rules import lower
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.acl_support import acl_refusal
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.operator import Shape
from quantkit.engine.ops.output_stage import Requantize, ToFloat
from quantkit.engine.plan import ExecutionPlan, FloatNodes, HostCall, HostNode, Kernel, Task
from quantkit.engine.runtime.executable import Executable
from quantkit.engine.runtime.feeds import TensorInfo
from quantkit.errors import OptionError, suggestion
from quantkit.graph.edit import attribute, name_of, nodes_behind, optional_input, required_input
from quantkit.graph.qdq import is_qdq
from quantkit.graph.work import measure_work
from quantkit.numerics.affine import Array

_FREE_SIZE = 224


@dataclass(frozen=True)
class Layer:
    """A convolution, depthwise convolution or fully connected layer that runs in integers.

    Lists have one entry if all output channels agree, and otherwise one for each. `path` is "requantize",
    "dequantize" (to float32, with `scale`), "int32", or "by row" (to float32, from an input that gets a scale for each
    token or image at run time). `clamp` is in levels, or real with None for no bound.
    """

    name: str
    kind: str
    types: dict[str, str]
    output_shape: list[int]
    weight_shape: list[int]
    macs: int
    input_offset: int
    weight_offset: list[int]
    output_offset: int | None
    path: str
    rounding: str | None
    multiplier: list[int] | None
    shift: list[int] | None
    scale: list[float] | None
    clamp: list[float | None] | None
    skips_im2col: bool
    kernel: str
    acl_accepts: bool
    acl_refusal: str | None


@dataclass(frozen=True)
class OtherStep:
    """Any other work of the engine's own, such as a table, a pool or a change of layout."""

    name: str
    operator: str
    layout: str
    kernel: str


@dataclass(frozen=True)
class FloatNode:
    """A node that runs in float: in the ONNX Runtime session with this number, or if None in the engine's kernels."""

    name: str
    op_type: str
    reason: str
    session: int | None


@dataclass(frozen=True)
class Node:
    """A node of the file, judged on its own, whatever the engine fuses it with."""

    name: str
    op_type: str
    acl_accepts: bool
    acl_refusal: str | None


@dataclass(frozen=True)
class QuantizedTensor:
    """An activation that the file quantizes, by the name of its float values."""

    name: str
    type: str
    bits: int


@dataclass(frozen=True)
class Inspection:
    """Each list is in the order of execution."""

    input_shapes: dict[str, list[int]]
    rounding: str
    device: str
    layers: list[Layer]
    other_steps: list[OtherStep]
    float_nodes: list[FloatNode]
    nodes: list[Node]
    tensors: list[QuantizedTensor]

    def as_dict(self) -> dict[str, Any]:
        """What `quantkit inspect --json` prints."""
        return asdict(self)


def example_shapes(inputs: Sequence[TensorInfo], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """The given shapes, and for the other inputs the model's own with the free sizes filled in."""
    names = [info.name for info in inputs]
    for name, sizes in given.items():
        if name not in names:
            raise OptionError(f"The model has no input {name!r}.{suggestion(name, names) or f' It has {names}.'}")
        if min(sizes, default=0) < 0:
            raise OptionError(f"The shape {list(sizes)} has a negative size.")
    shapes = {name: tuple(sizes) for name, sizes in given.items()}
    for info in (info for info in inputs if info.name not in given):
        if info.shape is None:
            raise OptionError(f"The model does not state the shape of {info.name!r}. Give it with --shape.")
        shapes[info.name] = tuple(n if isinstance(n, int) else _FREE_SIZE if i else 1 for i, n in enumerate(info.shape))
    return shapes


def inspect_executable(
    executable: Executable, shapes: Mapping[str, Shape], source: Source, adapter: str | None
) -> Inspection:
    sizes = {name: list(shape) for name, shape in shapes.items()}
    state = Lowering(source)
    reasons = _in_float(lower(source, shapes, state))
    found = Inspection(sizes, source.rounding, adapter or source.options.device, [], [], [], *_judged(state, reasons))
    sessions: list[FloatNodes] = []
    row_scaled = {name_of(node) for node in source.row_scaled}
    for tasks, stage in zip(executable.groups, executable.stages, strict=True):
        for task, kernel in zip(tasks, stage.kernels, strict=True):
            work, layout = task.work, task.layouts[1].value
            if isinstance(work, FloatNodes):
                sessions.append(work)
            elif isinstance(work, HostCall):
                found.other_steps.append(OtherStep(task.name, work.description, layout, kernel))
            elif isinstance(work, Kernel) and isinstance(work.operator, Convolution):
                layer = _layer(task, work.operator, kernel)
                found.layers.append(_by_row(layer) if task.name in row_scaled else layer)
            elif isinstance(work, Kernel):
                found.other_steps.append(OtherStep(task.name, type(work.operator).__name__, layout, kernel))
    numbers = {node: number for number, session in enumerate(sessions, 1) for node in session.reasons}
    floats = (FloatNode(n.name or "", n.op_type, why, numbers.get(n)) for n, why in reasons.items() if why is not None)
    found.float_nodes.extend(floats)
    return found


def integer_share(plan: ExecutionPlan, source: Source, feed: Mapping[str, Array]) -> float:
    """Only a run can tell the work of the float nodes, such as an LSTM's or that of a loop's body."""
    if not (floating := _in_float(plan)):
        return float(any(node.op_type.startswith(("Conv", "Gemm", "MatMul")) for node in source.nodes))
    integer = {node.name for node in source.nodes} - {node.name for node in floating}
    work = measure_work(source.model, feed, optimize=False)
    return sum(count for node, count in work if node.name in integer) / max(sum(count for _, count in work), 1)


def _in_float(plan: ExecutionPlan) -> dict[ir.Node, str | None]:
    """The reason for each float node. One that numpy runs has none."""
    reasons: dict[ir.Node, str | None] = {}
    for step in plan.steps:
        if isinstance(step.action, FloatNodes | HostNode):
            reasons |= step.action.reasons if isinstance(step.action, FloatNodes) else {step.action.node: None}
    return reasons


def _judged(state: Lowering, floating: Container[ir.Node]) -> tuple[list[Node], list[QuantizedTensor]]:
    source = state.source
    # The nodes that spell a layer's rounding of its rows are no nodes of the file.
    spelling = {
        own
        for node, x in source.row_scaled.items()
        for own in nodes_behind([required_input(node)], {*filter(None, [x.producer()])})
    }
    computed = [node for node in source.nodes if node.outputs[0] not in state.from_shapes and node not in spelling]
    refusals = {node: node_refusal(state, node, node in floating) for node in computed}
    nodes = [Node(node.name or "", node.op_type, refusal is None, refusal) for node, refusal in refusals.items()]
    tensors = (_quantized_tensor(source, node) for node in computed if is_qdq(node, "QuantizeLinear"))
    return nodes, list(dict.fromkeys(tensors))


def _quantized_tensor(source: Source, node: ir.Node) -> QuantizedTensor:
    zero_point = source.constants.array(optional_input(node, 2))
    stated = ir.DataType(attribute(node, "output_dtype", 0) or node.outputs[0].dtype or ir.DataType.UINT8)
    dtype = stated if zero_point is None else ir.DataType.from_numpy(zero_point.dtype)
    return QuantizedTensor(name_of(required_input(node)), dtype.name.lower(), dtype.bitwidth)


def _per_channel(values: Any) -> list[Any]:
    entries: list[Any] = values.tolist()
    return entries[:1] if len(set(entries)) == 1 else entries


def _output_stage(layer: Convolution) -> dict[str, Any]:
    stage = layer.output_stage
    fields: dict[str, Any] = dict.fromkeys(("output_offset", "rounding", "multiplier", "shift", "scale", "clamp"))
    if isinstance(stage, Requantize):
        fields |= {"multiplier": _per_channel(stage.multiplier), "shift": _per_channel(stage.shift)}
        fields |= {"output_offset": stage.zero_point, "rounding": stage.rule, "clamp": [stage.low, stage.high]}
        return fields | {"path": "requantize"}
    if isinstance(stage, ToFloat):
        clamp = [None if abs(bound) == inf else bound for bound in (stage.low, stage.high)]
        return fields | {"path": "dequantize", "scale": _per_channel(stage.scale), "clamp": clamp}
    return fields | {"path": "int32"}


def _layer(task: Task, layer: Convolution, kernel: str) -> Layer:
    transposed, refusal = isinstance(layer, ConvTranspose), acl_refusal(layer)
    positions = prod(task.kernel_shapes[0 if transposed else 1][:3])
    return Layer(
        name=task.name,
        kind="transposed convolution" if transposed else str(layer.kind),
        types={"input": layer.types[0], "weights": layer.weights.dtype, "output": layer.types[1]},
        output_shape=list(task.outputs[0].shape),
        weight_shape=list(layer.weights.shape),
        macs=positions * prod(layer.weights.shape),
        input_offset=layer.input_offset,
        weight_offset=_per_channel(layer.weight_offset),
        skips_im2col=layer.skips_im2col,
        kernel=kernel,
        acl_accepts=refusal is None,
        acl_refusal=refusal,
        **_output_stage(layer),
    )


def _by_row(layer: Layer) -> Layer:
    types = layer.types | {"output": "float32"}
    return replace(layer, types=types, path="by row", acl_accepts=False, acl_refusal=ROW_SCALES_REFUSAL)
