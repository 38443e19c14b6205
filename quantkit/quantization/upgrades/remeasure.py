"""Where a file has far more noise than was estimated, measures where that comes from."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.graph.session import Session
from quantkit.plan.plan import Plan
from quantkit.plan.ranking import Offers
from quantkit.quantization.checks.checker import Check, Checker
from quantkit.quantization.checks.simulation import with_rounding

_STRETCHES, _SAMPLES = 6, 8


def remeasured(offers: Offers, plan: Plan, checker: Checker) -> Offers:
    """With the plan's tensors rounded a stretch at a time, in the float model. The worst stretch is divided again."""
    noise = dict(offers.noise)

    def measure(tensors: Sequence[ir.Value]) -> float:
        run = Session(with_rounding(plan, tensors), arena=False).run
        found, estimate = Check(checker.evaluate(run, checker.batches[:_SAMPLES])).noise, sum(noise[v] for v in tensors)
        # Its tensors keep their proportions, and share alike what the estimate has missed.
        missed = max(found - estimate, 0) / len(tensors)
        noise.update({value: noise[value] * min(found / (estimate + 1e-300), 1) + missed for value in tensors})
        return found

    worst = [value for value in plan.tensor_noise if value not in plan.placement.run_time_scales]
    for _ in range(2):
        if size := math.ceil(len(worst) / _STRETCHES):
            stretches = [worst[start : start + size] for start in range(0, len(worst), size)]
            worst = max(stretches, key=measure) * (size > 1)
    return replace(offers, noise=noise)
