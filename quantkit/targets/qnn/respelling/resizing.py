"""The NPU's Resize takes its scale from the two sizes, and rounds positions in its own way."""

import numpy as np

from quantkit.graph.edit import attribute
from quantkit.graph.resizing import resize_matrix
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.qnn.respelling.chain import Chain

_SHARES = Affine.covering(0, 1, "uint8")
_POSITIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


def resize(chain: Chain) -> None:
    """One that it would compute otherwise becomes a Gather or a MatMul for each axis."""
    node, positions = chain.node, attribute(chain.node, "coordinate_transformation_mode", "half_pixel")
    if positions == "tf_crop_and_resize" or any(value and value.const_value is None for value in node.inputs[1:]):
        return
    changes = {axis: pair for axis, pair in enumerate(chain.sizes) if pair[0] != pair[1]}
    matrices = {axis: resize_matrix(node, axis, *pair) for axis, pair in changes.items()}
    if not changes:
        return
    if attribute(node, "mode", "nearest") == "nearest":
        return _nearest(chain, {axis: matrix.argmax(axis=1) for axis, matrix in matrices.items()})
    by_sizes = (
        np.allclose(matrices[axis], resize_matrix(node, axis, *changes[axis], True), 0, 1e-3) for axis in changes
    )
    # A cubic one goes to the CPU, where ONNX Runtime moves the channels last and then refuses to shrink the map.
    is_cubic = attribute(node, "mode") == "cubic"
    is_odd = attribute(node, "antialias") or (is_cubic and any(after < before for before, after in changes.values()))
    if positions in _POSITIONS and min(changes) >= 2 and not is_odd and all(by_sizes):
        return
    for axis, matrix in matrices.items():
        # Rounding the running totals keeps each row's sum at one, so that a flat region stays as it is.
        shares = np.diff(np.rint(matrix.cumsum(axis=1) / _SHARES.scale), prepend=0) * _SHARES.scale
        chain.along(axis, "MatMul", chain.weights((shares if chain.affine else matrix).T, _SHARES))
    chain.finish()


def _nearest(chain: Chain, picks: dict[int, Array]) -> None:
    sizes = chain.sizes
    repeats = (np.array_equal(own, np.arange(sizes[a][0]).repeat(len(own) // sizes[a][0])) for a, own in picks.items())
    if all(repeats):
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        chain.then("Resize", None, None, [after for _, after in sizes], **settings)
    else:
        for axis, own in picks.items():
            chain.gather(axis, own)
    chain.finish()
