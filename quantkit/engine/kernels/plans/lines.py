"""Bands of an input image, copied into scratch with their padding so that no tile has an edge to mind."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.staging import stage_lines
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.plans.spans import SHARED, Span, constant, readable, scratch
from quantkit.engine.kernels.steps import ALIGNMENT, Tensor


@dataclass(frozen=True)
class Lines:
    """Line l interleaves `slots` rows of an image, from row `top` + l * `spacing` on, between margins of pixels."""

    cpu: Cpu
    source: Tensor
    blank: int = 0
    left: int = 0
    right: int = 0
    item_size: int = 1
    slots: int = 1
    top: int = 0
    spacing: int = 1
    flips: bool = False

    @property
    def pixel_size(self) -> int:
        return self.source.pixel_size * self.slots * self.item_size

    @property
    def pitch(self) -> int:
        return round_up((self.left + self.source.shape[2] + self.right) * self.pixel_size, ALIGNMENT)

    def space(self, count: int) -> Span:
        """Where this many lines are staged."""
        return scratch(count * self.pitch)

    def stage(self, image: int, lines: range) -> tuple[Call, Span]:
        """The call that stages these lines, and where it leaves them."""
        (_, height, width, _), size = self.source.shape, self.source.pixel_size
        floats = self.source.dtype == "float32"
        count, target = width * size, self.space(len(lines))
        rows = self.top + np.arange(lines.start, lines.stop)[:, None] * self.spacing + np.arange(self.slots)
        offsets = np.where((rows >= 0) & (rows < height), rows * count, -1).astype(np.int32)
        staging = call(
            stage_lines,
            self.cpu,
            self.slots,
            self.item_size,
            floats,
            self.flips,
            source=readable(self.source)
            .at(image * height * count)
            .holding(height * count + (0 if floats else 4 * self.cpu.width)),
            row_offsets=constant(offsets),
            blank_row=blank_row(self.blank, 64),
            lines=len(lines),
            left=self.left * size,
            count=count,
            right=self.right * size,
            target=target.holding(len(lines) * self.pitch + 4 * self.cpu.width),
            pitch=self.pitch,
        )
        return staging, target


def blank_row(level: int, size: int) -> Span:
    """`size` bytes of one level."""
    return _filled(level, 1 << size.bit_length()).first(size)


@lru_cache(maxsize=256)
def _filled(level: int, size: int) -> Span:
    return constant(np.full(size, level, np.uint8), SHARED)
