"""Settles how images become one input of a model, from the options, a preset and the input's shape."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.data.inputs import InputSpec, check_size
from quantkit.errors import DataError, OptionError
from quantkit.numerics.affine import Array
from quantkit.options.data import Align, Color, DataOptions, Fit, Interpolation, Layout, Preset

_LETTERBOX = DataOptions(size=(640, 640), fit="pad", fill=114, interpolation="opencv", mean=(0.0,))
# Means and deviations are in 0..255 units.
PRESETS: dict[Preset, DataOptions] = {
    "imagenet": DataOptions(size=(224, 224), fit="crop", mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375)),
    "caffe": DataOptions(size=(224, 224), fit="crop", color="bgr", mean=(103.939, 116.779, 123.68), std=(1.0,)),
    "yolo": replace(_LETTERBOX, std=(255.0,)),
    "yolox": replace(_LETTERBOX, align="top-left", color="bgr", std=(1.0,)),
    "signed": DataOptions(mean=(127.5,), std=(127.5,)),
    "unit": DataOptions(mean=(0.0,), std=(255.0,)),
    "raw": DataOptions(mean=(0.0,), std=(1.0,)),
}
PRESET_CROP_SHARE = 224 / 256

_HOW_TO_STATE = """\
  --preset imagenet        shorter side to 256, centre crop of 224, torchvision's mean and std
  --preset caffe           the same crop, BGR, mean subtracted
  --preset yolo|yolox      letterbox on grey: centred RGB as 0..1, or top-left BGR as 0..255
  --preset unit|signed|raw pixels as 0..1, -1..1 or 0..255
  --mean M,M,M --std S,S,S in 0..255 units, or in 0..1 units with --pixel-max 1
  --fit stretch|crop|pad, --resize N, --size H,W, --color rgb|bgr|gray, --layout nchw|nhwc
  --recipe FILE.toml       the same options from a file"""


@dataclass(frozen=True)
class Preprocessing:
    """Every step from an image to an input: fit to `size`, order the colours, then (pixel - mean) / std."""

    size: tuple[int, int] | None
    fit: Fit | None
    resize: int | None
    fill: int
    align: Align
    interpolation: Interpolation
    color: Color
    layout: Layout | None  # None for a grey input without a channel axis.
    mean: tuple[float, ...]
    std: tuple[float, ...]


def states_preprocessing(options: DataOptions) -> bool:
    """Whether the options ask for any change to the pixels."""
    steps = (options.mean, options.std, options.pixel_max, options.size, options.fit, options.resize, options.color)
    padding = (options.fill, options.align)
    return options.preset not in (None, "raw") or any(step is not None for step in (*steps, *padding))


def stated_color(options: DataOptions) -> Color:
    """The order of a colour image's channels."""
    return options.color or _preset(options).color or "rgb"


def pixels_of(image: Array, options: DataOptions) -> Array | None:
    """An input with its channels last, back in 0..255 units, if the options say how it left them."""
    if not _states_units(options):
        return None
    mean, std = _mean_and_std(options, _preset(options), stated_color(options))
    return np.asarray(image * np.array(std) + mean)


def _preset(options: DataOptions) -> DataOptions:
    return PRESETS[options.preset] if options.preset else DataOptions()


def _states_units(options: DataOptions) -> bool:
    return bool(options.preset or options.mean or options.std or options.pixel_max)


def settle(spec: InputSpec, options: DataOptions) -> Preprocessing:
    """The preprocessing for one input. What neither the options nor the model state is an error, not a guess."""
    preset = _preset(options)
    layout, channels, fixed_size = _axes(spec, options.layout)
    color = options.color or ("gray" if channels == 1 else stated_color(options))
    if channels not in (None, 1 if color == "gray" else 3):
        raise OptionError(f"The {spec} takes {channels} channel(s), which {color} images do not have. See --color.")
    if spec.pixels:  # The model has taken these steps over, so the options have no say in them.
        color = "gray" if color == "gray" else "bgr" if spec.pixels.bgr else "rgb"
        mean, std = spec.pixels.mean, spec.pixels.std
    else:
        mean, std = _normalization(spec, options, preset, color)
    size = _size(spec, fixed_size, options.size or (None if any(fixed_size) or options.resize else preset.size))
    fit, resize = _fitting(size, options, preset)
    fill = (preset.fill or 0) if options.fill is None else options.fill
    align = options.align or preset.align or "center"
    interpolation = options.interpolation or preset.interpolation or "bilinear"
    return Preprocessing(size, fit, resize, fill, align, interpolation, color, layout, mean, std)


