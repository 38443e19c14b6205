"""Says where a file for an NPU has run, and what the NPU left to the CPU."""

from collections import Counter

from quantkit.analysis.models import NamedModel
from quantkit.evaluation.npu import Npu


def npu_notes(candidate: NamedModel, npu: Npu | None) -> list[str]:
    """`npu` is what ran the model, if it was one."""
    notes = []
    if npu is not None:
        left = ", ".join(f"{count} {op_type}" for op_type, count in Counter(npu.on_cpu.values()).items())
        notes.append(f"The NPU leaves {left} to the CPU." if left else "The NPU takes every node.")
        notes.append("Layers are measured one by one in ONNX Runtime, on the CPU.")
    elif not candidate.target.runs_here:
        notes.append(f"This file is for an NPU, but ran on the CPU. Add --runtime {candidate.target.name}.")
    if candidate.target.wide_activations:
        notes.append("Float layers are slow on an NPU: quantize with --min-sqnr to give more tensors 16 bits instead.")
    return notes
