"""Finds the samples of one input in an array: with or without a batch axis, and in either channel order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.data.inputs import CHANNEL_COUNTS, InputSpec, Shape, check_size, fits
from quantkit.data.npy import StoredArray
from quantkit.data.preprocessing import Preprocessing, settle, states_preprocessing
from quantkit.errors import DataError, OptionError
from quantkit.numerics.affine import Array
from quantkit.options.data import DataOptions

Values = Array | StoredArray


@dataclass(frozen=True)
class Column:
    """The values of one input for a run of samples."""

    values: Values
    leading: int  # The first axes, which count pieces.
    shape: tuple[int, ...]  # Of a piece, once its axes are in order.
    move: tuple[int, int] | None = None  # The channel axis of a piece, and where it belongs.
    repeats: int = 1  # Samples that share a piece.
    preprocessing: Preprocessing | None = None  # For pieces that are the pixels of an image.

    @property
    def count(self) -> int:
        return math.prod(self.values.shape[: self.leading]) * self.repeats

    def read(self, indices: Sequence[int], origin: str) -> Iterator[Array]:
        check_size(self.shape, origin)
        for piece in self._pieces([index // self.repeats for index in indices]):
            ordered = (np.moveaxis(piece, *self.move) if self.move else piece).reshape(self.shape)
            if self.preprocessing:
                from quantkit.data.images import preprocess  # Pillow loads only when there are images.

                ordered = preprocess(ordered, self.preprocessing, origin)
            yield ordered

    def _pieces(self, indices: Sequence[int]) -> Iterator[Array]:
        values = self.values
        if isinstance(values, StoredArray):
            return values.pieces(self.leading, indices)
        return (np.asarray(values[np.unravel_index(index, values.shape[: self.leading])]) for index in indices)


def leading_column(values: Values, spec: InputSpec, options: DataOptions, origin: str) -> Column:
    """The column of the input that counts the samples."""
    _check_numeric(values, spec, origin)
    wanted = _wanted(values, spec)
    if values.dtype == np.uint8 and len(wanted) == 4:
        takes_floats = np.dtype(spec.dtype).kind == "f" and spec.pixels is None
        if states_preprocessing(options) or (takes_floats and options.preset is None):
            return _pixels(values, spec, options, origin)
    elif states_preprocessing(options):
        raise OptionError(
            f"{origin} holds {values.dtype} values, which go to the model as they are. Image preprocessing applies "
            "to images and uint8 pixels only: leave its options out, of the recipe too."
        )
    calls = math.prod(values.shape[: len(values.shape) - len(wanted)])
    column = _batched(values, wanted) if wanted and not spec.batch_axis else _whole(values, wanted, calls)
    if column is None:
        raise _misfit(values, spec, origin)
    return column


def other_column(values: Values, spec: InputSpec, count: int, batch: int, origin: str) -> Column:
    """The column of a further input: a value for each of `count` samples, or one that they share."""
    _check_numeric(values, spec, origin)
    wanted = _wanted(values, spec)
    if spec.batch_axis and len(values.shape) == len(wanted) and values.shape[1] == count > batch and not count % batch:
        values = np.stack(np.split(values.read() if isinstance(values, StoredArray) else values, count // batch, 1))
    batched = _batched(values, wanted) if wanted and wanted[0] in (None, batch) and not spec.batch_axis else None
    if batched and batched.count == count:
        return batched
    if batched and batched.count > 1 and count > 1:
        raise DataError(f"{origin} has {count} samples, but {batched.count} for the {spec}. Give as many of each.")
    column = _whole(values, wanted, count) or (replace(batched, repeats=count) if batched and batched.count else None)
    if column is None:
        raise _misfit(values, spec, origin)
    return column


def _wanted(values: Values, spec: InputSpec) -> Shape:
    return (None,) * len(values.shape) if spec.shape is None else spec.shape


def _batched(values: Values, wanted: Shape) -> Column | None:
    """One sample, a batch, or a stack of batches."""
    shape, sample = values.shape, wanted[1:]
    leading = len(shape) - len(sample)
    channels_last = len(sample) > 2 and sample[-1] in CHANNEL_COUNTS and sample[0] not in CHANNEL_COUNTS
    if 0 <= leading <= 2:
        piece = shape[leading:]
        if fits(piece, sample):
            return Column(values, leading, (1, *piece))
        moved = (*piece[1:], *piece[:1]) if channels_last else (*piece[-1:], *piece[:-1])
        if len(sample) > 2 and fits(moved, sample):
            return Column(values, leading, (1, *moved), move=(0, -1) if channels_last else (-1, 0))
    grey = (*shape[-2:], 1) if channels_last else (1, *shape[-2:])
    if len(shape) in (2, 3) and fits(grey, sample) and sample[-1 if channels_last else 0] == 1:
        return Column(values, len(shape) - 2, (1, *grey))
    return None


def _whole(values: Values, wanted: Shape, count: int) -> Column | None:
    """An input without a batch axis: one value for all samples, or a stack with one for each model call."""
    shape = values.shape
    if fits(shape, wanted):
        return Column(values, 0, shape, repeats=max(count, 1))
    if shape and shape[0] and count % shape[0] == 0 and fits(shape[1:], wanted):
        return Column(values, 1, shape[1:], repeats=max(count // shape[0], 1))
    return None


def _pixels(values: Values, spec: InputSpec, options: DataOptions, origin: str) -> Column:
    shape, steps = values.shape, settle(spec, options)
    if len(shape) in (3, 4, 5):
        last, first = shape[-1] in CHANNEL_COUNTS, shape[-3] in CHANNEL_COUNTS
        # For a grey model, [3, H, W] is three images.
        if last or (first and (len(shape) > 3 or steps.color != "gray")):
            height, width, channels = shape[-3:] if last else (*shape[-2:], shape[-3])
            image = (height, width) if channels == 1 else (height, width, channels)
            return Column(values, len(shape) - 3, image, move=None if last else (0, -1), preprocessing=steps)
    if len(shape) in (2, 3):
        return Column(values, len(shape) - 2, shape[-2:], preprocessing=steps)
    raise _misfit(values, spec, origin)


def _check_numeric(values: Values, spec: InputSpec, origin: str) -> None:
    if values.dtype.kind not in "biuf":
        raise DataError(f"{origin} holds {values.dtype} values for the {spec}. Give an array of real numbers.")


def _misfit(values: Values, spec: InputSpec, origin: str) -> DataError:
    return DataError(
        f"{origin} has shape {list(values.shape)}, which does not fit the {spec}. "
        "Give one sample, or several along axis 0."
    )