def _axes(spec: InputSpec, given: Layout | None) -> tuple[Layout | None, int | None, tuple[int | None, ...]]:
    """The layout, the channels, and the height and width, as far as the model states them."""
    shape = (None,) * 4 if spec.shape is None else spec.shape
    if len(shape) == 3 and 3 not in (shape[0], shape[2]):
        return None, 1, shape[1:]
    if len(shape) != 4:
        raise DataError(f"The {spec} is not a batch of images. Give its samples as .npy or .npz arrays.")
    channels: dict[Layout, int | None] = {"nchw": shape[1], "nhwc": shape[3]}
    possible = [layout for layout, count in channels.items() if count in (None, 1, 3)]
    likely = [layout for layout in possible if channels[layout]] or possible
    if not possible:
        raise DataError(f"The {spec} has no axis of 1 or 3 colour channels. Give its samples as .npy or .npz arrays.")
    if given and given not in likely:
        raise OptionError(f"The {spec} is not {given}. Leave --layout out.")
    if not given and len(likely) > 1:
        raise OptionError(f"The {spec} does not show which axis has the colours. Give --layout nchw or nhwc.")
    layout = given or likely[0]
    return layout, channels[layout], shape[2:] if layout == "nchw" else shape[1:3]


def _size(spec: InputSpec, fixed: tuple[int | None, ...], given: tuple[int, ...] | None) -> tuple[int, int] | None:
    if given is None:
        if fixed[0] and fixed[1]:
            return fixed[0], fixed[1]
        if any(fixed):
            raise OptionError(f"The {spec} fixes only one of height and width. Give both, as --size H,W.")
        return None
    if len(given) not in (1, 2):
        raise OptionError(f"--size takes a height and a width, such as 224,224, not {len(given)} numbers.")
    size = given[0], given[-1]
    if any(want not in (None, got) for want, got in zip(fixed, size, strict=True)):
        raise OptionError(f"--size {size[0]},{size[1]} (height, width) does not fit the {spec}. Leave it out.")
    check_size((3, *size), "--size")
    return size


def _fitting(size: tuple[int, int] | None, options: DataOptions, preset: DataOptions) -> tuple[Fit | None, int | None]:
    fit = options.fit or ("crop" if options.resize is not None else preset.fit)
    if options.fit and size is None:
        raise OptionError(f"--fit {fit} needs --size H,W, since the model leaves the height and width free.")
    if options.resize and fit != "crop":
        raise OptionError(f"--resize scales before a crop and has no use with --fit {fit}. Give --resize 0.")
    if fit != "pad" and (options.fill is not None or options.align):
        raise OptionError("--fill and --align say how an image is padded. Give --fit pad, or leave them out.")
    if fit == preset.fit == "crop" and options.resize is None and size:
        return fit, round(max(size) / PRESET_CROP_SHARE)
    return fit, options.resize or None


def _normalization(
    spec: InputSpec, options: DataOptions, preset: DataOptions, color: Color
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation in 0..255 units."""
    takes_pixels = np.dtype(spec.dtype) == np.uint8 and spec.levels is None
    if not (takes_pixels or _states_units(options)):
        raise OptionError(f"State how pixels become the {spec}, as the model was trained:\n{_HOW_TO_STATE}")
    _check_units(options)
    mean, std = _mean_and_std(options, preset, color)
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, 1 if color == "gray" else 3):
            raise OptionError(f"The {name} has {len(values)} values, which does not suit {color} images. See --{name}.")
    if takes_pixels and (any(mean) or set(std) != {1.0}):
        raise OptionError(f"The {spec} takes uint8 pixels as they are. Give no mean or std, and no preset but raw.")
    return mean, std


def _mean_and_std(options: DataOptions, preset: DataOptions, color: Color) -> tuple[tuple[float, ...], ...]:
    if {color, preset.color or "rgb"} == {"rgb", "bgr"} and preset.mean and preset.std:
        preset = replace(preset, mean=preset.mean[::-1], std=preset.std[::-1])
    unit = 255.0 if options.pixel_max == 1 else 1.0
    mean = tuple(unit * value for value in options.mean) if options.mean else preset.mean or (0.0,)
    return mean, tuple(unit * value for value in options.std) if options.std else preset.std or (unit,)


def _check_units(options: DataOptions) -> None:
    mean, std = [abs(value) for value in options.mean or ()], options.std or ()
    if min(std, default=1) <= 0:
        raise OptionError("--std must be above zero: it divides the pixels.")
    if options.pixel_max == 1:
        if max([*mean, *std], default=0) > 2:
            raise OptionError("--pixel-max is 1, but --mean or --std is in 0..255 units. Give --pixel-max 255.")
    elif 0 < max(mean, default=0) < 1 or max(std, default=1) < 1:
        raise OptionError(
            "--mean or --std looks like 0..1 units, but pixels run from 0 to 255. Give --pixel-max 1, or values in "
            "0..255 units. The input is (pixel - mean) / std, so a scale factor goes in as its inverse."
        )
