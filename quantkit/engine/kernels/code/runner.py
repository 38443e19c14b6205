"""The loop that runs a program's calls, on each of its threads."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I32, I64, VOID, Emitter, Value, Variable
from quantkit.engine.kernels.code.kernel import argument_names

MOST_ARGUMENTS = 32
# What an argument counts from: zero, the constants, the running thread's scratch, or one of a run's memories.
NUMBER, CONSTANTS, SCRATCH, FIRST_MEMORY = range(4)
BASE_BITS = 12  # That leaves 52 for an address.
COUNTER_SIZE = 64  # A cache line each, so that threads do not fight over their neighbours' counters.
_SPINS_BEFORE_YIELD = 256


def run_phases(
    b: Emitter,
    cpu: Cpu,
    *,
    phases: Value,
    phase_count: Value,
    tasks: Value,
    calls: Value,
    kernels: Value,
    threads: Value,
    yield_cpu: Value,
    counters: Value,
    thread: Value,
) -> None:
    """Run the phases in order, and the tasks of a phase on whichever thread claims them.

    A thread starts at its own share and then takes what is left, so the program never waits for a thread that is
    late or absent. `phases` and `tasks` hold where each one starts in the next table, and one entry for the end.
    `counters` starts as zeros: for each task whether it is claimed, and beside a phase's first how many are done.
    Without them, this thread runs all calls alone. One whose number is `threads` or more only waits for the others.
    `kernels` has the address of each kernel, and the base addresses follow the named arguments.
    """
    arguments, bases = b.stack(8 * MOST_ARGUMENTS), b.argument + 8 * len(argument_names(run_phases))
    with b.when((phase_count > 0) & (counters.differs(0) ^ 1)):
        _run_calls(calls, calls + b.offset(tasks, b.offset(phases, phase_count)) * 8, kernels, bases, arguments)
    with b.when((phase_count > 0) & counters.differs(0)), b.loop(phase_count) as phase:
        first = b.offset(phases, phase)
        count, done = b.offset(phases, phase + 1) - first, counters + first * COUNTER_SIZE + 8
        with b.when(thread < threads), b.loop(count) as turn:
            index = thread * count / threads + turn
            task = first + (index < count).where(index, index - count)
            with b.when(_add(counters + task * COUNTER_SIZE, 1) < 1):
                start = b.offset(tasks, task)
                _run_calls(calls + start * 8, calls + b.offset(tasks, task + 1) * 8, kernels, bases, arguments)
                _add(done, 1)
        _wait(cpu, done, count, yield_cpu)


def _run_calls(start: Value, end: Value, kernels: Value, bases: Value, arguments: Value) -> None:
    """A call is int64 [kernel, argument count, arguments...], each an offset above the index of its base address."""
    b, size = start.b, Variable(end - start)
    with b.loop(end - start, size) as position:
        call = start + position
        count = b.load(call + 8, I64)
        with b.loop(count) as index:
            word = b.load(call + 16 + index * 8, I64)
            b.store(arguments + index * 8, b.load(bases + (word & (2**BASE_BITS - 1)) * 8, I64) + (word >> BASE_BITS))
        b.call_address(b.load(kernels + b.load(call, I64) * 8, I64), arguments)
        size.value = count * 8 + 16


def _add(counter: Value, amount: int) -> Value:
    """Add atomically, and return the value before."""
    b = counter.b
    return Value(b, b.ir.atomic_rmw("add", b.pointer(counter, I64), I64(amount), "acq_rel"))


def _wait(cpu: Cpu, counter: Value, count: Value, yield_cpu: Value) -> None:
    """Spin until the counter reaches `count`, giving up the core now and then in case the other thread needs it."""
    b, spins = counter.b, Variable(count.like(0))
    check, spin, after = (b.ir.append_basic_block() for _ in range(3))
    b.ir.branch(check)
    b.ir.position_at_end(check)
    reached = Value(b, b.ir.load_atomic(b.pointer(counter, I64), "acquire", 8)) >= count
    b.ir.cbranch(reached.raw, after, spin)
    b.ir.position_at_end(spin)
    if cpu.family == "x86":
        b.call("llvm.x86.sse2.pause", VOID)
    elif cpu.family == "arm":
        b.call("llvm.aarch64.hint", VOID, b.constant(1, I32))
    spins.value += 1
    with b.when((spins.value & (_SPINS_BEFORE_YIELD - 1)) < 1):
        b.call_address(yield_cpu, count)
    b.ir.branch(check)
    b.ir.position_at_end(after)
