"""Weights and calls for the depthwise kernel that slides along the image."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.depthwise import Strip, slide_depthwise
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.plans.calls import Machine, Task, call
from quantkit.engine.kernels.plans.layouts import in_steps
from quantkit.engine.kernels.plans.lines import blank_row
from quantkit.engine.kernels.plans.output import finishes, stored
from quantkit.engine.kernels.plans.panels import laid_out
from quantkit.engine.kernels.plans.regions import RegionPlan, epilogue_calls
from quantkit.engine.kernels.plans.saturation import fastest_dot
from quantkit.engine.kernels.plans.schemes import folded_bias
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.plans.spans import Span, adopted, readable, writable
from quantkit.engine.kernels.steps import Tensor
from quantkit.engine.ops.convolution import Convolution
from quantkit.numerics.affine import Affine, Array


class Strips(NamedTuple):
    """The panels that one kernel takes."""

    strip: Strip
    panels: Span
    panel_count: int
    bounds: Span


def pack_strips(layer: Convolution, cpu: Cpu) -> list[Strips]:
    """Empty for a depthwise layer that the kernel does not take."""
    window, channels = layer.window, layer.output_channels
    (stride, _), (dilation, _) = window.strides, window.dilations
    square = len({*window.strides}) == len({*window.dilations}) == 1 and 1 in (stride, dilation)
    largest, fewest = cpu.tuning.sliding
    gains = stride <= window.kernel[1] and max(window.kernel) <= largest and channels >= fewest
    if not (square and gains and isinstance(layer.output, Affine)):
        return []
    weights = layer.weights.centred()[:, 0].swapaxes(1, 2)
    dot = fastest_dot(cpu.lanewise_dots, weights)
    return list(_packed(layer, cpu, dot, in_steps(weights, dot).reshape(channels, -1))) if dot.depth == 4 else []


def _packed(layer: Convolution, cpu: Cpu, dot: Dot, weights: Array) -> Iterator[Strips]:
    forms, bias = finishes(layer, cpu), folded_bias(layer, dot, layer.weight_totals)
    # Interleaving within 16 bytes leaves vector v with bytes 4v to 4v + 3 of each 16.
    order = np.arange(cpu.width).reshape(-1, 4, 4).swapaxes(0, 1).ravel()
    for size, firsts in _strip_starts(cpu, layer.output_channels).items():
        members = np.array(firsts)[:, None] + order % size
        chosen = np.argmax([exact[members].all(1) for _, exact in forms], 0)
        for form in np.unique(chosen):
            own, finish = members[chosen == form], forms[form][0]
            parts = [values[own][:, None] for values in finish.columns(bias)]
            data = laid_out(own[:, :1], [*parts, weights[own].swapaxes(1, 2)])
            strip = Strip(dot, finish.form, layer.window.kernel, layer.window.strides[0], size)
            yield Strips(strip, adopted(data), len(own), finish.bounds)


def _strip_starts(cpu: Cpu, channels: int) -> dict[int, list[int]]:
    """The first channels of the strips of each size. The last strip overlaps the one before, so none is partial."""
    sizes, done = [size for size in (64, 32, 16) if size <= min(cpu.width, channels)], 0
    starts: dict[int, list[int]] = {}
    while done < channels:
        size = min((size for size in sizes if size >= channels - done), default=sizes[0])
        starts.setdefault(size, []).append(min(done, channels - size))
        done += size
    return starts


def strip_tasks(
    packed: Sequence[Strips], layer: Convolution, x: Tensor, y: Tensor, machine: Machine, epilogue: Sequence[RegionPlan]
) -> Iterator[Task]:
    """A band is a number of output rows."""
    (batch, height, width, pitch), (_, rows, columns, _) = x.shape, y.shape
    cpu, window, image_size = machine.cpu, layer.window, height * width * pitch
    # A whole blank row stands for those above and below the image. One vector of it serves beside the image.
    last = (rows - 1) * window.strides[0] - window.pads[0] + (window.kernel[0] - 1) * window.dilations[0]
    blank_pixels = width if window.pads[0] > 0 or last >= height else 0
    blank = blank_row(stored(layer.input.zero_point, layer.input.dtype), blank_pixels * pitch + cpu.width)
    threads = machine.threads_for(y.nbytes / cpu.lanes * window.kernel[1])
    parts = round_up(batch * ceil_div(image_size + y.nbytes // batch, cpu.tuning.band_bytes), threads)
    bands = split(rows, ceil_div(parts, batch), cpu.width // min(own.strip.channels for own in packed))
    for image, band in product(range(batch), bands):
        pixels = range((image * rows + band.start) * columns, (image * rows + band.stop) * columns)
        shared: dict[str, Span | int] = {
            "source": readable(x).at(image * image_size).holding(image_size),
            "blank_row": blank,
            **{"height": height, "width": width, "pitch": pitch, "dilation": window.dilations[0]},
            **{"top": band.start * window.strides[0] - window.pads[0], "left": -window.pads[1]},
            "target": writable(y).at(pixels.start * pitch).holding(len(pixels) * pitch),
            **{"rows": len(band), "columns": columns},
        }
        task = [
            call(slide_depthwise, cpu, strip, panels=panels, panel_count=count, bounds=bounds, **shared)
            for strip, panels, count, bounds in packed
        ]
        yield task + epilogue_calls(epilogue, pixels, range(pitch))
