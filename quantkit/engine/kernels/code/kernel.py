"""A generator with its settings, and its translation to machine code."""

import inspect
from collections.abc import Callable, Hashable, Iterable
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

    def optimized(self, symbol: str, machine: llvm.TargetMachine, attributes: Iterable[str] = ()) -> llvm.ModuleRef:
        """The LLVM module that defines `symbol`, a function of the address of its int64 arguments.

        The function states its own instruction set, so it may share a module with code that any CPU can run.
        """
        b = Emitter(symbol)
        own = f'"target-cpu"="{self.cpu.model}"', f'"target-features"="{_features(self.cpu)}"'
        # llvmlite's `add` knows no attribute that has a value.
        b.ir.function.attributes.update([*own, *attributes])
        names = argument_names(self.generator)
        self.generator(b, self.cpu, *self.settings, **{n: b.load(b.argument + 8 * i, I64) for i, n in enumerate(names)})
        b.ir.ret_void()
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
        """An object file for this process."""
        machine = target_machine(self.cpu)
        return bytes(machine.emit_object(self.optimized(symbol, machine)))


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
    return target.create_target_machine(cpu.model, _features(cpu), opt=2, jit=True)


def _features(cpu: Cpu) -> str:
    return ",".join(f"+{feature}" for feature in cpu.features)
