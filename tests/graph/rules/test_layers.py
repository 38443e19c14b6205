import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import to_proto
from tests.graph.support import arrays, attributes, normalized, ops, parse, random_feed, run

CONSTANTS = {
    "w": (4, 4, 3, 3),
    "grouped": (4, 2, 3, 3),
    "each": (4, 1, 1),
    "row": (6,),
    "b": (4,),
    "variance": np.full(4, 0.7),
    "k": 1.7,
    "around": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
    "cropping": np.array([0, 0, -1, 0, 0, 0, 0, 0]),
}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, w) y = BatchNormalization(c, b, b, b, variance)", "Conv"),
        (
            "c = ConvTranspose<group=2, strides=[2,2]>(x, grouped) y = BatchNormalization(c, b, b, b, variance)",
            "ConvTranspose",
        ),
        ("r = Relu(x) y = BatchNormalization(r, b, b, b, variance)", "Relu Mul Add"),
        ("c = Conv(x, w) m = Mul(k, c) s = Sub(each, m) y = Div(s, k)", "Conv"),
        ("c = Conv<pads=[1,1,1,1]>(x, w) y = Mul(c, row)", "Conv Mul"),
        ("c = Conv(x, w) y = Mul(c, b)", "Conv Mul"),
        ("c = Conv(x, w) m = Mul(c, each) y = Add(m, c)", "Conv Mul Add"),
        ("a = Sub(x, each) m = Div(a, k) y = Conv<group=2>(m, grouped)", "Conv"),
        ("m = Mul(x, each) y = Conv<pads=[1,1,1,1]>(m, w)", "Conv"),
        ("m = Mul(x, each) y = ConvTranspose<group=2>(m, grouped)", "ConvTranspose"),
        ("a = Add(x, each) y = Conv<pads=[0,0,0,1]>(a, w)", "Add Conv"),
        ("a = Add(x, each) y = ConvTranspose(a, w)", "Add ConvTranspose"),
        ("a = Add(x, each) p = Pad(a, around) y = Conv(p, w)", "Add Conv"),
        ("p = Pad(x, around) a = Add(p, each) y = Conv(a, w)", "Conv"),
        ("a = Add(x, k) m = Mul(a, each) s = Sub(m, k) y = Mul(s, k)", "Mul Add"),
        ('y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0,1.0]>(x, w, b)', "Conv Clip"),
        ('y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, x)', "Conv Add Relu"),
        ("y = Sum(x, x, each)", "Add Add"),
        ("p = Pad(x, around) y = Conv<pads=[1,0,0,1]>(p, w)", "Conv"),
        ("p = Pad(x, around, k) y = Conv(p, w)", "Pad Conv"),
        ("p = Pad(x, cropping) y = Conv(p, w)", "Pad Conv"),
        ('p = Pad<mode="reflect">(x, around) y = Conv(p, w)', "Pad Conv"),
        ("p = Pad(x, around) y = AveragePool<kernel_shape=[3,3]>(p)", "AveragePool"),
        ("p = Pad(x, around) y = AveragePool<kernel_shape=[2,2]>(p)", "Pad AveragePool"),
        ("p = Pad(x, around) y = AveragePool<kernel_shape=[4,4], pads=[1,1,1,1]>(p)", "Pad AveragePool"),
        ("p = Pad(x, around) y = AveragePool<kernel_shape=[3,3], strides=[3,3], ceil_mode=1>(p)", "Pad AveragePool"),
        ("p = Pad(x, around) y = MaxPool<kernel_shape=[3,3]>(p)", "Pad MaxPool"),
        ("r = Relu(x) p = Pad(r, around) y = MaxPool<kernel_shape=[3,3]>(p)", "Relu MaxPool"),
        ("y = AveragePool<kernel_shape=[6,6], strides=[6,6]>(x)", "GlobalAveragePool"),
        ("y = AveragePool<kernel_shape=[6,6], pads=[1,1,0,0]>(x)", "AveragePool"),
        ("y = ReduceMean<axes=[-1,2]>(x)", "GlobalAveragePool"),
        ("m = ReduceMean<axes=[3]>(x) y = ReduceMean<axes=[2]>(m)", "GlobalAveragePool"),
        ("y = ReduceMean<axes=[1,2]>(x)", "ReduceMean"),
    ],
)
def test_folding(body, expected):
    assert ops(normalized(parse(f"(float[N,4,6,6] x) => (float[?,?,?,?] y) {{ {body} }}", **CONSTANTS))) == expected


