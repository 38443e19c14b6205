"""One call of a shader, as plain data that needs no device."""

from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from quantkit.engine.ops.operator import Shape
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Array

INPUT_BUFFERS = ("first", "second", "third", "fourth", "fifth")


@dataclass(frozen=True, eq=False)
class Slot:
    """Bytes on the device."""

    size: int


@dataclass(frozen=True)
class Image:
    """A slot, seen as a dense NHWC tensor."""

    slot: Slot
    shape: Shape

    @classmethod
    def new(cls, shape: Shape, item_size: int = 1) -> "Image":
        return cls(Slot(prod(shape) * item_size), shape)


@dataclass(frozen=True)
class Shader:
    """Files of WGSL, the constants that pick a variant of them, and generated code that they call."""

    files: tuple[str, ...]
    constants: tuple[tuple[str, int], ...]
    code: str = ""

    @classmethod
    def of(cls, *files: str, **constants: int) -> "Shader":
        return cls(files, tuple((name, int(value)) for name, value in constants.items()))

    def after(self, code: str) -> "Shader":
        return replace(self, code=code)


@dataclass(frozen=True, eq=False)
class Dispatch:
    """`constants` and `tables` are the contents of the two read-only buffers of those names."""

    label: str
    shader: Shader
    workgroups: int
    parameters: dict[str, int]
    inputs: tuple[Slot, ...]
    output: Slot
    constants: Array = field(default_factory=lambda: np.zeros(4, np.int32))
    tables: Array = field(default_factory=lambda: np.zeros(4, np.int32))


def storage_offset(dtype: str) -> int:
    """What is added to a level to store it in a byte."""
    return 128 if dtype == "int8" else 0


def stored(levels: Array) -> Array:
    return np.asarray(levels.astype(np.int16) + storage_offset(levels.dtype.name), np.uint8)


def strides_of(shape: Shape) -> list[int]:
    """An axis of size 1 has none, so that it broadcasts."""
    return [prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def window_parameters(window: Window, x: Image, y: Image) -> dict[str, int]:
    names = (
        *("kernel_height", "kernel_width", "stride_down", "stride_across", "dilation_down", "dilation_across"),
        *("top", "left", "samples", "height", "width", "output_height", "output_width"),
    )
    values = (*window.kernel, *window.strides, *window.dilations, *window.pads[:2], *x.shape[:3], *y.shape[1:3])
    return dict(zip(names, values, strict=True)) | {"taps": prod(window.kernel)}
