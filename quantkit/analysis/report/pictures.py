"""The worst samples as pictures: what each model made of the input, with its boxes or its mask drawn on it."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from quantkit.data.preprocessing import pixels_of, stated_color
from quantkit.evaluation.tasks import means
from quantkit.evaluation.tasks.base import Sample, Task
from quantkit.evaluation.tasks.boxes import best_first
from quantkit.evaluation.tasks.class_maps import ClassMap
from quantkit.evaluation.tasks.classes import Classes
from quantkit.evaluation.tasks.detections import STILL_FOUND, Detector
from quantkit.numerics.affine import Array
from quantkit.options.data import DataOptions

_LONGEST_SIDE, _MOST_BOXES = 400, 100
_SIDES = ("Float model", "Quantized model")
# The first colour is for the pixels that differ.
_COLOURS = np.array(
    [(255, 40, 40), (255, 193, 7), (0, 188, 212), (233, 30, 160), (118, 220, 60), (90, 110, 255), (255, 120, 20)]
)


@dataclass(frozen=True)
class Picture:
    """A JPEG as a data address, and boxes on it as (left, top, right, bottom, score, class) in its own pixels."""

    caption: str
    address: str
    size: tuple[int, int]
    boxes: list[list[float]] = field(default_factory=list)


def pictures(task: Task, sample: Sample, reading: DataOptions) -> list[Picture]:
    """None if the input is no image."""
    planes = _planes(max(sample.feed.values(), key=np.size))
    if planes is None:
        return []
    order = slice(None, None, -1 if stated_color(reading) == "bgr" else 1)
    pixels = pixels_of(planes, reading)
    photo = _image((_stretched(planes, planes) if pixels is None else pixels)[..., order])
    if isinstance(task, Detector):
        sides = (_on(photo, planes, boxes) for boxes in task.boxes(sample))
        return [_picture(side, photo, boxes) for side, boxes in zip(_SIDES, sides, strict=True)]
    if isinstance(task, ClassMap):
        return _masks(photo, *(np.squeeze(task.classes(side)) for side in (sample.expected, sample.actual)))
    if isinstance(task, means.Image):
        wanted, got = (_planes(side[task.output]) for side in (sample.expected, sample.actual))
        if wanted is not None and got is not None:
            return list(map(_picture, _SIDES, (_image(_stretched(side, wanted)[..., order]) for side in (wanted, got))))
    if isinstance(task, Classes):
        before, after = (task.ranking(side[task.output])[0, 0] for side in (sample.expected, sample.actual))
        return [_picture(f"Class {before} in float, {after} quantized", photo)]
    return [_picture("Input", photo)]


def _planes(tensor: Array) -> Array | None:
    """A tensor that holds an image, as [height, width, 3]."""
    tensor = tensor[0] if tensor.ndim == 4 and len(tensor) else tensor
    if tensor.ndim == 3 and len(tensor) in (1, 3):
        tensor = np.moveaxis(tensor, 0, 2)
    is_image = tensor.ndim == 3 and tensor.shape[2] in (1, 3) and min(tensor.shape[:2]) >= 8
    return np.broadcast_to(tensor, (*tensor.shape[:2], 3)) if is_image else None


@np.errstate(all="ignore")
def _stretched(planes: Array, like: Array) -> Array:
    """So that `like` fills 0..255, which undoes an unknown preprocessing well enough to look at."""
    low, high = float(like.min()), float(like.max())
    return (planes.astype(np.float32) - low) * (255 / (high - low or 1))


def _image(pixels: Array) -> Image.Image:
    scale = _LONGEST_SIDE / max(pixels.shape[:2])
    size = max(round(pixels.shape[1] * scale), 1), max(round(pixels.shape[0] * scale), 1)
    return Image.fromarray(np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)).resize(size)


def _picture(caption: str, image: Image.Image, boxes: Array | None = None) -> Picture:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    address = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return Picture(caption, address, image.size, [] if boxes is None else boxes.round(2).tolist())


def _on(photo: Image.Image, planes: Array, boxes: Array) -> Array:
    """The boxes in the photo's pixels. They come in the input's pixels, or as shares of its size."""
    boxes = best_first(boxes, STILL_FOUND)[:_MOST_BOXES]
    span = (1, 1) if np.all(boxes[:, :4] < 2) else planes.shape[1::-1]
    return np.column_stack([boxes[:, :4] * np.tile(np.divide(photo.size, span), 2), boxes[:, 4:]])


def _masks(photo: Image.Image, wanted: Array, got: Array) -> list[Picture]:
    if wanted.ndim != 2 or wanted.shape != got.shape:
        return [_picture("Input", photo)]
    wanted, got = (
        np.asarray(Image.fromarray(side.astype(np.int32)).resize(photo.size, Image.Resampling.NEAREST))
        for side in (wanted, got)
    )
    # The rarer classes share colours, if any must. Class 0 is as a rule the background, and stays clear.
    numbers, sizes = np.unique([wanted, got], return_counts=True)
    places = np.argsort(np.argsort(-sizes * (numbers != 0), kind="stable"))
    colours = _COLOURS[1 + places % (len(_COLOURS) - 1)]

    def tinted(where: Array, colour: Array) -> Image.Image:
        pixels = np.asarray(photo)
        return Image.fromarray(np.where(where[..., None], 0.35 * pixels + 0.65 * colour, pixels).astype(np.uint8))

    masks = [tinted(side != 0, colours[np.searchsorted(numbers, side)]) for side in (wanted, got)]
    return [*map(_picture, _SIDES, masks), _picture("Pixels that differ", tinted(wanted != got, _COLOURS[0]))]
