import numpy as np
import pytest

from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from tests.graph.support import arrays, normalized, ops, parse


def integers(**lists):
    return {name: np.array(numbers, np.int64) for name, numbers in lists.items()}


LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
CONSTANTS = {"w": (4, 4, 1, 1), "dense": (4, 4), "each": (4,), "scales": np.array([1.0, 2, 3, 1])} | integers(
    around=[0, 1, 2, 0, 0, 0, 1, 0], zero=[0], one=[1], two=[2], three=[3], end=[99], rest=[-1], row=[0, 1, 1, 4]
)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = HardSwish(a)", "HardSwish"),
        ("m = Mul(a, each) r = Relu(m) b = Add(r, a)", "Mul Relu Add"),
        ("b = PRelu(a, each)", "PRelu"),
        ("b = Concat<axis=-1>(a, a)", "Concat"),
        ("p, q = Split<axis=3>(a) b = Sub(p, q)", "Split Sub"),
        ("b = Slice(a, one, end, three)", "Slice"),
        ("b = Slice(a, zero, one)", "Slice"),
        ('b = Pad<mode="edge">(a, around)', "Pad"),
        ('b = Resize(a, "", scales)', "Resize"),
        ("m = ReduceMean<axes=[1,2]>(a) b = Mul(a, m)", "GlobalAveragePool Mul"),
        ("m = ReduceMean<axes=[1,2], keepdims=0>(a) g = Reshape(m, row) b = Mul(a, g)", "GlobalAveragePool Mul"),
        ("m = ReduceSum(a, three) b = Mul(a, m)", "ReduceSum Mul"),
        ("m = MatMul(a, dense) s = Add(m, each) b = Relu(s)", "Conv Relu"),
        ("b = Softmax(a)", "Transpose Softmax Transpose"),
    ],
)
def test_channel_last_stretch_becomes_channel_first(body, expected):
    text = f"(float[N,4,5,6] x) => (float[?,?,?,?] y) {{ c = Tanh(x) t = Sin(c) a = {LAST}(t) {body} y = {FIRST}(b) }}"
    assert ops(normalized(parse(text, **CONSTANTS))) == f"Tanh Sin {expected}"


def test_a_channel_last_model_keeps_one_transpose_at_each_end():
    text = f"""(float[N,5,6,4] x) => (float[?,?,?,?] y) {{
        m = Mul(x, each) p = Pad(m, around) t = {FIRST}(p) c = Conv(t, w) l = {LAST}(c) b = Add(l, each) y = Sigmoid(b)
    }}"""
    assert ops(normalized(parse(text, **CONSTANTS))) == "Transpose Conv Sigmoid Transpose"


def test_a_channel_last_input_joins_a_residual():
    text = f"(float[N,5,6,4] x) => (float[N,5,6,4] y) {{ t = {FIRST}(x) c = Conv(t, w) l = {LAST}(c) y = Add(l, x) }}"
    assert ops(normalized(parse(text, **CONSTANTS))).replace("Transpose ", "") == "Conv Add Transpose"


def test_one_dimensional_layouts_settle():
    swap = "Transpose<perm=[0,2,1]>"
    text = f"""(float[N,7,4] x) => (float[N,7,4] y) {{
        m = Mul(x, each) t = {swap}(m) c = Conv(t, w) l = {swap}(c) r = Relu(l) u = {swap}(r) d = Conv(u, w)
        k = {swap}(d) y = Add(k, x)
    }}"""
    assert ops(normalized(parse(text, each=(4,), w=(4, 4, 1)))) == "Transpose Conv Relu Conv Transpose Add"


def test_dense_layer_on_a_channel_last_map_takes_in_the_transpose():
    text = f"""(float[N,4,2,3] x) => (float[N,5] y) {{
        c = Conv(x, w) l = {LAST}(c) f = Reshape(l, rows) y = MatMul(f, dense)
    }}"""
    assert ops(normalized(parse(text, w=(4, 4, 1, 1), dense=(24, 5), **integers(rows=[-1, 24])))) == "Conv Flatten Gemm"


