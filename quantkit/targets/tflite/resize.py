"""Resize, in forms that every runtime reads alike: Arm NN's parser overlooks `half_pixel_centers`."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, optional_input
from quantkit.graph.resizing import resize_matrix
from quantkit.graph.tflite.network import CHANNELS_LAST, Tensor
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.tflite.conversion import Conversion, Rule, known, shape_of
from quantkit.targets.tflite.emitter import Held, require
from quantkit.targets.tflite.layers import Kernel, convolve, mix_last_axis
from quantkit.targets.tflite.movement import edge_padded
from quantkit.targets.tflite.runtimes import ARM_NN, ETHOS_U
from quantkit.targets.tflite.support import SUPPORT


def _samples(matrix: Array, positions: Array) -> bool:
    """Whether the matrix interpolates linearly at these positions."""
    distances = np.clip(positions, 0, matrix.shape[1] - 1)[:, None] - np.arange(matrix.shape[1])
    return np.allclose(matrix, np.maximum(1 - np.abs(distances), 0), 0, 1e-3)


def _image(state: Conversion, x: Tensor, matrices: list[Array]) -> Tensor | None:
    """By a RESIZE operator, if one takes from the right positions."""
    sizes = [len(matrix) for matrix in matrices]

    def fits(positions: Callable[..., Array]) -> bool:
        return all(_samples(matrix, positions(np.arange(len(matrix)), *matrix.shape)) for matrix in matrices)

    def resized(kind: str, image: Tensor = x, **options: bool) -> Tensor | None:
        size = sizes[0] * image.shape[1] // x.shape[1], sizes[1]
        result = state.move(kind, image, [state.integers(size)], (image.shape[0], *size, x.shape[3]), **options)
        # In a file for an NPU alone, convolutions are faster than whatever it leaves to the CPU. On a batch Vela fails.
        for_npu = state.serves(ETHOS_U) and (image.shape[0] > 1 or not state.serves(ARM_NN)) and x.affine
        if for_npu and any(SUPPORT[name].obstacle(state.operators[-1]) for name in ("Ethos-U55", "LiteRT Micro")):
            return None
        return state.view(result, (x.shape[0], *sizes, x.shape[3]))

    def repeated() -> Tensor | None:
        """Vela fails on a batch, whose images can as well lie below each other."""
        return resized("RESIZE_NEAREST_NEIGHBOR", state.view(x, (1, x.shape[0] * x.shape[1], *x.shape[2:])))

    whole = all(count % size == 0 for count, size in (matrix.shape for matrix in matrices))
    if whole and fits(lambda at, count, size: at * size // count):
        return repeated()
    if fits(lambda at, count, size: at * size / count):
        return resized("RESIZE_BILINEAR")
    if fits(lambda at, count, size: at * (size - 1) / max(count - 1, 1)):
        return resized("RESIZE_BILINEAR", alignCorners=True)
    if sizes == [2 * size for size in x.shape[1:3]] and fits(lambda at, *_: at / 2 - 0.25) and (doubled := repeated()):
        # Doubling from the centres of pixels is repeating them, and then a blur.
        x = edge_padded(state, doubled, [(0, 0), (1, 1), (1, 1), (0, 0)])
        blur = np.broadcast_to(np.outer([1, 2, 1], [1, 2, 1])[..., None] / 16, (x.shape[3], 3, 3, 1))
        return convolve(state, x, Kernel.fixed(blur, x, len(blur)), x.affine)
    return None


def resize(state: Conversion, node: ir.Node) -> None:
    """What no RESIZE operator computes is a 1x1 convolution along each axis that changes."""
    require(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    if (scales := optional_input(node, 2)) is not None:
        known(scales)
    x, shape = state.operand(node.inputs[0]), shape_of(node.outputs[0])
    if attribute(node, "mode", "nearest") != "nearest":
        x, ending = state.begin(node)
        if x.affine and ending.affine and x.affine != ending.affine:  # A cubic one overshoots its input's range.
            bounds = *x.affine.bounds, *ending.affine.bounds
            wide = Affine.covering(min(bounds), max(bounds), x.affine.dtype, symmetric=x.affine.bits > 8)
            x = Held(state.converted(x.tensor, wide), x.order)
    changed = [axis for axis, size in enumerate(x.shape) if size != shape[axis]]
    for order in (CHANNELS_LAST, tuple(range(4))) if len(shape) == 4 and changed else ():
        if set(changed) <= set(order[1:3]):
            matrices = [resize_matrix(node, axis, x.shape[axis], shape[axis]) for axis in order[1:3]]
            if result := _image(state, state.arranged(x, order), matrices):
                return state.define(node.outputs[0], Held(result, order))
    held = x.order
    for axis in changed:
        order = tuple(sorted(x.order, key=lambda own: own == axis))
        kernel = Kernel.fixed(resize_matrix(node, axis, x.shape[axis], shape[axis])[:, None, None], x.tensor)
        x = Held(mix_last_axis(state, state.arranged(x, order), kernel, x.affine), order)
    state.define(node.outputs[0], Held(state.arranged(x, held), held))


RULES: dict[str, Rule] = {"Resize": resize}
