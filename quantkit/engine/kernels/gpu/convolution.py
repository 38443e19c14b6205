"""Convolution, depthwise convolution and fully connected layers, with what is fused into them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from quantkit.engine.kernels.gpu.bytewise import pair_table, take_channels
from quantkit.engine.kernels.gpu.dispatch import (
    Dispatch,
    Image,
    Shader,
    ceil_div,
    storage_offset,
    stored,
    window_parameters,
)
from quantkit.engine.kernels.gpu.output_stage import rule_number, stage_parameters
from quantkit.engine.kernels.gpu.packing import Packed, packed
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.output_stage import Requantize
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Array

_THREADS, _STRIP = 128, 4
# About what keeps a large GPU busy. With fewer workgroups than this, smaller tiles finish sooner.
_ENOUGH_WORKGROUPS = 384


@dataclass(frozen=True)
class Tile:
    """Threads across the output channels, and the quads of pixels and blocks of channels that each one sums."""

    across: int
    rows: int
    blocks: int

    @property
    def pixels(self) -> int:
        return _THREADS // self.across * self.rows * 4

    @property
    def wide(self) -> int:
        return self.across * self.blocks


TILES = (Tile(8, 2, 2), Tile(8, 1, 2), Tile(8, 2, 1), Tile(4, 1, 1), Tile(8, 1, 1))


@dataclass(frozen=True)
class Epilogue:
    """A table, and then an Add or Mul with `other`, which is its first operand if `other_first`."""

    table: Table | None = None
    binary: Add | Mul | None = None
    other: Image | None = None
    other_first: bool = False

    def tables(self) -> tuple[Array, dict[str, int]]:
        single = np.zeros(4, np.uint8) if self.table is None else stored(self.table.entries)
        parts = [single.ravel()]
        if self.binary is not None:
            pairs = pair_table(self.binary)
            parts.append((pairs.T if self.other_first else pairs).ravel())
        return np.concatenate(parts), {"table_stride": 256 * (single.ndim == 2), "pairs": single.size}


def takes_epilogue(layer: Convolution) -> bool:
    """Whether the shader writes the layer's levels where they belong, with no padding between them."""
    return isinstance(layer.output_stage, Requantize) and packed(layer).blocks * 4 == layer.output_channels


def convolution(layer: Convolution, x: Image, y: Image, epilogue: Epilogue) -> list[Dispatch]:
    """Channels that do not fill their blocks are padded before the layer, and cut off after it."""
    form, before, after = packed(layer), [], []
    input_zero = layer.input.zero_point + storage_offset(layer.input.dtype)
    if len(form.inputs) != layer.input_channels:
        narrow, x = x, Image.new((*x.shape[:3], len(form.inputs)))
        before.append(take_channels(narrow, x, form.inputs, input_zero))
    if form.blocks * 4 != layer.output_channels:
        item = y.slot.size // prod(y.shape)
        result, y = Image(y.slot, (*y.shape[:3], y.shape[3] * item)), Image.new((*y.shape[:3], form.blocks * 4), item)
        wide = Image(y.slot, (*y.shape[:3], y.shape[3] * item))
        after.append(take_channels(wide, result, (form.outputs[:, None] * item + np.arange(item)).ravel()))
    label, variant, workgroups, own = _depthwise(layer, y) if form.depthwise else _tiled(layer, form, x, y)
    tables, parameters = epilogue.tables()
    parameters |= own | window_parameters(layer.window, x, y) | stage_parameters(layer.output_stage)
    parameters |= {"input_zero": input_zero, "output_words": form.blocks, "weights": form.blocks * 4}
    variant |= {"HAS_TABLE": epilogue.table is not None, "HAS_PAIRS": epilogue.binary is not None}
    file = "depthwise" if form.depthwise else "convolution"
    shader = Shader.of("requantize", "store", file, RULE=rule_number(layer.output_stage), **variant)
    inputs = (x.slot,) if epilogue.other is None else (x.slot, epilogue.other.slot)
    return [*before, Dispatch(label, shader, workgroups, parameters, inputs, y.slot, form.constants, tables), *after]


_Launch = tuple[str, dict[str, int], int, dict[str, int]]
"""A label, the shader's constants, the number of workgroups, and the shader's own parameters."""


def _depthwise(layer: Convolution, y: Image) -> _Launch:
    window, (samples, height, width, channels) = layer.window, y.shape
    variant = {"STRIP": _STRIP, "TAPS": window.kernel[1], "STRIDE": window.strides[1], "DILATION": window.dilations[1]}
    variant["SPAN"] = (_STRIP - 1) * window.strides[1] + window.span(1)
    strips = ceil_div(width, _STRIP)
    return "depthwise", variant, ceil_div(samples * height * strips * channels // 4, _THREADS), {"strips": strips}


def choose_tile(pixels: int, blocks: int, groups: int) -> Tile:
    """The first tile that wastes few channels and still gives enough workgroups, or else the smallest."""
    for tile in TILES:
        columns = ceil_div(blocks, tile.wide)
        workgroups = columns * groups * ceil_div(pixels, tile.pixels)
        if columns * tile.wide <= blocks * 9 // 8 + 3 and workgroups >= _ENOUGH_WORKGROUPS:
            return tile
    return TILES[-1]


def _tiled(layer: Convolution, form: Packed, x: Image, y: Image) -> _Launch:
    pixels, blocks, words = prod(y.shape[:3]), form.blocks // form.groups, x.shape[3] // 4
    tile = choose_tile(pixels, blocks, form.groups)
    variant = {"ACROSS": tile.across, "ROWS": tile.rows, "BLOCKS": tile.blocks, "LOADS": tile.pixels // 64}
    variant |= {"POINTWISE": layer.skips_im2col, "TRANSPOSED": isinstance(layer, ConvTranspose)}
    parameters = {"pixels": pixels, "groups": form.groups, "group_blocks": blocks, "input_words": words}
    parameters |= {"group_words": words // form.groups, "words": words // form.groups * prod(layer.window.kernel)}
    parameters["column_tiles"] = ceil_div(blocks, tile.wide)
    workgroups = parameters["column_tiles"] * form.groups * ceil_div(pixels, tile.pixels)
    label = f"{'1x1' if layer.skips_im2col else 'tiled'} GEMM, {tile.pixels}x{tile.wide * 4}"
    return label, variant | {"ASYMMETRIC": form.asymmetric}, workgroups, parameters
