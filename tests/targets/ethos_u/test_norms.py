"""A norm in integers is precise for loud and for quiet tokens at once."""

import numpy as np
import onnx_ir as ir
import pytest

from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.targets.ethos_u.target import EthosU
from quantkit.targets.tflite.write import to_network
from tests.graph.support import parse
from tests.quantized_models import sqnr_db
from tests.targets.tflite.devices import in_litert, in_micro

STEP = np.float32(40 / 32767)
DEVIATIONS = np.array([10, 2, 0.5, 40 / 250])


@pytest.mark.parametrize(
    ("op", "channels", "epsilon"),
    [("Layer", 8, 1e-6), ("Layer", 192, 0.1), ("Layer", 1024, 1e-6), ("RMS", 192, 1e-6)],
)
def test_each_token_is_normalized(op, channels, epsilon):
    tokens = np.random.default_rng(0).normal(0.3, 1, (1, 4, 8, channels)) * DEVIATIONS[:, None, None]
    tokens[0, 2, 0, 3] = 38  # One channel that dwarfs all others, as transformers have them.
    levels = np.clip(np.rint(tokens.reshape(1, 32, -1) / STEP), -32767, 32767).astype(np.int16)
    model = parse(
        f"""(float[1,32,{channels}] x) => (y) {{ q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        n = {op}Normalization<epsilon={epsilon:f}>(d, gain) r = QuantizeLinear(n, step, zero)
        y = DequantizeLinear(r, step, zero) }}""",
        23,
        step=STEP,
        zero=np.int16(0),
        gain=np.linspace(-1, 1, channels),
    )
    infer_shapes(model := ir.from_proto(model))
    contents = encode(to_network(model, "int8", EthosU.runtimes))
    x = levels * STEP - (levels * STEP).mean(axis=2, keepdims=True) * (op == "Layer")
    expected = x / np.sqrt(np.square(x).mean(axis=2, keepdims=True) + epsilon) * np.linspace(-1, 1, channels)
    for (actual,) in in_litert(contents, {"x": levels}), in_micro(contents, {"x": levels})[0]:
        for own, found in zip(expected.reshape(4, -1), actual.reshape(4, -1) * float(STEP), strict=True):
            assert sqnr_db([own], [found]) > 40
