"""Tells what kind of output a model has, from its graph and one example.

A wrong guess could grade a healthy model broken, so each kind is guessed only on clear signs. If the user has named
the task (`told`), the shape is enough.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.data.inputs import batch_size
from quantkit.errors import OptionError
from quantkit.evaluation.origins import RANKING, is_resized, is_selected, origin
from quantkit.evaluation.parts import Part, channel_axis, is_numeric
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.class_maps import ClassMap
from quantkit.evaluation.tasks.classes import Classes
from quantkit.evaluation.tasks.detections import LIST_WIDTHS, BoxList, YoloHead
from quantkit.evaluation.tasks.keypoints import Coordinates, Heatmaps
from quantkit.evaluation.tasks.means import Embedding, Image, Indices
from quantkit.evaluation.tasks.text import Text
from quantkit.graph.edit import dims, name_of, nodes_needed, required_input
from quantkit.graph.load import input_specs
from quantkit.numerics.affine import Array
from quantkit.options.evaluation import TaskName

_SOFTMAX = ("LogSoftmax", "Softmax")
_NORMALIZING_OPS = ("BatchNormalization", "LayerNormalization", "LpNormalization")
_SMALLEST_MAP, _FEWEST_ANCHORS = 16, 64
# Fewer channels may as well be colours or a flow field.
_FEWEST_MAP_CLASSES = 5
# Embeddings are as wide as suits the hardware. Numbers of classes seldom are.
_EMBEDDING_MULTIPLE = 64
# A position may be followed by a depth, a visibility and a presence.
_POINT_WIDTHS = (2, 3, 4, 5)
_FEWEST_STEPS, _FEWEST_CHARACTERS, _LEAST_BLANK_SHARE = 8, 10, 0.25


@dataclass(frozen=True)
class _Output:
    """An output, its example, and its siblings."""

    model: ir.Model
    value: ir.Value
    array: Array
    parts: Sequence[Part]
    example: Mapping[str, Array]

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def is_per_sample(self) -> bool:
        """The rows that a detector has selected are not samples, however many there happen to be."""
        chosen = any(node.op_type in ("Compress", "NonMaxSuppression", "NonZero") for node in self.nodes)
        return not chosen and self.array.shape[:1] == (batch_size(input_specs(self.model)),)

    @property
    def nodes(self) -> list[ir.Node]:
        return nodes_needed(self.model.graph, [self.value])

    @property
    def row_width(self) -> int | None:
        """Its length, if it is one row a sample. Beside other outputs, a column is a detector's score an anchor."""
        sizes = [size for size in self.array.shape[1:] if size != 1]
        fits = len(sizes) == 1 and self.is_per_sample and (self.array.ndim != 3 or len(self.example) == 1)
        free = self.array.ndim > 2 and any(isinstance(size, str) for size in (dims(self.value) or ())[1:])
        return sizes[0] if fits and not free else None

    @property
    def channel_axis(self) -> int:
        return channel_axis(self.array.shape)

    @property
    def map_size(self) -> tuple[int, ...]:
        """The height and width, if it is a map with channels."""
        shape = self.array.shape
        return () if len(shape) != 4 else shape[1:3] if self.channel_axis == 3 else shape[2:]


def _within_0_and_1(values: Array) -> bool:
    return bool(np.all((values >= 0) & (values <= 1)))


def _yolo_head(output: _Output, told: bool) -> Task | None:
    shape, cuts = output.array.shape, [part.start for part in output.parts]
    if len(shape) != 3 or is_selected(output.model.graph, output.value):
        return None
    axis = output.parts[0].axis if len(cuts) > 1 else 1 + (shape[2] < shape[1])
    if not axis or not (told or (4 in cuts and shape[3 - axis] >= _FEWEST_ANCHORS)):
        return None
    # Mask coefficients or keypoints may follow the scores.
    channels = np.moveaxis(output.array, axis, 0)
    stop = next((at for at in range(4, len(channels)) if not _within_0_and_1(channels[at])), len(channels))
    stop = max([4, *(at for at in (*cuts, len(channels)) if at <= stop)]) if 4 in cuts else stop
    objectness = stop > 5 and (5 in cuts or (axis == 2 and (2 in cuts or len(cuts) == 1)))
    on_grid = objectness and output.parts[0].origin == "Conv"
    return (
        YoloHead(output.name, axis, stop, objectness, on_grid)
        if stop > 4 and (on_grid or told or channels[2:4].mean() > 0)
        else None
    )


