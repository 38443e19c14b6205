import numpy as np
import pytest

from tests.engine.models import check, steps, weights
from tests.graph.support import parse

MS = "com.microsoft"


@pytest.mark.parametrize("opset", [12, 17])
def test_a_qoperator_network_runs_in_integers(opset):
    w, v = weights(4, 3, 3, 3), weights(5, 8)
    model = parse(
        f"""(float[N, 3, 6, 6] x) => (float[N, 5] y) {{
            a = QuantizeLinear(x, s, z)
            b = QLinearConv<pads=[1, 1, 1, 1]>(a, s, z, w, ws, wz, s, z, bias)
            c = {MS}.QLinearLeakyRelu<alpha=0.25>(b, s, z, s, z)
            d = {MS}.QLinearSigmoid(b, s, z, fine, zero)
            e = {MS}.QLinearMul(c, s, z, d, fine, zero, s, z)
            f = {MS}.QLinearAveragePool<kernel_shape=[1, 1]>(b, s, z, s, z)
            g = {MS}.QLinearAdd(e, s, z, f, s, z, s, z)
            h = {MS}.QLinearConcat<axis=1>(s, z, g, s, z, d, fine, zero)
            i = MaxPool<kernel_shape=[6, 6]>(h)
            j = {MS}.QLinearGlobalAveragePool<channels_last=0>(i, s, z, s, z)
            k = Flatten(j)
            y = {MS}.QGemm<transB=1>(k, s, z, v, vs, vz, last_bias)
        }}""",
        opset,
        **{"s": np.float32(2**-4), "z": np.uint8(128), "fine": np.float32(2**-8), "zero": np.uint8(0)},
        **{"w": w.levels, "ws": w.scale, "wz": np.zeros(4, np.int8), "bias": np.int32([100, -2000, 0, 7])},
        **{"v": v.levels, "vs": v.scale, "vz": np.zeros(5, np.int8), "last_bias": np.int32([1, -200, 0, 7, 90])},
    )
    found = check(model)
    assert (len(found.layers), found.float_nodes) == (2, [])


def test_a_softmax_between_integer_layers_is_one_float_node():
    model = parse(
        f"""(uint8[2, 4] x) => (uint8[2, 3] y) {{
            a = {MS}.QLinearSoftmax<axis=-1, opset=17>(x, s, z, fine, z)
            y = QLinearMatMul(a, fine, z, w, s, z, s, z)
        }}""",
        **{"s": np.float32(0.25), "z": np.uint8(0), "fine": np.float32(2**-8), "w": np.eye(4, 3, dtype=np.uint8) * 40},
    )
    found = check(model, {"x": np.uint8([[1, 2, 3, 9], [7, 7, 0, 2]])}, tolerance=1)
    assert (steps(found)["softmax"], steps(found)["fully connected"]) == (1, 1)
