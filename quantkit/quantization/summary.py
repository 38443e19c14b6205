"""What a quantization came to, in a few lines."""

from collections import Counter
from dataclasses import dataclass

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class FloatNode:
    """A node that was not quantized."""

    name: str
    op_type: str
    reason: str
    has_weights: bool


@dataclass(frozen=True)
class Summary:
    """`int8_share` is of the multiply-adds. `sqnr_db` is the worst output's, and None where there were no samples."""

    target: str
    float_bytes: int
    quantized_bytes: int
    int8_share: float | None
    sqnr_db: float | None
    top1_drop: float | None
    checked_samples: int
    checked_on_fitted: bool
    float_nodes: tuple[FloatNode, ...]

    def __str__(self) -> str:
        sizes = f"{_size(self.quantized_bytes)}, from {_size(self.float_bytes)} in float"
        share = "none: only weights are quantized" if self.int8_share is None else f"{100 * self.int8_share:.1f}% of the multiply-adds"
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
        return f"{self.sqnr_db:.1f} dB SQNR{drop}, on {samples}{'' if self.checked_on_fitted else ' held out of the fit'}"


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _listed(nodes: list[FloatNode]) -> str:
    """Layers by name, since users may want to act on them, and other nodes by type."""
    layers = [repr(node.name) for node in nodes if node.has_weights]
    more = [f"{len(layers) - _NAMES_SHOWN} more layers"] if len(layers) > _NAMES_SHOWN else []
    others = Counter(node.op_type for node in nodes if not node.has_weights)
    return ", ".join([*layers[:_NAMES_SHOWN], *more, *(f"{count} {op_type}" for op_type, count in others.items())])