def test_a_folded_layer_has_the_layers_name_and_the_last_tensors():
    text = """(float[1,4,6,6] x) => (float[1,4,4,4] y) {
        [layer] c = Conv(x, w) [norm] n = BatchNormalization(c, b, b, b, variance) [act] y = Relu(n)
    }"""
    normal = normalized(parse(text, **CONSTANTS))
    assert [(node.name, *node.output) for node in normal.graph.node] == [("layer", "n"), ("act", "y")]


def test_a_constant_that_broadcasts_its_tensor_does_not_fold():
    text = "(float[1,1,6,6] x) => (float[1,4,4,4] y) { m = Mul(x, each) y = Conv(m, w) }"
    assert ops(normalized(parse(text, **CONSTANTS))) == "Mul Conv"


def test_an_output_is_not_folded_away():
    text = "(float[1,4,6,6] x) => (float[1,4,4,4] y, float[1,4,4,4] c) { c = Conv(x, w) y = Mul(c, each) }"
    assert ops(normalized(parse(text, **CONSTANTS))) == "Conv Mul"


def test_layers_that_share_constants_get_their_own():
    text = "(float[1,4,6,6] x) => (float[1,4,2,2] y) { c = Conv(x, w, b) m = Mul(c, k) y = Conv(m, w, b) }"
    normal = normalized(parse(text, **CONSTANTS))
    assert ops(normal) == "Conv Conv"
    assert len(arrays(normal)) == 4


