"""Quantization parameters of each width, against ONNX Runtime's QuantizeLinear."""

import numpy as np
import pytest

from quantkit import Affine
from tests.graph.support import parse, run


@pytest.mark.parametrize(("dtype", "steps"), [("uint8", 255), ("int8", 255), ("uint16", 65535), ("int16", 65535)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_type_covers_its_range_and_rounds_as_onnx_does(dtype, steps, symmetric):
    affine = Affine.covering(-1.0, 3.0, dtype, symmetric)
    assert affine.steps == steps
    np.testing.assert_allclose(
        affine.bounds, (-3 if symmetric or dtype == "int16" else -1, 3), atol=1.01 * affine.scale
    )

    x = np.linspace(-4, 4, 999, dtype=np.float32)
    text = f"(float[999] x) => ({dtype}[999] y) {{ y = QuantizeLinear(x, scale, zero) }}"
    model = parse(text, opset=21, scale=np.float32(affine.scale), zero=np.array(affine.zero_point, dtype))
    np.testing.assert_array_equal(affine.quantize(x), run(model, {"x": x})[0], strict=True)
