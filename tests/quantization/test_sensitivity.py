"""Gains, against the Jacobian from finite differences in ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantkit.evaluation.parts import Part
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.quantization.sensitivity.measure import measure_sensitivities
from tests.graph.support import runtime
from tests.quantization.networks import images, network

SHAPE, STEP, PROBES = (4, 6, 6), 1e-3, 64
SIZES = np.array([0.1, 1, 3, 10]).reshape(4, 1, 1)
# Each leads from `x` to `t`.
BODIES = [
    "t = Conv<strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>(x, kernel)",
    "t = Conv<group=4>(x, thin)",
    "t = Conv<group=2>(x, paired)",
    "t = ConvTranspose<strides=[2,2], pads=[1,0,0,1]>(x, kernel)",
    "t = MatMul(x, square)",
    "f = Flatten(x) g = Gemm(f, wide) t = Reshape(g, column)",
    "t = Relu(x)",
    "t = HardSwish(x)",
    "s = Sigmoid(x) t = Mul(x, s)",
    "t = PRelu(x, sizes)",
    "c = Conv(x, mixing) t = Sub(c, x)",
    "e = Exp(x) c = Conv(x, mixing) t = Div(c, e)",
    "m = GlobalAveragePool(x) t = Mul(x, m)",
    "t = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) t = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(m)",
    "t = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)",
    "u, v = Split<axis=1>(x) t = Concat<axis=1>(v, u)",
    "t = Gather<axis=1>(x, repeats)",
    't = Resize(x, "", double)',
    't = Resize(x, "", half)',
    "t = Softmax<axis=1>(x)",
    "c = Conv(x, mixing) t = MatMul(c, x)",
    "t = LayerNormalization(x, six_gains)",
    "t = InstanceNormalization(x, four_gains, four_gains)",
    "m = ReduceMean<axes=[1]>(x) d = Sub(x, m) t = Pow(d, two)",
]


@pytest.mark.parametrize("body", BODIES)
def test_a_gain_is_the_output_noise_that_a_unit_of_noise_causes(body):
    rng = np.random.default_rng(0)
    model = network(
        f"{body} y = Mul(t, sizes)",
        inputs="float[N,4,6,6] x",
        kernel=rng.normal(0, 0.3, (4, 4, 3, 3)) * SIZES[::-1],
        **{"thin": (4, 1, 3, 3), "paired": (4, 2, 3, 3), "mixing": (4, 4, 1, 1), "square": (6, 6), "wide": (144, 64)},
        **{"sizes": SIZES, "column": np.array([-1, 4, 4, 4]), "repeats": np.array([3, 0, 2, 2])},
        **{"six_gains": (6,), "four_gains": (4,), "two": 2.0},
        **{"double": np.array([1, 1, 2.0, 2]), "half": np.array([1, 1, 0.5, 0.5])},
    )
    (x,), session = images(1, shape=SHAPE), runtime(model)
    nudges = STEP * np.eye(x.size, dtype=np.float32).reshape(-1, *SHAPE)
    (y,), (above,), (below,) = (session.run(None, {"x": x + change}) for change in (0, nudges, -nudges))
    expected = np.square((above - below) / (2 * STEP)).reshape(4, -1).sum(axis=1) / np.square(y).sum()

    normal = normalize(load(model), {"x": x})
    with ThreadPoolExecutor(1) as pool:
        sensitivities = measure_sensitivities(
            normal, [Part("y", "y", origin="Sigmoid")], [{"x": x}] * PROBES, set(normal.graph.inputs), pool
        )
    # The estimate is random, and errs upwards on purpose for noise that a whole channel shares.
    assert np.all((0.7 * expected <= sensitivities["x"]) & (sensitivities["x"] <= 1.7 * expected)), (
        sensitivities["x"] / expected
    )
