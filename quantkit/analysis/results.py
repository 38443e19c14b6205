"""What a comparison returns: plain values, ready to print or plot. Shares are in percent."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from quantkit.evaluation.results import ARRAYS, Classification, Grade, Metric, OutputError, SampleError
from quantkit.numerics.affine import Array
from quantkit.strict_json import strict

# Float arithmetic in another order differs by about this much.
EXACT_DB = 90.0


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """The range that a tensor's levels cover, and a histogram of the float values that they stand for."""

    name: str
    low: float
    high: float
    clipped_percent: float
    range_used_percent: float
    counts: Array = field(repr=False, metadata=ARRAYS)
    edges: Array = field(repr=False, metadata=ARRAYS)
    bits: int = 8


@dataclass(frozen=True, eq=False)
class WeightRanges:
    """The least and greatest weight of each output channel, in the float model and, dequantized, in the file."""

    float_low: Array
    float_high: Array
    file_low: Array | None
    file_high: Array | None


@dataclass(frozen=True)
class LayerError:
    """A node with what is fused to it, such as its activation. `depth` counts layers in the order of execution.

    `own_sqnr_db` is the error that it adds to exact inputs, `output_sqnr_db` what that error alone does to the worst
    part of the outputs, and `accumulated_sqnr_db` all the error in `tensor`, its result. `exclude` is the value that
    leaves it in float, for `quantize`, and `option` the same for a shell. Its result is rounded as long as one of
    `readers` runs in integers, so for a layer that has no weights or is `in_float` already, they name those too.
    """

    name: str
    ops: tuple[str, ...]
    tensor: str
    depth: int
    own_sqnr_db: float
    output_sqnr_db: float | None
    accumulated_sqnr_db: float
    clipped_percent: float
    range_used_percent: float | None
    in_float: bool
    readers: tuple[str, ...]
    exclude: tuple[str, ...]
    option: str
    quantized_tensors: tuple[QuantizedTensor, ...]
    weights: WeightRanges | None = field(repr=False, metadata=ARRAYS)


@dataclass(frozen=True)
class Comparison:
    """One quantized model against the float one.

    `sqnr_db` is the worst part's, and None if the outputs are only class numbers. `layers` come by their own error,
    worst first, and `failures` tells of each threshold that was missed. `tensor_bits` has the width of each quantized
    activation. On an NPU, `on_cpu` names the nodes that it did not take. If that was `simulated`, nothing is timed.
    """

    model: str
    float_model: str
    runtime: str
    samples: int
    grade: Grade
    metric: Metric
    sqnr_db: float | None
    outputs: tuple[OutputError, ...]
    parts: tuple[OutputError, ...]
    shape_changes: int
    classification: Classification | None
    worst_samples: tuple[SampleError, ...]
    size_bytes: int
    float_size_bytes: int
    latency_ms: float | None
    float_latency_ms: float | None
    int8_percent: float
    layer_samples: int
    layers: tuple[LayerError, ...] = field(repr=False)
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    tensor_bits: dict[str, int] = field(default_factory=dict, repr=False)
    simulated: bool = False
    on_cpu: tuple[str, ...] = ()

    @property
    def speedup(self) -> float | None:
        """Float time over quantized time."""
        return self.float_latency_ms / self.latency_ms if self.float_latency_ms and self.latency_ms else None

    @property
    def passed(self) -> bool:
        """Whether every threshold was met."""
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: all but the arrays."""
        return dict(strict({"passed": self.passed, "speedup": self.speedup, **_plain(self)}))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.metadata != ARRAYS}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