@pytest.mark.parametrize("spatial", [1, 3])
def test_batch_norm_folds_in_one_and_three_dimensions(spatial):
    sizes = ",5" * spatial
    text = f"""(float[1,4{sizes}] x) => (float[1,4{sizes}] y) {{
        c = Conv<auto_pad="SAME_LOWER">(x, w) y = BatchNormalization(c, b, b, b, variance)
    }}"""
    assert ops(normalized(parse(text, **CONSTANTS | {"w": (4, 4, *[2] * spatial)}))) == "Conv"


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("mode", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_auto_pad_becomes_pads(op_type, mode):
    for kernel, stride in [(2, 1), (3, 2), (4, 3), (2, 2)]:
        node = f'{op_type}<auto_pad="{mode}", kernel_shape=[{kernel},3], strides=[{stride},2]>'
        text = f"(float[1,2,8,7] x) => (float[?,?,?,?] y) {{ y = {node}(x{', w' * ('Conv' in op_type)}) }}"
        stated = attributes(normalized(parse(text, w=(2, 2, kernel, 3))).graph.node[0])
        assert "pads" in stated
        assert "auto_pad" not in stated


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("sizes", ["9,8", "H,W"])
def test_same_padding_with_a_stride_longer_than_the_kernel(op_type, mode, sizes):
    node = f'{op_type}<auto_pad="{mode}", kernel_shape=[1,1], strides=[2,2]>'
    text = f"(float[1,2,{sizes}] x) => (float[?,?,?,?] y) {{ y = {node}(x{', w' * ('Conv' in op_type)}) }}"
    model = parse(text, w=(2, 2, 1, 1))
    if op_type == "MaxPool":
        model.graph.node[0].attribute[1].ints[:] = [2, 2]
    assert ops(normalized(model, H=9, W=8)) == op_type


@pytest.mark.parametrize(("kernel", "pad", "counted"), [(2, 0, 0), (3, 1, 0), (5, 2, 0), (2, 1, 1)])
def test_a_pool_with_ceil_mode_stops_counting_its_pads_where_it_can(kernel, pad, counted):
    window = f"kernel_shape={[kernel] * 2}, strides=[2,2], pads={[pad] * 4}, ceil_mode=1, count_include_pad=1"
    model = parse(f"(float[1,2,H,W] x) => (float[?,?,?,?] y) {{ y = AveragePool<{window}>(x) }}")
    assert attributes(normalized(model, H=7, W=8).graph.node[-1]).get("count_include_pad", 0) == counted


def test_auto_pad_stays_where_it_depends_on_a_free_size():
    text = """(float[1,2,H,W] x) => (float[?,?,?,?] y) {
        c = Conv<auto_pad="SAME_UPPER">(x, w) y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(c, w)
    }"""
    for size in (6, 7):
        first, second = map(attributes, normalized(parse(text, w=(2, 2, 3, 3)), H=size, W=size).graph.node)
        assert (first["pads"], second["auto_pad"]) == ([1, 1, 1, 1], b"SAME_UPPER")


def test_dilated_same_padding_runs_although_the_original_does_not_in_onnx_runtime():
    text = '(float[1,2,7,8] x) => (float[1,2,7,8] y) { y = Conv<auto_pad="SAME_UPPER", dilations=[2,3]>(x, w) }'
    model = parse(text, w=(2, 2, 3, 2))
    feed = random_feed(model)
    actual = run(to_proto(normalize(load(model), feed)), feed)
    np.testing.assert_allclose(actual, ReferenceEvaluator(model).run(None, feed), atol=1e-5)


def test_output_shape_of_a_transposed_convolution_becomes_pads():
    text = "(float[1,2,4,4] x) => (float[1,3,8,7] y) { y = ConvTranspose<strides=[2,2], output_shape=[8,7]>(x, w) }"
    assert attributes(normalized(parse(text, w=(2, 3, 3, 3))).graph.node[0])["pads"] == [1, 1, 0, 1]


@pytest.mark.parametrize("bias", [None, (), (5,), (1, 5), (3, 5), (3, 1)])
def test_every_gemm_becomes_the_plain_one(bias):
    for trans_a, trans_b in itertools.product((0, 1), repeat=2):
        gemm = f"Gemm<alpha=0.5, beta=-2.0, transA={trans_a}, transB={trans_b}>(x, w{'' if bias is None else ', b'})"
        text = f"(float[{'4,3' if trans_a else '3,4'}] x) => (float[3,5] y) {{ y = {gemm} }}"
        normal = normalized(parse(text, w=(5, 4) if trans_b else (4, 5), b=bias or ()))
        assert ops(normal) == "Transpose " * trans_a + "Gemm" + " Add" * (bias in [(3, 5), (3, 1)])
        node = normal.graph.node[trans_a]
        assert attributes(node) == {"transB": 1}
        assert [arrays(normal)[name].shape for name in node.input[1:]] == [(5, 4), (5,)]


def test_a_fused_gemm_is_split():
    fused = 'com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>'
    text = f"(float[3,8] x) => (float[3,5] y) {{ y = {fused}(x, w, b) }}"
    assert ops(normalized(parse(text, w=(8, 5), b=(5,)))) == "Gemm LeakyRelu"


def test_matmul_of_a_reshaped_constant_and_its_add_are_one_gemm():
    text = "(float[N,8] x) => (float[N,5] y) { w = Reshape(stored, shape) [fc] m = MatMul(x, w) y = Add(b, m) }"
    normal = normalized(parse(text, stored=(2, 4, 5), shape=np.array([8, 5]), b=(1, 5)))
    assert [(node.op_type, node.name) for node in normal.graph.node] == [("Gemm", "fc")]
