"""One layer's integer weights and bias, from rows of its quantized input and of the float layer's output."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.numerics.affine import Array
from quantkit.quantization.knobs import knob
from quantkit.quantization.rounding import Curvature
from quantkit.quantization.weights import Encoding, Grid, QuantizedWeights, covering_grid


@dataclass(frozen=True)
class Rows:
    """[groups, depth, rows] inputs and the [groups, outputs, rows] that the layer should make of them."""

    inputs: Array
    outputs: Array

    def residual(self, weights: Array) -> Array:
        """What the weights leave unexplained."""
        return np.asarray(self.outputs - weights @ self.inputs)


def fit_layer(
    weights: Array, bias: Array | None, encoding: Encoding, input_scale: float | None, fitted: Rows, held: Rows, mean: Rows, samples: int
) -> QuantizedWeights:
    """`fitted` and `held` are centred on `mean`, which is exact over all positions of the fitted samples."""
    depth = weights.shape[2]
    count = -(-depth // knob("block", 1280))
    blocks = [slice(depth * i // count, depth * (i + 1) // count) for i in range(count)]
    curvatures = [Curvature.of(fitted.inputs[:, block]) for block in blocks]
    refitted = weights
    if knob("refit", 1) and count <= knob("refitblocks", 9):
        gradient = fitted.residual(weights) @ fitted.inputs.swapaxes(1, 2)
        change = np.concatenate([c.solve(gradient[..., b]) for c, b in zip(curvatures, blocks, strict=True)], axis=2)
        effect = change @ held.inputs
        trust = np.clip((effect * held.residual(weights)).sum() / (np.square(effect).sum() + 1e-30), 0, 1)
        refitted = weights + np.float32(trust) * change
    grid = covering_grid(refitted, bias, encoding, input_scale)

    def rounded(grid: Grid) -> tuple[Array, Array]:
        steps = grid.steps(depth)
        parts = [c.round(refitted[..., b], steps[..., b], grid.low, grid.high) for c, b in zip(curvatures, blocks, strict=True)]
        return np.concatenate([levels for levels, _ in parts], axis=2), sum(error for _, error in parts)

    levels, error = rounded(grid)
    if encoding.per_channel and depth <= knob("searchdepth", 32):
        base = grid.scale
        for stretch in np.linspace(0.9, 1.1, 12, dtype=np.float32):
            other, other_error = rounded(replace(grid, scale=base * stretch))
            better = (other_error < error)[..., None]
            levels, error = np.where(better, other, levels), np.minimum(error, other_error)
            grid = replace(grid, scale=np.where(better, base * stretch, grid.scale))
    if not knob("gptq", 1):
        levels = grid.nearest(refitted)
    result = QuantizedWeights(grid, levels, bias)
    if bias is None or not knob("bias", 1):
        return result
    return replace(result, bias=mean.residual(result.real).ravel())
