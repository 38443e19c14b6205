import numpy as np
import pytest

from quantkit import Engine
from quantkit.engine.lowering import rules
from quantkit.errors import ModelError
from quantkit.graph import traits
from tests.engine.models import check, dyadic, integers, qdq_model, steps, weights


def between_quantizers(nodes, shape="1, 4, 9, 11", **constants):
    return qdq_model(
        f"(float[{shape}] x) => (float[] y) {{ a = QDQ<4, 128>(x) {nodes} y = QDQ<2, 128>(b) }}", **constants
    )


def test_every_op_with_an_integer_form_has_a_rule():
    ops = traits.ops_where(lambda own: own.integer_form is not traits.IntegerForm.NONE and not own.elementwise)
    assert set(ops) <= set(rules.RULES)


def test_a_new_row_of_traits_is_enough_to_make_a_table(monkeypatch):
    model = between_quantizers("b = Atan(a)")
    assert steps(check(model))["atan"] == 1
    monkeypatch.setitem(traits.TRAITS, "Atan", traits.TRAITS["Tanh"])
    assert steps(check(model)) == {"Quantize": 1, "Table": 1, "Dequantize": 1}


def test_a_broken_node_is_an_error_that_names_it():
    model = between_quantizers("[first] b = Conv(a, w)", "1, C, 9, 11", w=weights(4, 4, 1, 1))
    with pytest.raises(ModelError, match=r"Conv node 'first' cannot run.*4 input channels"):
        Engine(model, 1).run(None, {"x": np.zeros((1, 5, 9, 11), np.float32)})


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "node",
    [
        "Conv<{}, strides=[4, 5]>(a, w)",
        "Conv<{}, strides=[3, 3]>(a, w)",
        "MaxPool<{}, strides=[3, 3], kernel_shape=[3, 4]>(a)",
        "AveragePool<{}, strides=[5, 6], kernel_shape=[2, 2]>(a)",
        "ConvTranspose<{}, strides=[2, 1]>(a, w)",
    ],
)
def test_same_padding_reads_the_pixels_that_onnx_runtime_reads(node, mode):
    model = between_quantizers("b = " + node.format(f'auto_pad="{mode}"'), "1, 4, H, W", w=weights(4, 4, 2, 2, axis=0))
    for height, width in ((9, 11), (10, 12), (12, 15)):
        check(model, H=height, W=width)


@pytest.mark.parametrize(
    "node",
    [
        "Resize<axes=[3, 2]>(a, , scales)",
        "Resize<axes=[-1, -2]>(a, , , sizes)",
        "Resize<axes=[2]>(a, , , one)",
        "Pad(a, pads, , axes)",
    ],
)
def test_axes_of_resize_and_pad(node):
    constants = {"scales": np.float32([2, 3]), "sizes": integers(22, 27), "one": integers(18)}
    found = check(between_quantizers(f"b = {node}", pads=integers(1, 0, 2, 3), axes=integers(-1, 2), **constants))
    assert found.float_nodes == []


def test_sixteen_bit_tensors_run_in_float_between_integer_layers():
    model = qdq_model(
        """(float[1, 4, 6, 6] x) => (float[] y) {
            a = QDQ<4, 128>(x)  b = Conv(a, w, bias)  c = Relu(b)
            q = QuantizeLinear(c, scale, zero_point)  d = DequantizeLinear(q, scale, zero_point)
            e = Conv(d, w)  f = QDQ<2, 128>(e)  g = Conv(f, w)
            r = QuantizeLinear(g, scale, zero_point)  y = DequantizeLinear(r, scale, zero_point)
        }""",
        21,
        w=weights(4, 4, 1, 1),
        bias=dyadic(4),
        scale=np.float32(2**-8),
        zero_point=np.uint16(30000),
    )
    found = check(model)
    assert [(tensor.name, tensor.type, tensor.bits) for tensor in found.tensors] == [
        ("x", "uint8", 8),
        ("c", "uint16", 16),
        ("e", "uint8", 8),
        ("g", "uint16", 16),
    ]
    assert len(found.layers) == 2
