"""The multiply kernel for 1x1 layers whose weights are pruned one by one. Its lanes are pixels, not channels."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.emitter import I8, I16, I32, I64, Emitter, Value, Variable
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form
from quantkit.engine.kernels.code.squares import Square
from quantkit.engine.kernels.code.staging import in_fours

QUAD_SIZE = 12


def multiply_unstructured(
    b: Emitter,
    cpu: Cpu,
    dot: Dot,
    form: Form,
    *,
    source: Value,
    depth: Value,
    planes: Value,
    target: Value,
    pitch: Value,
    rows: Value,
    channels: Value,
    records: Value,
    quads: Value,
    bounds: Value,
) -> None:
    """Turn a vector of pixels into `planes`, one vector an input channel, and sum for each output the ones it reads.

    A quad is four weights of one output, then as uint16 the input channel of each. An output's record is int32
    [where its quads start, their bytes, its place among its vector of channels, the bias, the stage's parameters].
    """
    finisher, width, record_size = Finisher(b, cpu, form, bounds), cpu.width, 4 * (4 + PARAMETER_COUNTS[form])
    results, parts = b.stack(width**2), range(0, width, 16)
    with b.loop(rows, width) as first:
        square = Square(cpu, first, rows)
        with b.loop(depth, width) as channel:
            square.load(source + channel, depth)
            with b.loop(16) as turn:
                for part, column in zip(parts, square.columns(turn), strict=True):
                    b.store(planes + (channel + turn + part) * width, column)
        with b.loop(channels, width) as channel:
            with b.loop((channels - channel).at_most(width)) as index:
                record = records + (channel + index) * record_size
                bias, *parameters = (b.load(record + at, I32).splat(cpu.lanes) for at in range(12, record_size, 4))
                sums = _sums(cpu, dot, bias, planes, quads + b.offset(record, 0), b.offset(record, 1))
                b.store(results + b.offset(record, 2) * width, finisher.interleaved(sums, [parameters] * 4))
            with b.loop(16) as turn:
                square.set_columns(turn, [b.load(results + (turn + part) * width, I8, width) for part in parts])
            square.store(target + channel, pitch, channels - channel)


def _sums(cpu: Cpu, dot: Dot, bias: Value, planes: Value, quads: Value, size: Value) -> list[Value]:
    b, totals = bias.b, [Variable(bias) for _ in range(4)]
    with b.loop(size, QUAD_SIZE) as done:
        weights = b.load(quads + done, I32).splat(cpu.lanes)
        inputs = (b.load(quads + done + at, I16).to(I64, signed=False) for at in range(4, QUAD_SIZE, 2))
        values = in_fours([b.load(planes + channel * cpu.width, I8, cpu.width) for channel in inputs])
        for total, x in zip(totals, values, strict=True):
            total.value = dot.apply(total.value, x, weights)
    return [total.value for total in totals]
