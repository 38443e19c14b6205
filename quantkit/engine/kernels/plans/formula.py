"""The calls of a formula's kernel, for a whole tensor or for the regions of a convolution's output."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.formula import BLOCK_ROWS, Instruction, map_floats
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, call
from quantkit.engine.kernels.plans.regions import Region, RegionPlan
from quantkit.engine.kernels.plans.sizes import round_up, split
from quantkit.engine.kernels.plans.spans import Span, constant, readable, scratch, writable
from quantkit.engine.kernels.steps import ALIGNMENT, Step
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import REDUCTIONS, SUM_LANES
from quantkit.engine.ops.operator import Shape, broadcast
from quantkit.numerics.affine import Array

_SLOTS = "first", "second", "third", "fourth", "fifth"
_UNUSED_SLOTS = {f"{name}{part}": 0 for name in _SLOTS for part in ("", "_pitch")}
# Short rows are joined up to about this many values, so that the loop over rows costs little.
_JOINED_VALUES = 256
# A value that later passes need is kept in scratch if it takes more primitives than this.
_CHEAP = 3


class _Operand(NamedTuple):
    span: Span
    shape: Shape
    dtype: str


def formula_regions(operator: FloatMap, step: Step, cpu: Cpu) -> RegionPlan:
    """For a formula without reductions, or for regions of whole rows."""
    return _Calls(operator, step, cpu, merging=False).region


def plan_formula(operator: FloatMap, step: Step, machine: Machine) -> KernelPlan:
    """Bands of rows, or parts of the one row that all values make where every operand has the same shape."""
    calls = _Calls(operator, step, machine.cpu, merging=not operator.reduces)
    rows, columns = prod(calls.shape[:3]), calls.shape[3]
    threads = machine.threads_for(rows * columns * len(calls.code) / 3 / machine.cpu.lanes)
    if rows == 1 and not operator.reduces:
        regions = [Region(range(1), part) for part in split(columns, threads, ALIGNMENT)]
    else:
        regions = [Region(band, range(columns)) for band in split(rows, threads)]
    return KernelPlan("float32 formula", [[calls.region(region) for region in regions]])


class _Calls:
    """A formula as instructions, with its leaves sorted into scalars, values by channel and tensors."""

    def __init__(self, operator: FloatMap, step: Step, cpu: Cpu, merging: bool) -> None:
        parts, self.cpu = operator.formula.parts, cpu
        leaves = [node for node in parts if node.op in ("input", "constant")]
        shapes = [step.inputs[node.leaf].shape if node.op == "input" else node.leaf.shape for node in leaves]
        shapes.append(step.output.shape)
        shapes = _merged(shapes) if merging else shapes
        self.shape = broadcast(*shapes)
        self.target = _Operand(writable(step.output), shapes[-1], step.output.dtype)
        # Where each tensor is whole or a single value, rows can be joined, even rows of one value.
        tensors = (
            shape for node, shape in zip(leaves, shapes, strict=False) if node.op == "input" or prod(shape[:3]) > 1
        )
        self.joinable = not operator.reduces and all(shape in (self.shape, (1, 1, 1, 1)) for shape in tensors)
        self.slots: dict[object, _Operand] = {}
        scalars: list[float] = []
        channels: list[Array] = []
        code = {}
        for node, shape in zip(leaves, shapes, strict=False):
            if node.op == "constant" and prod(shape) == 1:
                code[node] = Instruction("scalar", (), False, len(scalars))
                scalars.append(node.leaf.item())
            elif node.op == "constant" and prod(shape[:3]) == 1:
                code[node] = Instruction("channel", (), True, len(channels))
                channels.append(node.leaf.ravel())
            else:
                x, key = (step.inputs[node.leaf], node.leaf) if node.op == "input" else (None, node)
                self.slots[key] = _Operand(
                    readable(x) if x else constant(node.leaf), shape, x.dtype if x else "float32"
                )
                code[node] = Instruction(
                    "slot", (), self._varies(shape), list(self.slots).index(key), self.slots[key].dtype
                )
        numbers = {node: index for index, node in enumerate(parts)}
        spelled = (
            code.get(node) or (node.op, tuple(map(numbers.__getitem__, node.operands)), node.leaf or 0)
            for node in parts
        )
        self.code = _instructions(tuple(spelled))
        self.run = _linear_rows(self.shape, [own.shape for own in self.slots.values()])
        columns, whole = self.shape[3], SUM_LANES // gcd(self.shape[3], SUM_LANES)
        self.joined = whole * max(_JOINED_VALUES // (whole * columns), 1) if self.joinable else 1
        width = round_up(self.joined * columns, SUM_LANES) + SUM_LANES
        self.pitch, self.channels = 4 * width, None
        self.scalars = constant(np.array(scalars, np.float32)) if scalars else 0
        if channels:
            self.channels = constant(np.array(channels).take(np.arange(width), 1, mode="wrap"))
        kept_rows = min(prod(self.shape[:3]), BLOCK_ROWS) * sum(own.kept is not None for own in self.code)
        self.kept = scratch(self.pitch * kept_rows)

    def region(self, region: Region) -> list[Call]:
        pixels, channels = region
        if self.joined > 1 and len(channels) == self.shape[3]:
            rows, rest = divmod(len(pixels), self.joined)
            pieces = (pixels.start, rows, self.joined), (pixels.stop - rest, 1, rest)
            return [self._call(first, count, channels, joined) for first, count, joined in pieces if count and joined]
        return [self._call(first, count, channels, 1) for first, count in _cut(pixels, self.run)]

    def _varies(self, shape: Shape) -> bool:
        return (prod(shape) if self.joinable else shape[3]) > 1

    def _call(self, first: int, rows: int, channels: range, joined: int) -> Call:
        columns = len(channels) * joined
        arguments: dict[str, Span | int] = dict(_UNUSED_SLOTS)
        rest, third = divmod(first, self.shape[2])
        position = *divmod(rest, self.shape[1]), third
        for name, (span, shape, dtype) in (("target", self.target), *zip(_SLOTS, self.slots.values(), strict=False)):
            size, varies = np.dtype(dtype).itemsize, self._varies(shape)
            row = (position[0] % shape[0] * shape[1] + position[1] % shape[1]) * shape[2] + position[2] % shape[2]
            start = row * shape[3] + channels.start * varies
            pitch = shape[3] * joined * size * _advances(self.shape, shape)
            reach = (rows - 1) * pitch + size * (columns if varies else 1)
            arguments |= {name: span.at(start * size).holding(reach), f"{name}_pitch": pitch}
        by_channel = self.channels.at(4 * channels.start) if self.channels else 0
        arguments |= {"scalars": self.scalars, "channels": by_channel, "table_pitch": self.pitch, "kept": self.kept}
        return call(map_floats, self.cpu, self.code, self.target.dtype, rows=rows, columns=columns, **arguments)


@lru_cache(256)
def _instructions(spelled: tuple[Any, ...]) -> tuple[Instruction, ...]:
    """From the instruction of each input or constant, and the op, operands and literal of each other part."""
    code: list[Instruction] = []
    for part in spelled:
        if isinstance(part, Instruction):
            code.append(part)
            continue
        op, operands, literal = part
        varies = any(code[operand].varies for operand in operands)
        if op in REDUCTIONS:
            # A row of one value is its own sum.
            code.append(Instruction(op, operands, False) if varies else Instruction("max", operands * 2, False))
        else:
            code.append(Instruction(op, operands, varies, literal))
    computed: set[int] = set()
    for end in (*(own.operands[0] for own in code if own.op in REDUCTIONS), len(code) - 1):
        for index in _varying(code, end, computed) & computed:
            if code[index].kept is None and sum(bool(code[own].operands) for own in _varying(code, index)) > _CHEAP:
                code[index] = code[index]._replace(kept=sum(own.kept is not None for own in code))
        computed |= _varying(code, end)
    return tuple(code)


def _varying(code: list[Instruction], end: int, known: set[int] | None = None) -> set[int]:
    """What a pass over a row needs for an instruction, without looking behind those that are known."""
    needed = {end}
    for index in range(end, -1, -1):
        if index in needed and code[index].varies and index not in (known or ()):
            needed.update(code[index].operands)
    return {index for index in needed if code[index].varies}


def _merged(shapes: list[Shape]) -> list[Shape]:
    """The last two axes as one, for as long as no operand is broadcast along just one of them."""
    for _ in range(3):
        full = broadcast(*shapes)
        if all(prod(shape[2:]) in (1, prod(full[2:])) for shape in shapes):
            shapes = [(1, *shape[:2], prod(shape[2:])) for shape in shapes]
    return shapes


def _advances(full: Shape, shape: Shape) -> bool:
    """Whether an operand moves on from one row to the next."""
    return shape[2 if full[2] > 1 else 1 if full[1] > 1 else 0] > 1


def _linear_rows(full: Shape, shapes: list[Shape]) -> int:
    """How many rows on end each operand either moves on or stays."""
    rows = 1
    for axis in (axis for axis in (2, 1, 0) if full[axis] > 1):
        if any((shape[axis] > 1) != _advances(full, shape) for shape in shapes):
            break
        rows *= full[axis]
    return rows


def _cut(rows: range, run: int) -> Iterator[tuple[int, int]]:
    for start in range(rows.start // run * run, rows.stop, run):
        yield max(start, rows.start), min(start + run, rows.stop) - max(start, rows.start)
