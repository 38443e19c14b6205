"""Tries the finished file on its device, or on a simulator of that, which is too slow to check every candidate on."""

from collections import Counter

from quantkit.data.dataset import Feed
from quantkit.evaluation.runtimes import RUNTIMES
from quantkit.quantization.checks.checker import Checker, Written
from quantkit.quantization.job import Job
from quantkit.quantization.opening import shapes_of

_SAMPLES = 3


def try_on_device(written: Written, checker: Checker | None, feed: Feed | None, job: Job) -> tuple[str, float | None]:
    """What the summary says of it, and the device's int8 share. A file that fails there raises a DeviceError."""
    kind = RUNTIMES[written.target.runtime]
    if reason := kind.why_missing() or (feed is None and "there are no samples"):
        return f"not tried on {kind.title}, since {reason}. The figures are from this CPU", None
    job.progress(f"Trying the file on {kind.title}", 0, None)
    runtime = kind.for_file(written.file, written.reference)
    runner, where = runtime.open(written.file.model), "the simulator of " * runtime.is_simulated + kind.title
    text = f"opened and run on {where}"
    batches = [b for b in checker.batches if shapes_of(b.feed) == written.shapes][:_SAMPLES] if checker else []
    if checker and batches:
        found = checker.evaluate(runner.run, batches)
        expected = checker.hold_to(written, found, batches, where)
        if found.parts:
            text += f": {found.sqnr_db:.1f} dB on {len(batches)} samples, which have {expected.sqnr_db:.1f} on this CPU"
    elif feed:
        runner.run(feed)
    left = ", ".join(f"{count} {op_type}" for op_type, count in Counter(runtime.on_cpu.values()).items())
    return text + f". It leaves {left} to the CPU" * bool(left), runner.integer_share(feed) if feed else None
