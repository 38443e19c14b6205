"""Keeps memory in bounds where a sample is so large that all of its activations would not fit at once."""

import ctypes
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.data.progress import Progress
from quantkit.errors import ModelError
from quantkit.graph.edit import dims, name_of
from quantkit.graph.session import Session

_LARGE_BYTES = 6 << 20
_BYTES_AT_ONCE = 1 << 27
# A crop keeps about this many pixels a side, and drops a multiple of the stride that a network may have.
_CROP_SIDE, _STRIDE = 384, 128


def is_large(feed: Feed) -> bool:
    """Whether a call holds more than about half a megapixel."""
    return sum(array.nbytes for array in feed.values()) > _LARGE_BYTES


def releasing_memory(progress: Progress | None) -> Progress:
    """At each step, also hand freed memory back. glibc would keep it, and the process would grow to twice its need."""
    trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else lambda _: 0

    def report(stage: str, done: int, total: int | None) -> None:
        trim(0)
        if progress:
            progress(stage, done, total)

    return report


def in_groups(names: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> Iterator[list[str]]:
    """Runs of float tensors that fit in memory together."""
    group, size = list[str](), 0
    for name in names:
        own = 4 * int(np.prod(shapes.get(name, ())))
        if group and size + own > _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(name)
        size += own
    yield group


def cropped(model: ir.Model, feeds: Sequence[Feed]) -> Sequence[Feed]:
    """A part of each large sample, from the centre, if the model takes that. Otherwise the samples as they are."""
    crops = [
        {name_of(value): feed[name_of(value)][_window(value, feed)] for value in model.graph.inputs} for feed in feeds
    ]
    crops = [{name: np.array(array) for name, array in crop.items()} for crop in crops]
    with suppress(ModelError):
        run = Session(model, optimize=False, arena=False).run
        for crop in crops:
            run(crop)
        return crops
    return feeds


def _window(value: ir.Value, feed: Feed) -> tuple[slice, ...]:
    shape = feed[name_of(value)].shape
    free = [isinstance(size, str) for size in dims(value) or (1,) * len(shape)]
    cuts = (
        max(size - _CROP_SIDE, 0) // _STRIDE * _STRIDE // 2 * is_free for size, is_free in zip(shape, free, strict=True)
    )
    return tuple(slice(cut, size - cut) for size, cut in zip(shape, cuts, strict=True))
