"""What a quantization came to, in a few lines."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of
from quantkit.graph.save import saved_bytes
from quantkit.graph.traits import LAYER_OPS
from quantkit.graph.work import integer_share
from quantkit.quantization.quantizer import Candidate, Quantizer

_NAMES_SHOWN = 5
_POOR_DB = 10


@dataclass(frozen=True)
class FloatNode:
    """A node that was not quantized."""

    name: str
    op_type: str
    reason: str
    has_weights: bool


@dataclass(frozen=True)
class Summary:
    """`int8_share` is of the multiply-adds, and `sqnr_db` is the worst output's. What was not measured is None."""

    target: str
    float_bytes: int
    quantized_bytes: int
    int8_share: float | None
    sqnr_db: float | None
    top1_drop: float | None
    checked_samples: int
    held_out: bool
    float_nodes: tuple[FloatNode, ...]

    def __str__(self) -> str:
        sizes = f"{_size(self.quantized_bytes)}, from {_size(self.float_bytes)} in float"
        share = "not measured" if self.int8_share is None else f"{100 * self.int8_share:.1f}% of the multiply-adds"
        lines = [f"Target    {self.target}", f"Size      {sizes}", f"In int8   {share}", f"Error     {self._error()}"]
        by_reason: dict[str, list[FloatNode]] = {}
        for node in self.float_nodes:
            by_reason.setdefault(node.reason, []).append(node)
        groups = [f"{_listed(nodes)}: {reason}" for reason, nodes in by_reason.items()] or ["nothing"]
        return "\n".join(lines + [f"{'' if index else 'In float':10}{group}" for index, group in enumerate(groups)])

    def _error(self) -> str:
        if self.sqnr_db is None:
            return "not measured; `quantkit compare` measures it on samples"
        samples = f"{self.checked_samples} sample{'s' * (self.checked_samples != 1)}"
        drop = "" if self.top1_drop is None else f", top-1 drop {self.top1_drop:.2f} points"
        advice = ". That is poor; --min-sqnr 20 would leave the layers at fault in float" * (self.sqnr_db < _POOR_DB)
        return f"{self.sqnr_db:.1f} dB SQNR{drop}, on {samples}{' held out of the fit' * self.held_out}{advice}"


def summarize(original: ir.Model, quantizer: Quantizer, candidate: Candidate) -> Summary:
    """The summary of a finished model."""
    options, score, reasons = quantizer.options, candidate.score, candidate.plan.placement.float_reasons
    nodes = [FloatNode(name_of(n), n.op_type, reason, is_op(n, *LAYER_OPS)) for n, reason in reasons.items()]
    return Summary(
        target=f"int{options.weight_bits} weights, float activations" if options.weights_only else options.target,
        float_bytes=saved_bytes(original),
        quantized_bytes=saved_bytes(candidate.model),
        int8_share=0.0 if options.weights_only else _int8_share(quantizer, candidate),
        sqnr_db=score.sqnr_db if score else None,
        top1_drop=score.top1_drop if score else None,
        checked_samples=score.samples if score else 0,
        held_out=quantizer.effort.fits and bool(quantizer.samples.held) and not options.has_budget,
        float_nodes=tuple(node for node in nodes if node.has_weights or not options.weights_only),
    )


def _int8_share(quantizer: Quantizer, candidate: Candidate) -> float | None:
    options = quantizer.options
    if options.target == "portable" and options.activations == "int8":
        # ONNX Runtime fuses only some int8 layers on x86, so it has to be asked.
        return integer_share(candidate.model, quantizer.samples.all[0].feed) if quantizer.samples.all else None
    layers = candidate.plan.placement.layers
    return sum(quantizer.work[layer] for layer in layers) if any(quantizer.macs.values()) else None


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _listed(nodes: list[FloatNode]) -> str:
    """Layers by name, since users may want to act on them, and other nodes by type."""
    layers = [repr(node.name) for node in nodes if node.has_weights]
    more = [f"{len(layers) - _NAMES_SHOWN} more"] if len(layers) > _NAMES_SHOWN else []
    others = Counter(node.op_type for node in nodes if not node.has_weights)
    return ", ".join([*layers[:_NAMES_SHOWN], *more, *(f"{count} {op_type}" for op_type, count in others.items())])