def _box_list(output: _Output, told: bool) -> Task | None:
    shape = output.array.shape
    suppresses = any(node.op_type == "NonMaxSuppression" for node in output.nodes)
    ranks = is_selected(output.model.graph, output.value) and [part.start for part in output.parts][:3] == [0, 4, 5]
    if len(shape) not in (2, 3) or output.array.dtype.kind != "f" or not (told or suppresses or ranks):
        return None
    columns = [name for name, other in output.example.items() if other.shape in (shape[:-1], (*shape[:-1], 1))]
    columns.sort(key=lambda name: (output.example[name].dtype.kind != "f", "score" not in name.lower()))
    if shape[-1] == 4 and columns:
        return BoxList((output.name, *columns[:2]))
    return BoxList((output.name,)) if shape[-1] in LIST_WIDTHS else None


def _detection(output: _Output, told: bool) -> Task | None:
    return _yolo_head(output, told) or _box_list(output, told)


def _segmentation(output: _Output, told: bool) -> Task | None:
    array, source = output.array, origin(output.value)
    if source in ("ArgMax", "ArgMin") or array.dtype.kind == "b" or (told and array.dtype.kind != "f"):
        return ClassMap(output.name) if array.ndim > 1 and array[:1].size > 1 and output.is_per_sample else None
    if told and array.ndim == 3:
        return ClassMap(output.name, threshold=0.5 * _within_0_and_1(array))
    if not output.map_size or not (told or (min(output.map_size) >= _SMALLEST_MAP and len(output.parts) == 1)):
        return None
    channels = array.shape[output.channel_axis]
    if channels == 1:
        mask = ClassMap(output.name, threshold=0.5 * _within_0_and_1(array), guessed=True)
        return mask if told or source == "Sigmoid" else None
    upsampled = channels >= _FEWEST_MAP_CLASSES and is_resized(output.value) and source in ("Add", "Conv")
    chances = source in _SOFTMAX and np.allclose(
        (np.exp(array) if source == "LogSoftmax" else array).sum(output.channel_axis), 1, atol=0.01
    )
    return ClassMap(output.name, output.channel_axis, guessed=not chances) if told or upsampled or chances else None


def _text(output: _Output, told: bool) -> Task | None:
    shape, source = output.array.shape, origin(output.value)
    if len(shape) != 3 or output.array.dtype.kind != "f" or not output.array.size:
        return None
    step_axis, best = int(shape[1] >= shape[0]), output.array.argmax(axis=2)
    blank = max((0, shape[2] - 1), key=lambda character: np.sum(best == character))
    # A tagger's "no tag" wins as often as a blank, but a tagger reads token numbers.
    types = {np.dtype(spec.dtype).name for spec in input_specs(output.model)}
    is_reader = len(output.example) == 1 and not types <= {"int32", "int64"}
    is_long = shape[step_axis] >= _FEWEST_STEPS and shape[2] >= _FEWEST_CHARACTERS
    signs = is_reader and is_long and len(output.parts) == 1 and np.mean(best == blank) >= _LEAST_BLANK_SHARE
    fits = told or (signs and source in (*_SOFTMAX, "Add", "Gemm", "MatMul"))
    return Text(output.name, step_axis, blank, guessed=source not in _SOFTMAX) if fits else None


def _keypoints(output: _Output, told: bool) -> Task | None:
    array, name = output.array, output.name.lower()
    if array.dtype.kind != "f" or not array.size or not output.is_per_sample:
        return None
    if min(output.map_size, default=0) >= _SMALLEST_MAP / 2:
        return Heatmaps(output.name, output.channel_axis) if told or "heatmap" in name else None
    width = _point_width(array[0].squeeze())
    if width is None or not (told or origin(output.value) not in _SOFTMAX):
        return None
    positions = array.reshape(-1, width)[:, :2]
    side = max((size or 0 for spec in input_specs(output.model) for size in (spec.shape or ())[1:]), default=0)
    low, middle, high = np.quantile(positions, (0.1, 0.5, 0.9))
    are_pixels = side >= 2 * _SMALLEST_MAP and low > 0 and middle > side / 5 and high < 1.5 * side
    are_shares = array.shape[-1] == width <= 3 and len(output.example) == 1 and _within_0_and_1(array)
    is_named = re.search("landmark|keypoint|kpt|joint", name)
    return Coordinates(output.name, width) if told or is_named or are_pixels or are_shares else None


