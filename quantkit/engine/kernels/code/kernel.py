"""A generator with its settings, and its translation to machine code."""

import inspect
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I64, Emitter

Generator = Callable[..., None]


class Kernel(NamedTuple):
    """A generator's positional parameters are fixed when it is compiled, and its keyword-only ones at each call.

    No setting is a tensor's size, so a few kernels serve every layer of every model.
    """

    generator: Generator
    cpu: Cpu
    settings: tuple[Hashable, ...] = ()

    @property
    def identity(self) -> str:
        """The same text in every process."""
        parts = self.generator, self.cpu, *self.settings
        return " ".join(part.__name__ if inspect.isfunction(part) else repr(part) for part in parts)

    def optimized(self, symbol: str) -> llvm.ModuleRef:
        """The LLVM module that defines `symbol`, a function of the address of its int64 arguments."""
        b = Emitter(symbol)
        names = argument_names(self.generator)
        self.generator(b, self.cpu, *self.settings, **{n: b.load(b.argument + 8 * i, I64) for i, n in enumerate(names)})
        b.ir.ret_void()
        machine = target_machine(self.cpu)
        b.module.triple, b.module.data_layout = machine.triple, str(machine.target_data)
        module = llvm.parse_assembly(str(b.module))
        module.verify()
        # Generators already write the loops that they want, so the costly loop passes have nothing to add.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module

    def machine_code(self, symbol: str) -> bytes:
        """An object file."""
        return bytes(target_machine(self.cpu).emit_object(self.optimized(symbol)))


@cache
def argument_names(generator: Generator) -> tuple[str, ...]:
    """What a call has to pass, in order."""
    return tuple(inspect.getfullargspec(generator).kwonlyargs)


def target_machine(cpu: Cpu) -> llvm.TargetMachine:
    """LLVM's code generator for an instruction set, on this operating system."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = ",".join(f"+{feature}" for feature in cpu.features)
    return target.create_target_machine(cpu.model, features, opt=2, jit=True)
