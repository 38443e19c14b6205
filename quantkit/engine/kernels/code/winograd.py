"""The input and output transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), exact in integers."""

from collections.abc import Callable, Sequence

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I16, I32, Emitter, Value
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form, output_size

# By the side of an output tile. G has whole numbers, so the results come out 4 or 576 = 9 * 2^6 times too large.
WEIGHT_TRANSFORMS = {
    2: ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    4: ((1, 0, 0), (-1, -1, -1), (-1, 1, -1), (1, 2, 4), (1, -2, 4), (0, 0, 1)),
}
LOST_BITS = {2: 2, 4: 6}
_INVERSE_OF_NINE = pow(9, -1, 2**32)

Line = Sequence[Value]


def transform_input(
    b: Emitter,
    cpu: Cpu,
    side: int,
    *,
    source: Value,
    tile_offsets: Value,
    tiles: Value,
    line_pitch: Value,
    channels: Value,
    target: Value,
    position_pitch: Value,
    tile_pitch: Value,
) -> None:
    """Patches of bytes to int16 [tile][position][channel], written in whole vectors."""
    size, lanes = side + 2, cpu.width // 2
    with b.loop(tiles) as tile, b.loop(channels, lanes) as channel:
        corner = source + b.offset(tile_offsets, tile) + channel
        patch = [
            [b.load(corner + line_pitch * y + channels * x, I8, lanes).to(I16, signed=False) for x in range(size)]
            for y in range(size)
        ]
        place = target + tile * tile_pitch + channel * 2
        for line in _both_axes(_input_line, patch):
            for value in line:
                b.store(place, value)
                place += position_pitch


def transform_output(
    b: Emitter,
    cpu: Cpu,
    side: int,
    vectors: int,
    form: Form,
    *,
    source: Value,
    tile_pitch: Value,
    tiles: Value,
    target: Value,
    pixel_offsets: Value,
    channels: Value,
    parameters: Value,
    bounds: Value,
) -> None:
    """int32 [tile][position][`vectors` vectors] to finished pixels. `parameters` is [vector][bias, parameters]."""
    finisher, size = Finisher(b, cpu, form, bounds), side + 2
    item_size = output_size(form)
    with b.loop(tiles) as tile, b.loop(channels, cpu.lanes) as channel:
        start = source + tile * tile_pitch + channel * 4
        sums = [
            [b.load(start + (y * size + x) * vectors * cpu.width, I32, cpu.lanes) for x in range(size)]
            for y in range(size)
        ]
        own = parameters + channel * 4 * (1 + PARAMETER_COUNTS[form])
        bias = b.load(own, I32, cpu.lanes)
        scaled = [value for line in _both_axes(_output_line, sums) for value in line]
        exact = [[((value * _INVERSE_OF_NINE if side == 4 else value) >> LOST_BITS[side]) + bias] for value in scaled]
        origin = target + channel * item_size
        targets = [origin + b.offset(pixel_offsets, tile * side**2 + pixel) for pixel in range(side**2)]
        # Pixels past the image's edge point at the last one inside it, which is stored after them.
        finisher.store(exact[::-1], finisher.parameters(own + cpu.width, 1), targets[::-1], channels - channel)


def _both_axes(transform: Callable[[Line], Line], rows: Sequence[Line]) -> list[Line]:
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]


def _input_line(d: Line) -> Line:
    """B-transpose times a line."""
    if len(d) == 4:
        return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]
    even_4, odd_4, even_1, odd_1 = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]) * 4 + even_1, d[5] - d[3] - odd_1 * 4
    return first, even_4 + odd_4, even_4 - odd_4, even_1 + odd_1 * 2, even_1 - odd_1 * 2, last


def _output_line(m: Line) -> Line:
    """A-transpose times a line. For F(4x4) its columns are scaled by (6, 4, 4, 1, 1, 24), which G left out."""
    if len(m) == 4:
        return m[0] + m[1] + m[2], m[1] - m[2] - m[3]
    even_1, odd_1, even_2, odd_2 = (m[1] + m[2]) * 4, (m[1] - m[2]) * 4, m[3] + m[4], m[3] - m[4]
    return m[0] * 6 + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + odd_2 * 8 + m[5] * 24