def _point_width(values: Array) -> int | None:
    """How many values each of two or more points has. In a flat row, the right width sorts them into like columns."""
    if values.ndim > 1:
        return values.shape[-1] if values.shape[-1] in _POINT_WIDTHS else None
    widths = [width for width in _POINT_WIDTHS if values.size % width == 0 and values.size > width]
    spreads = {width: values.reshape(-1, width).var(axis=0, ddof=1).mean() for width in widths}
    return next((width for width in widths if not spreads[width] > 1.5 * min(spreads.values())), None)


def _embedding(output: _Output, told: bool) -> Task | None:
    width, source = output.row_width, origin(output.value)
    if told:
        return Embedding(output.name) if output.array.dtype.kind == "f" else None
    if not width or source in (*_SOFTMAX, "Sigmoid") or re.search("logit|score|prob|class", output.name.lower()):
        return None
    unit_length = source == "Div" and np.allclose(np.square(output.array).sum() / len(output.array), 1, atol=0.01)
    signs = unit_length or source in _NORMALIZING_OPS or re.search("embed|feature", output.name.lower())
    return Embedding(output.name) if signs or width % _EMBEDDING_MULTIPLE == 0 else None


def _classification(output: _Output, told: bool) -> Task | None:
    if origin(output.value) in ("ArgMax", "ArgMin"):
        return Classes(output.name, None) if output.is_per_sample and output.array[:1].size == 1 else None
    if origin(output.value) in ("TopK", RANKING):
        # A detector ranks its anchors too, but not straight out of a linear layer or a Softmax.
        ranked = (origin(required_input(node)) for node in output.nodes if node.op_type == "TopK")
        are_classes = told or all(source in ("Gemm", *_SOFTMAX) for source in ranked)
        is_row = output.is_per_sample and output.array.ndim == 2
        return Classes(output.name, None) if are_classes and is_row and not output.parts else None
    fits = output.row_width and output.parts and (told or not _embedding(output, False))
    guessed = origin(output.value) not in _SOFTMAX
    return Classes(output.name, output.row_width, guessed=guessed) if fits else None


def _image(output: _Output, told: bool) -> Task | None:
    coloured = (
        output.map_size and min(output.map_size) >= _SMALLEST_MAP and output.array.shape[output.channel_axis] == 3
    )
    return Image(output.name) if (told and output.array.ndim > 2) or (coloured and len(output.example) == 1) else None


# In the order in which they are guessed, each with what it needs.
_KINDS: dict[TaskName, tuple[Callable[[_Output, bool], Task | None], str]] = {
    "detection": (_detection, "a YOLO head or a list of boxes with scores"),
    "text": (_text, "scores for the characters at each step of a line"),
    "keypoints": (_keypoints, "the coordinates of two or more points, or a heatmap for each point"),
    "segmentation": (_segmentation, "a map of class scores or class numbers"),
    "classification": (_classification, "one row of class scores a sample"),
    "embedding": (_embedding, "a vector of floats"),
    "image": (_image, "an image"),
}


def find_task(
    model: ir.Model, example: Mapping[str, Array], parts: Sequence[Part], told: TaskName | None, labelled: bool
) -> Task:
    """The task of the first output that fits the kind that the user has `told`, or else any kind."""
    arrays = {name: array for name, array in example.items() if is_numeric(array)}
    outputs = [
        _Output(model, value, arrays[name], [part for part in parts if part.output == name], arrays)
        for value in model.graph.outputs
        if (name := name_of(value)) in arrays
    ]
    plain = Task() if parts else Indices()
    if told == "values":
        return plain
    task = next(_fitting(outputs, told or ("classification" if labelled else None)), None)
    if task is None and told:
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in arrays.items())
        raise OptionError(
            f"--task {told} needs {_KINDS[told][1]}, but the outputs are {shapes}. Leave it out or, in Python, "
            "give your own metric=."
        )
    return task or plain


def _fitting(outputs: Sequence[_Output], told: TaskName | None) -> Iterator[Task]:
    for kind in [told] if told else _KINDS:
        for lenient in (False, True)[: 1 + bool(told)]:
            # Scores come before class numbers, since labels need them.
            for output in sorted(outputs, key=lambda output: not output.parts):
                if task := _KINDS[kind][0](output, lenient):
                    yield replace(task, guessed=False) if told else task
