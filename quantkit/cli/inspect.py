"""`quantkit inspect`."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.binding import with_options
from quantkit.cli.console import plain, say, say_json
from quantkit.options.declare import resolve
from quantkit.options.engine import EngineOptions

if TYPE_CHECKING:
    from quantkit.engine.inspection import Inspection, Layer

_COLUMNS = 80
_NAMES_SHOWN = 4
_ENDS = "-inf", "inf"
_SHAPE_HELP = "An input's shape, such as 1,3,480,640. Free sizes are otherwise 1 for the batch and 224 for the rest."


@with_options(EngineOptions)
def inspect(
    model: Annotated[Path, typer.Argument(help="Any ONNX model, or a .tflite file.")],
    shape: Annotated[list[str] | None, typer.Option(metavar="[NAME=]N,...", help=_SHAPE_HELP)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON, with every channel's values.")] = False,
    **options: Any,
) -> None:
    """Show how the engine runs each layer, which nodes Arm Compute Library accepts, and what runs in float."""
    from quantkit.engine.engine import Engine
    from quantkit.graph.fixing import named_shapes

    (engine_options,) = resolve(options, EngineOptions)
    engine = Engine(model, **vars(engine_options))
    names = [info.name for info in engine.get_inputs()]
    found = engine.inspect(named_shapes(shape or (), names))
    if as_json:
        say_json(found.as_dict())
        return
    for layer in found.layers:
        _say_layer(layer)
    _say_float_nodes(found)
    _say_refusals(found)
    _say_widths(found)
    _say_summary(found)


def _line(text: str, indent: int = 0) -> None:
    margin = " " * indent
    say(textwrap.fill(plain(text), _COLUMNS, initial_indent=margin, subsequent_indent=margin + "  "))


def _span(values: Sequence[float]) -> str:
    """The least and the greatest of a value that differs by channel."""
    ends = dict.fromkeys((min(values), max(values)))
    return " to ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends)


def _by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _say_layer(layer: "Layer") -> None:
    types, window = layer.types, "" if layer.kind == "fully connected" else f"{_by(layer.weight_shape[2:])} "
    _line(layer.name)
    result = f"{types['output']} {_by(layer.output_shape)}"
    _line(f"{window}{layer.kind}, {types['input']} * {types['weights']} -> {result}", 2)
    output_offset = "" if layer.output_offset is None else f", output {layer.output_offset}"
    input_offset = "by row" if layer.path == "by row" else layer.input_offset
    _line(f"offsets     input {input_offset}, weights {_span(layer.weight_offset)}{output_offset}", 2)
    if layer.multiplier and layer.shift:
        _line(f"requantize  multiplier {_span(layer.multiplier)}, shift {_span(layer.shift)}", 2)
    elif layer.path == "by row":
        _line("dequantize  with a scale for each token or image, found at run time", 2)
    else:
        _line(f"dequantize  scale {_span(layer.scale)}" if layer.scale else "int32       the sums as they are", 2)
    if layer.clamp:
        low, high = (end if bound is None else f"{bound:g}" for bound, end in zip(layer.clamp, _ENDS, strict=True))
        bounds = "none" if (low, high) == _ENDS else f"{low} to {high}"
        _line(f"clamp       {bounds}{f', after {layer.rounding} rounding' if layer.rounding else ''}", 2)
    _line(f"kernel      {layer.kernel}", 2)
    _line(f"ACL         {'accepts it' if layer.acl_accepts else f'refuses it: {layer.acl_refusal}'}", 2)
    say()


def _say_float_nodes(found: "Inspection") -> None:
    names = defaultdict(list)
    for node in found.float_nodes:
        names[node.op_type, node.reason].append(node.name)
    if names:
        sessions = [node.session for node in found.float_nodes if node.session is not None]
        where = f"{len(sessions)} of them in {_count(max(sessions), 'ONNX Runtime session')}" if sessions else ""
        _line(f"In float: {_count(len(found.float_nodes), 'node')}, {where or 'all in the engine'}")
    _say_groups({f"{op_type}: {reason}": group for (op_type, reason), group in names.items()})


def _say_refusals(found: "Inspection") -> None:
    names = defaultdict(list)
    for node in found.nodes:
        if not node.acl_accepts:
            names[f"{node.op_type}: {node.acl_refusal}"].append(node.name)
    if names:
        _line(f"ACL refuses {_count(sum(map(len, names.values())), 'node')}")
    _say_groups(names)


def _say_widths(found: "Inspection") -> None:
    """Every name is given for the rarer widths, as those are the ones that a reader looks for."""
    names = defaultdict(list)
    for tensor in found.tensors:
        names[tensor.type].append(tensor.name)
    if names:
        _line(f"Quantized: {_count(len(found.tensors), 'tensor')}")
        commonest = max(names, key=lambda kind: len(names[kind]))
        _say_groups(names, [kind for kind in names if kind != commonest])


def _say_groups(names: Mapping[str, list[str]], in_full: Sequence[str] = ()) -> None:
    for title, group in names.items():
        shown = group if title in in_full else group[:_NAMES_SHOWN]
        _line(f"{len(group)} {title}", 2)
        _line(", ".join(shown) + (f" and {len(group) - len(shown)} more" if shown != group else ""), 4)
    if names:
        say()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _say_summary(found: "Inspection") -> None:
    shapes = ", ".join(f"{name} {_by(shape)}" for name, shape in found.input_shapes.items())
    _line(f"Input: {shapes}. Rounding: {found.rounding}. Device: {found.device}.")
    accepted = sum(layer.acl_accepts for layer in found.layers)
    _line(f"In integers: {_count(len(found.layers), 'layer')}, of which ACL accepts {accepted}.")
    _line(f"Of the file's {_count(len(found.nodes), 'node')}, ACL accepts {sum(n.acl_accepts for n in found.nodes)}.")
    others = Counter(step.operator + " (fused)" * (step.kernel == "fused") for step in found.other_steps)
    if others:
        _line(f"Other steps: {', '.join(f'{count} {operator}' for operator, count in others.items())}.")
    if not found.float_nodes and found.layers:
        _line("No node runs in float.")