@pytest.mark.parametrize(
    ("sizes", "body", "expected"),
    [
        ("N,4,H,W", "s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, rest) y = Reshape(x, t)", "Flatten"),
        ("N,4,1,1", "u = Squeeze(x, three) y = Squeeze(u, two)", "Flatten"),
        (
            "N,4,H,W",
            "m = ReduceMean<axes=[3], keepdims=0>(x) y = ReduceMean<axes=[2], keepdims=0>(m)",
            "GlobalAveragePool Flatten",
        ),
        ("N,4,3,3", "s = Shape(x) c = Slice(s, one, two) t = Concat<axis=0>(c, rest) y = Reshape(x, t)", "Reshape"),
        ("N,4", "u = Unsqueeze(x, two) r = Squeeze(u, two) d = Dropout(r) c = Cast<to=1>(d) y = Relu(c)", "Relu"),
        ("N,4", "a = Identity(x) y = Identity(a)", "Identity"),
    ],
)
def test_reshapes(sizes, body, expected):
    model = parse(f"(float[{sizes}] x) => (float[?,?] y) {{ {body} }}", **CONSTANTS)
    assert ops(normalized(model, N=3, H=2, W=5)) == expected


def test_free_sizes_that_are_all_called_question_mark_are_not_taken_as_equal():
    text = "(float[1,1,H,W] x) => (float[?,?,?,?] y) { s = Shape(x) t = Gather(s, swapped) y = Reshape(x, t) }"
    model = parse(text, **integers(swapped=[0, 1, 3, 2]))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "?"
    assert ops(normalized(model, {"x": np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)})).endswith("Reshape")


def test_shuffle_and_split_with_free_sizes_is_two_selections():
    text = """(float[N,6,H,W] x) => (float[N,3,H,W] y, float[N,3,H,W] z) {
        s = Shape(x) n = Slice(s, zero, one) map = Slice(s, two, end) five = Concat<axis=0>(n, two, three, map)
        groups = Reshape(x, five) swapped = Transpose<perm=[0,2,1,3,4]>(groups)
        four = Concat<axis=0>(n, rest, map) shuffled = Reshape(swapped, four) y, z = Split<axis=1>(shuffled)
    }"""
    normal = normalized(parse(text, **CONSTANTS), H=3, W=4)
    assert ops(normal) == "Gather Gather"
    assert [arrays(normal)[node.input[1]].tolist() for node in normal.graph.node] == [[0, 3, 1], [4, 2, 5]]


def test_selection_through_the_batch_axis():
    text = """(float[1,6,2,2] x) => (float[1,3,2,2] y) {
        pairs = Reshape(x, a) swapped = Transpose<perm=[1,0,2]>(pairs)
        halves = Reshape(swapped, b) y = Gather(halves, i)
    }"""
    normal = normalized(parse(text, **integers(a=[3, 2, 4], b=[2, -1, 3, 2, 2], i=1)))
    assert [array.tolist() for array in arrays(normal).values()] == [[1, 3, 5]]


def test_a_shuffle_of_pixels_is_no_selection():
    text = """(float[1,4,2,2] x) => (float[1,4,2,2] y) {
        r = Reshape(x, a) t = Transpose<perm=[0,1,3,2,4]>(r) y = Reshape(t, b)
    }"""
    assert ops(normalized(parse(text, **integers(a=[1, 2, 2, 2, 2], b=[1, 4, 2, 2])))) == "Reshape Transpose Reshape"


def test_a_constant_output_keeps_its_name():
    text = """(float[1,4] x) => (float[1,4] y, int64[2] size, float[4] twice) {
        y = Relu(x) size = Shape(x) twice = Add(each, each)
    }"""
    assert ops(normalized(parse(text, **CONSTANTS))) == "Relu Identity Identity"


def test_folding_that_would_explode_is_left_to_run_time():
    text = "(float[1] x) => (float[?,?] y) { big = ConstantOfShape(size) y = Add(x, big) }"
    normal = normalize(load(parse(text, **integers(size=[40_000, 40_000]))))
    assert [node.op_type for node in normal.graph] == ["ConstantOfShape", "Add"]
