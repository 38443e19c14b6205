"""What a model asks of its inputs, and the checks that every sample passes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.data.pixels import Pixels
from quantkit.errors import DataError, ModelError
from quantkit.numerics.affine import Affine, Array

Feed = dict[str, Array]
Shape = tuple[int | None, ...]

MAX_SAMPLE_ELEMENTS = 2**29
CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. A size of None is free, and a shape of None leaves the rank free too.

    An input that is not `batched` takes one bare image. Axis 0 of `shape` is then ours, and the feed goes without it.
    A recurrent state or a sequence has its batch on axis 1, and is never cut along axis 0. An input that takes
    `levels` has real values quantized for it. With `pixels` it stands for the camera's bytes, and its samples are
    those, or else the float model's.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    batched: bool = True
    batch_axis: int = 0
    levels: Affine | None = None
    pixels: Pixels | None = None

    def __str__(self) -> str:
        if self.shape is None:
            return f"input {self.name!r}"
        return f"input {self.name!r} of shape {shape_text(self.shape if self.batched else self.shape[1:])}"


def shape_text(shape: Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def fits(shape: Sequence[int], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted, strict=True))


def leading_input(inputs: Sequence[InputSpec]) -> InputSpec:
    """The input that counts the samples: the first of the highest rank, and one with its batch in front if possible."""

    def precedence(spec: InputSpec) -> tuple[bool, int]:
        rank = 4 if spec.shape is None else len(spec.shape)
        return rank > 1 and not spec.batch_axis, rank

    return max(inputs, key=precedence)


def batch_size(inputs: Sequence[InputSpec]) -> int:
    """Samples in one model call: one, unless the model fixes more."""
    lead = leading_input(inputs)
    return (lead.shape[0] or 1) if lead.shape and not lead.batch_axis else 1


def check_size(shape: Sequence[int], origin: str) -> None:
    """Refuse an oversized sample before any memory is taken for it."""
    if math.prod(shape) > MAX_SAMPLE_ELEMENTS:
        raise DataError(
            f"{origin}: a sample of shape {list(shape)} is past the limit of {MAX_SAMPLE_ELEMENTS:,} values. "
            "Use smaller samples."
        )


def as_input(array: Array, spec: InputSpec, sample: str) -> Array:
    """A contiguous copy in the input's type. Refuses values that the type cannot hold."""
    where = f"Sample {sample}, input {spec.name!r}"
    if spec.pixels:
        array = spec.pixels.affine.dequantize(array) if array.dtype == np.uint8 else spec.pixels.as_real(array)
    if spec.levels and array.dtype.kind == "f":
        array = spec.levels.quantize(as_input(array, InputSpec(spec.name, np.dtype(np.float32), spec.shape), sample))
    with np.errstate(all="ignore"):
        converted = np.array(array, spec.dtype, order="C")
    if converted.dtype.kind in "biu":
        if converted.dtype != array.dtype and not np.array_equal(converted, array):
            raise DataError(
                f"{where}: the model takes {converted.dtype}, which cannot hold these {array.dtype} values "
                f"({array.min():g} to {array.max():g}). Give the values as the model takes them."
            )
    elif not np.isfinite(converted).all():
        if np.isfinite(array).all():
            raise DataError(f"{where}: {np.abs(array).max():g} is too large for {converted.dtype}. Scale the sample.")
        kind = "NaN" if np.isnan(array).any() else "Inf"
        raise DataError(f"{where}: the values include {kind}. Repair or remove the sample.")
    return converted


@contextmanager
def naming_samples(feed: Mapping[str, Array], *names: str) -> Iterator[None]:
    """Say which samples a model cannot run, or that it is the first. As a rule their size is the cause."""
    try:
        yield
    except ModelError as error:
        which = f"sample {', '.join(names)}" if names else "the first sample"
        shapes = ", ".join(shape_text(array.shape) for array in feed.values())
        raise ModelError(
            f"The model fails on {which}, of shape {shapes}. If it takes only some sizes, such as multiples of 32, "
            f"resize the samples: for images, with --size H,W and --fit. {error}"
        ) from error
