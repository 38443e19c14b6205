"""The float32 side of a layer whose input is quantized at run time, with a scale for each token or image.

The layer itself multiplies as if the middle level were the zero point, and keeps its int32 sums.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.engine.lowering.float_node import formula_step
from quantkit.engine.lowering.joining import padding_steps
from quantkit.engine.lowering.row_ends import end_steps
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.plan import NEEDS_ORIGINAL, TAKES_EITHER, Layout, Tensor
from quantkit.graph.row_scales import LEAST_SCALE
from quantkit.numerics.affine import Affine, Array

MIDDLE = Affine(1.0, 128, "uint8")


@dataclass(frozen=True)
class ScaledRows:
    """Levels, and the least and largest value of each row, from which its scale and zero point follow."""

    levels: Tensor
    ends: list[Tensor]

    @classmethod
    def of(cls, state: Lowering, x: Tensor, is_image: bool, widths: Array | None = None) -> "ScaledRows":
        """`widths` are the zeros to put before and after each image axis. They do not change the range."""
        rows = (x.shape[0], *(1,) * len(x.shape[1:])) if is_image else (*x.shape[:-1], 1)

        def quantized(x: Formula, least: Formula, largest: Formula) -> Formula:
            scale, zero_point = _scale_and_zero_point(least, largest)
            steps = x / scale if state.rounding == "onnx" else x * apply("divide", 1, scale)
            return apply("level", steps, zero_point, 0, 255)

        state.steps += end_steps(x.name, x, rows, TAKES_EITHER if is_image else NEEDS_ORIGINAL)
        ends = [step.outputs[0] for step in state.steps[-2:]]
        if widths is not None and widths.any():
            state.steps += padding_steps(x.name, x, np.pad(widths, ((2, 0), (0, 0))), 0)
            (x,) = state.steps[-1].outputs
        levels = Tensor(x.name, x.shape, "uint8")
        state.steps.append(formula_step(x.name, quantized, [x, *ends], levels))
        return cls(levels, ends)

    def real(self, state: Lowering, sums: Tensor, layer: Convolution, bias: Array, axis: int) -> Tensor:
        """The layer's result. Its channels lie along `axis`."""

        def build(sums: Formula, least: Formula, largest: Formula, totals: Formula, *line: Formula) -> Formula:
            scale, zero_point = _scale_and_zero_point(least, largest)
            return apply("fma", apply("fma", zero_point - MIDDLE.zero_point, totals, sums) * scale, *line)

        by_channel = (-layer.weight_totals, layer.weights.scale, bias)
        terms = [np.asarray(own, np.float32).reshape(-1, *(1,) * len(sums.shape[axis + 1 :])) for own in by_channel]
        layouts = [Layout.ORIGINAL if axis == len(sums.shape) - 1 else Layout.NHWC]
        result = Tensor(sums.name, sums.shape, "float32")
        state.steps.append(formula_step(sums.name, build, [sums, *self.ends, *terms], result, layouts))
        return result


def _scale_and_zero_point(least: Formula, largest: Formula) -> tuple[Formula, Formula]:
    low = apply("min", least, 0)
    scale = apply("max", (apply("max", largest, 0) - low) / 255, LEAST_SCALE)
    return scale, apply("round", low * -1 / scale)
