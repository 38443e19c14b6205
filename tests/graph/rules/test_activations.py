import numpy as np
import pytest

from tests.graph.support import arrays, normalized, ops, parse

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "four": 4.0, "six": 6.0, "sixth": 1 / 6}


def activation(body, opset=17):
    return normalized(parse(f"(float[N,4,5,5] x) => (float[N,4,5,5] y) {{ {body} }}", opset, **NUMBERS))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)", "HardSwish"),
        ("a = Add(three, x) b = Clip(a, zero, six) c = Mul(sixth, b) y = Mul(c, x)", "HardSwish"),
        ("a = Add(x, three) b = Clip(a, zero, six) c = Div(x, six) y = Mul(c, b)", "HardSwish"),
        ("a = Add(x, three) b = Relu(a) c = Min(b, six) d = Mul(x, c) y = Mul(d, sixth)", "HardSwish"),
        ("a = Div(x, six) b = Add(a, half) c = Clip(b, zero, one) y = Mul(x, c)", "HardSwish"),
        ("a = HardSigmoid<alpha=0.166667>(x) y = Mul(a, x)", "HardSwish"),
        ("a = Add(x, three) b = Clip(a, zero, six) y = Mul(x, b)", "HardSwish Mul"),
        ("a = HardSigmoid(x) y = Mul(x, a)", "HardSigmoid Mul"),
        ("a = Add(x, four) b = Clip(a, zero, six) y = Mul(x, b)", "Add Clip Mul"),
        ("a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)", "HardSigmoid"),
        ("a = Div(x, four) b = Add(a, half) y = Clip(b, zero, one)", "HardSigmoid"),
        ("a = Clip(x, zero, six) y = Div(a, six)", "Clip Mul"),
        ("a = Neg(x) b = Exp(a) c = Add(one, b) y = Div(x, c)", "Sigmoid Mul"),
        ("a = Neg(x) b = Exp(a) c = Add(b, one) d = Reciprocal(c) y = Mul(d, x)", "Sigmoid Mul"),
        ("a = Neg(x) b = Exp(a) c = Add(b, one) y = Div(one, c)", "Sigmoid"),
        ("y = com.microsoft.QuickGelu<alpha=1.0>(x)", "Sigmoid Mul"),
        ("a = Max(x, zero) y = Min(six, a)", "Clip"),
        ("a = Min(x, six) y = Relu(a)", "Clip"),
        ("a = Relu(x) b = Sub(x, six) c = Relu(b) y = Sub(a, c)", "Clip"),
        ("a = Min(x, one) y = Max(a, three)", "Clip"),
        ("y = Clip(x, zero)", "Relu"),
        ("y = Max(zero, x)", "Relu"),
        ('y = Clip(x, "", one)', "Clip"),
        ("top = ReduceMean<keepdims=0>(x) a = Relu(x) y = Clip(a, zero, top)", "ReduceMean Relu Clip"),
    ],
)
def test_spellings(body, expected):
    assert ops(activation(body)) == expected


def test_silu_reads_x_first():
    assert activation("s = Sigmoid(x) y = Mul(s, x)").graph.node[1].input == ["x", "s"]
    assert ops(activation("y = Swish(x)", opset=24)) == "Sigmoid Mul"


def test_relu6_has_scalar_bounds():
    model = parse("(float[1,9] x) => (float[1,9] y) { a = Min(x, top) y = Relu(a) }", top=np.array([[6.0]]))
    normal = normalized(model)
    assert [arrays(normal)[name].tolist() for name in normal.graph.node[0].input[1:]] == [0, 6]


def test_hard_sigmoid_after_a_convolution_is_not_taken_apart():
    text = """(float[1,4,5,5] x) => (float[1,4,5,5] y) {
        c = Conv(x, w) a = Add(c, three) b = Clip(a, zero, six) y = Div(b, six)
    }"""
    assert ops(normalized(parse(text, w=(4, 4, 1, 1), **NUMBERS))) == "Conv HardSigmoid"
