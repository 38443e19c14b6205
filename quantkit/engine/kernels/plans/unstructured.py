"""Weights and calls for 1x1 layers that are pruned one weight at a time."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.unstructured import QUAD_SIZE, multiply_unstructured
from quantkit.engine.kernels.plans.calls import Machine, Task, call
from quantkit.engine.kernels.plans.output import Finish, finishes
from quantkit.engine.kernels.plans.regions import RegionPlan, epilogue_calls
from quantkit.engine.kernels.plans.saturation import fastest_dot
from quantkit.engine.kernels.plans.schemes import folded_bias
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.plans.spans import SHARED, Span, constant, readable, scratch, writable
from quantkit.engine.kernels.steps import Tensor
from quantkit.engine.ops.convolution import Convolution
from quantkit.numerics.affine import Affine

# In steps of the dense kernel, for a vector of pixels: a quad, and turning an input channel or an output channel.
# A fit to 44 layers on Zen 5 gave 11.6, 9 and 6 with AVX-512, and was up to 27% short. These leave room for that.
QUAD_COST, INPUT_COST, OUTPUT_COST = 16, 12, 16
_DENSEST = 4 / QUAD_COST


class Quads(NamedTuple):
    """A layer's weights that are not zero, in fours. `cost` is that of one vector of pixels."""

    dot: Dot
    finish: Finish
    records: Span
    quads: Span
    cost: float
    share: float


def pack_quads(layer: Convolution, cpu: Cpu) -> Quads | None:
    """None for a layer that the kernel does not take, or that has too few zeros to be worth weighing."""
    weights = layer.weights.centred()[:, :, 0, 0]
    (outputs, depth), counts = weights.shape, np.count_nonzero(weights, 1)
    share = float(counts.mean()) / depth
    if share > _DENSEST or cpu.family != "x86" or depth > 2**16 or not isinstance(layer.output, Affine):
        return None
    # Neighbours with equally many quads keep the end of each one's loop predictable.
    lengths = np.maximum(-(-counts // 4), 1)
    order = np.lexsort((lengths, np.arange(outputs) // cpu.width))
    lengths, (owners, inputs) = lengths[order], np.nonzero(weights[order])
    starts = lengths.cumsum() - lengths
    places = 4 * starts[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
    values, channels = np.zeros((2, 4 * lengths.sum()), np.int32)
    values[places], channels[places] = weights[order[owners], inputs], inputs
    dot = fastest_dot(cpu.dots, values.reshape(-1, 4))
    if dot.depth != 4:
        return None
    fields = values.astype(np.int8), channels.astype(np.uint16)
    quads = np.concatenate([field.reshape(-1, 4).view(np.uint8) for field in fields], 1)
    finish = next(finish for finish, exact in finishes(layer, cpu) if exact.all())
    stage = (own[order] for own in finish.columns(folded_bias(layer, dot, layer.weight_totals)))
    records = np.stack([starts * QUAD_SIZE, lengths * QUAD_SIZE, order % cpu.width, *stage], 1).astype(np.int32)
    cost = len(quads) * QUAD_COST + round_up(depth, cpu.width) * INPUT_COST + round_up(outputs, cpu.width) * OUTPUT_COST
    return Quads(dot, finish, constant(records, SHARED), constant(quads, SHARED), cost, share)


def quad_tasks(packed: Quads, x: Tensor, y: Tensor, machine: Machine, epilogue: Sequence[RegionPlan]) -> Iterator[Task]:
    """Bands of whole vectors of pixels. Where those are too few, the threads share the channels."""
    cpu, pixels, depth, outputs = machine.cpu, prod(x.shape[:3]), x.shape[3], y.shape[3]
    threads, filled = machine.threads_for(ceil_div(pixels, cpu.width) * packed.cost / 2), round_up(depth, cpu.width)
    by_channel = pixels < 4 * cpu.width * threads and outputs >= threads * cpu.width
    shares = split(outputs, threads if by_channel else 1, cpu.width)
    parts = round_up(ceil_div(x.nbytes + y.nbytes, cpu.tuning.band_bytes), 1 if by_channel else threads)
    record_size = 4 * (4 + len(packed.finish.parameters))
    for band, own in ((band, own) for own in shares for band in split(pixels, parts, cpu.width)):
        multiplying = call(
            multiply_unstructured,
            cpu,
            packed.dot,
            packed.finish.form,
            source=readable(x).at(band.start * depth).holding((len(band) - 1) * depth + filled),
            depth=depth,
            planes=scratch(filled * cpu.width),
            target=writable(y).at(band.start * outputs + own.start).holding((len(band) - 1) * outputs + len(own)),
            pitch=outputs,
            rows=len(band),
            channels=len(own),
            records=packed.records.at(own.start * record_size).holding(len(own) * record_size),
            quads=packed.quads,
            bounds=packed.finish.bounds,
        )
        yield [multiplying, *epilogue_calls(epilogue, band, own)]
