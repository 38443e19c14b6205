"""A call table, its constants and its kernels as one object file."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm

from quantkit.engine.compiler import cpu_features
from quantkit.engine.compiler.platforms import Platform
from quantkit.engine.compiler.ports import Port
from quantkit.engine.compiler.templates import render
from quantkit.engine.kernels.call_table import CallTable
from quantkit.engine.kernels.code.kernel import argument_names
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.steps import ALIGNMENT, SLACK
from quantkit.errors import ModelError
from quantkit.numerics.affine import Array

_LARGEST_CONSTANTS = 2**31 - 2**24


class Arena(NamedTuple):
    """Where each part starts, from the first aligned byte. `size` leaves room to find that.

    A cache line comes first, with the mark of a CPU that was checked and the count of threads that have joined a call.
    The addresses of the caller's buffers follow.
    """

    counters: int
    scratch: int
    scratch_size: int
    tensors: int
    size: int

    @classmethod
    def of(cls, table: CallTable, buffers: int) -> "Arena":
        counters, scratch_size = ALIGNMENT + round_up(8 * buffers, ALIGNMENT), round_up(table.scratch_size, ALIGNMENT)
        scratch = counters + table.counter_bytes
        tensors = scratch + table.threads * scratch_size
        return cls(counters, scratch, scratch_size, tensors, round_up(tensors + table.sizes[0], ALIGNMENT) + ALIGNMENT)


def object_file(name: str, table: CallTable, ports: Sequence[Port], platform: Platform) -> bytes:
    """Only the kernels use the table's instruction set. The entry points run on any CPU of the platform."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(platform.triple).create_target_machine(opt=2, reloc="pic", codemodel="small")
    symbols = [f"{kernel.generator.__name__}.{index}" for index, kernel in enumerate(table.kernels)]
    kernels = {"runner": table.runner, **dict(zip(symbols, table.kernels, strict=True))}
    constants, offsets = _joined(table.constants)
    tables = {"phases": table.phases, "tasks": table.tasks, "calls": table.words(offsets)}
    text = render(
        "entry.ll",
        name=name,
        platform=platform,
        data_layout=machine.target_data,
        data={"constants": constants} | {key: array.tobytes() for key, array in tables.items()},
        kernels=symbols,
        runner_arguments=argument_names(table.runner.generator),
        table=table,
        ports=ports,
        arena=Arena.of(table, len(ports)),
        checked_mark=int.from_bytes(hashlib.sha256(table.cpu.name.encode()).digest()[:8], signed=True),
        cpuid_bits=cpu_features.cpuid_bits(table.cpu),
        saved_registers=cpu_features.saved_registers(table.cpu, platform.system),
        arm_features=cpu_features.arm_features(table.cpu),
    )
    module = llvm.parse_assembly(text)
    for symbol, kernel in kernels.items():
        module.link_in(kernel.optimized(symbol, machine, platform.function_attributes))
        module.get_function(symbol).linkage = "internal"
    module.verify()
    return bytes(machine.emit_object(module))


def _joined(constants: Sequence[Array]) -> tuple[bytearray, list[int]]:
    """The constants end to end, and where each starts. One's slack is the start of the next.

    One that equals the start of another shares its bytes, as blank rows and tables of even offsets do.
    """
    contents, homes, last = [array.tobytes() for array in constants], {}, b""
    # In this order, a constant comes just after those that start with it.
    for content in sorted(set(contents), reverse=True):
        homes[content] = last = last if last.startswith(content) else content
    joined, starts = bytearray(), {}
    for home in dict.fromkeys(homes[content] for content in contents):
        joined += bytes(-len(joined) % ALIGNMENT)
        starts[home] = len(joined)
        joined += home
    if len(joined) > _LARGEST_CONSTANTS:
        raise ModelError("The packed weights take over 2 GiB, which is more than linkers allow. Split the model.")
    return joined + bytes(SLACK), [starts[homes[content]] for content in contents]
