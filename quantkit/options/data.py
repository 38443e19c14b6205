"""Options for reading samples and their labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from quantkit.options.declare import option

Preset = Literal["imagenet", "caffe", "yolo", "yolox", "signed", "unit", "raw"]
Fit = Literal["stretch", "crop", "pad"]
Align = Literal["center", "top-left"]
Color = Literal["rgb", "bgr", "gray"]
Layout = Literal["nchw", "nhwc"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "area", "opencv"]

LABEL_OPTIONS = ("labels", "class_names", "first_label")


@dataclass(frozen=True)
class DataOptions:
    """Which samples to read, how images become model inputs, and where the labels are."""

    samples: int | None = option(None, "Use at most this many samples, spread over the whole set.", minimum=1)
    preset: Preset | None = option(
        None,
        "Image preprocessing by name: imagenet (torchvision's), caffe (BGR less its mean), yolo (Ultralytics' "
        "letterbox, 0..1), yolox (top-left letterbox, BGR), signed (-1..1), unit (0..1) or raw (0..255). "
        "Other options override its parts.",
    )
    size: tuple[int, ...] | None = option(
        None, "Height and width of the input, where the model leaves them free.", metavar="H,W", minimum=1
    )
    fit: Fit | None = option(
        None, "How an image reaches that size: stretch it, crop its centre, or scale it to fit and pad it (letterbox)."
    )
    fill: int | None = option(None, "The grey level that --fit pad pads with; 0 unless given.", minimum=0, maximum=255)
    align: Align | None = option(None, "Where --fit pad puts the image; center unless given.")
    resize: int | None = option(
        None, "Scale the shorter side to this many pixels before the centre crop; 0 does not scale.", minimum=0
    )
    interpolation: Interpolation | None = option(
        None, "Filter for scaling images; bilinear unless given. opencv is bilinear without smoothing."
    )
    color: Color | None = option(None, "Channel order that the model expects; rgb unless given, gray for one channel.")
    layout: Layout | None = option(None, "Axis order of the input, where its shape does not tell.")
    pixel_max: Literal[255, 1] | None = option(
        None, "The unit of mean and std: pixels run from 0 to this value before they apply; 255 unless given."
    )
    mean: tuple[float, ...] | None = option(
        None, "Subtracted from the pixels: one value, or one a channel in the model's order.", metavar="M[,M,M]"
    )
    std: tuple[float, ...] | None = option(
        None, "Divides the pixels after that: one value, or one a channel.", metavar="S[,S,S]"
    )
    labels: Path | Iterable[Any] | None = option(
        None, "True classes: a CSV or text list, by file name or in order, or a .npy array. Class folders need none."
    )
    class_names: Path | Iterable[Any] | None = option(
        None, "Class names, one a line in the order of the model's scores, for folders or labels that use names."
    )
    first_label: int | None = option(None, "The label of the model's first score; 1 for labels that count from one.")
