import gc
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantkit import Engine
from tests.engine.models import Dequantized, check, integers, qdq_model, sessions, weights
from tests.graph.support import random_feed, run


def blocked(rows, depth, kind=ir.DataType.INT4):
    rng, first = np.random.default_rng(depth), -8 if kind == ir.DataType.INT4 else 0
    levels = rng.integers(first, first + 16, (rows, depth)).astype(kind.numpy())
    return Dequantized(levels, rng.uniform(0.01, 0.02, (rows, -(-depth // 16))), first + 8, "axis=1, block_size=16")


def network(bits, width=7, image="H, W"):
    shapes = {"w1": (width, 3, 3, 3), "w2": (width, 1, 3, 3), "w3": (width * 2, width, 3, 2), "w4": (6, width, 1, 1)}
    stored = {name: weights(*s, bits=8) if bits == 8 else blocked(s[0], np.prod(s[1:])) for name, s in shapes.items()}
    return qdq_model(
        f"""(float[N, 3, {image}] x) => (float[N, 4] y) {{
            {" ".join(f"k{name[1]} = Reshape({name}, {name}_shape)" for name in shapes)}
            a = Conv<auto_pad="SAME_UPPER", strides=[2, 1]>(x, k1, bias)  b = Relu(a)
            c = Conv<group={width}, pads=[1, 1, 1, 1]>(b, k2)  d = Add(b, c)
            e = Conv<pads=[1, 2, 0, 0], dilations=[1, 2]>(d, k3)  f = Conv<group=2>(e, k4)
            g = GlobalAveragePool(f)  h = Flatten(g)
            i = Gemm<transB=1, alpha=0.5, beta=2.0>(h, w5, last_bias)  y = MatMul(i, w6)
        }}""",
        21,
        **stored,
        **{f"{name}_shape": integers(*shape) for name, shape in shapes.items()},
        w5=weights(5, 6) if bits == 8 else blocked(5, 6, ir.DataType.UINT4),
        w6=weights(5, 4, axis=1),
        bias=(width,),
        last_bias=(1, 5),
    )


@pytest.mark.parametrize("memory", ["normal", "low"])
@pytest.mark.parametrize("bits", [8, 4])
def test_both_modes_give_the_float_result(bits, memory, monkeypatch):
    monkeypatch.setattr("quantkit.engine.lowering.packed_layer._TILE_WEIGHTS", 100)
    monkeypatch.setattr("quantkit.engine.lowering.packed_layer._BAND_VALUES", 400)
    model = network(bits)
    engine = Engine(model, 1, memory=memory)
    for sizes in ({"N": 2, "H": 9, "W": 6}, {"N": 1, "H": 6, "W": 7}):
        feed = random_feed(model, **sizes)
        np.testing.assert_allclose(engine.run(None, feed)[0], run(model, feed)[0], rtol=1e-4, atol=1e-6, strict=True)
    packed = [step for step in engine.inspect().other_steps if "tile by tile" in step.operator]
    assert len(packed) == (4 if memory == "low" else 0)


@pytest.mark.parametrize(("image", "in_sessions"), [("6, 7", 0), ("H, 7", 1)])
def test_a_model_of_fixed_sizes_needs_no_session(image, in_sessions):
    assert sessions(check(network(4, image=image), tolerance=1e-5, H=6)) == in_sessions


@pytest.mark.parametrize(("bits", "share"), [(8, 0.30), (4, 0.24)])
def test_low_mode_keeps_and_makes_no_larger_copy(bits, share, tmp_path):
    model, float_bytes = network(bits, width=400), 800 * 400 * 6 * 4
    onnx.save(model, tmp_path / "model.onnx")
    feed = random_feed(model, N=1, H=6, W=6)
    tracemalloc.start()
    try:
        engine = Engine(tmp_path / "model.onnx", 1, memory="low")
        engine.run(None, feed)
        gc.collect()
        tracemalloc.reset_peak()
        engine.run(None, feed)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < share * float_bytes and peak < 0.55 * float_bytes
    assert {node.op_type for node in engine.inspect().float_nodes if node.op_type in ("Gemm", "MatMul")} == set()
