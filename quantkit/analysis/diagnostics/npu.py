"""Says where a file for an NPU has run, and what the NPU left to the CPU."""

from collections import Counter

from quantkit.analysis.models import NamedModel
from quantkit.evaluation.runtimes import RUNTIMES, Runtime


def npu_notes(candidate: NamedModel, runtime: Runtime, is_poor: bool) -> list[str]:
    """`runtime` is what ran the model."""
    notes = []
    if runtime.is_device:
        left = ", ".join(f"{count} {op_type}" for op_type, count in Counter(runtime.on_cpu.values()).items())
        notes.append(f"The NPU leaves {left} to the CPU." if left else "The NPU takes every node.")
        notes.append("Layers are measured one by one in ONNX Runtime, on the CPU.")
    elif RUNTIMES[candidate.target.runtime].is_device:
        notes.append(f"This file is for an NPU, but ran on the CPU. Add --runtime {candidate.target.runtime}.")
    if candidate.target.wide_activations and is_poor:
        notes.append("For an NPU, do not exclude layers: quantize with --min-sqnr to give more tensors 16 bits.")
    return notes
