"""The layout pass and fusion, as `inspect` shows them."""

from tests.engine.models import check, integers, qdq_model, residual_block, steps, weights


def conversions(found):
    return [step.name for step in found.other_steps if step.operator in ("Transpose", "layout", "GatherChannels")]


def test_the_body_stays_packed_and_its_table_and_add_are_fused():
    found = check(residual_block(), H=6, W=5)
    assert not conversions(found) and not found.float_nodes
    assert [step.operator for step in found.other_steps if step.kernel == "fused"] == ["Table", "Add"]


def test_the_transposes_of_an_nhwc_export_cancel():
    model = qdq_model(
        """(float[N, 5, 6, 3] x) => (float[] y) {
            scaled = Mul(x, k)  a = QDQ<4, 128>(scaled)
            b = Transpose<perm=[0, 3, 1, 2]>(a)  c = Conv(b, w)  d = Transpose<perm=[0, 2, 3, 1]>(c)  e = QDQ<3, 128>(d)
            f = Pad(e, pads)  g = Concat<axis=3>(f, f)  h = Abs(g)  i = QDQ<3, 0>(h)
            j = Transpose<perm=[0, 3, 1, 2]>(i)  l = Conv(j, v)  m = Transpose<perm=[0, 2, 3, 1]>(l)  y = QDQ<3, 128>(m)
        }""",
        **{"k": (3,), "w": weights(4, 3, 3, 3), "v": weights(2, 8, 3, 3), "pads": integers(0, 1, 0, 0, 0, 0, 2, 0)},
    )
    found = check(model, N=1)
    assert not conversions(found) and not found.float_nodes


def test_a_float_nhwc_input_is_scaled_where_it_lies():
    model = qdq_model(
        """(float[N, 5, 6, 3] x) => (float[] y) {
            a = Transpose<perm=[0, 3, 1, 2]>(x)  b = Mul(a, k)  c = QDQ<4, 128>(b)  d = Conv(c, w)  y = QDQ<3, 128>(d)
        }""",
        **{"k": (3, 1, 1), "w": weights(4, 3, 3, 3)},
    )
    found = check(model)
    assert not conversions(found) and not found.float_nodes


def test_readers_share_one_conversion():
    model = qdq_model(
        """(uint8[1, 3, 4, 5] x) => (float[] y, float[] z) {
            a = DequantizeLinear(x, y_s)  b = Conv(a, w)  y = QDQ<3, 128>(b)  c = Conv(a, v)  z = QDQ<3, 128>(c)
        }""",
        **{"w": weights(4, 3, 3, 3), "v": weights(2, 3, 1, 1)},
    )
    assert conversions(check(model)) == ["x to packed"]


def joined(packed, original):
    """A Concat of convolutions and of 8-bit inputs, which a float32 output can read in either layout."""
    inputs = "".join(f", uint8[1, 4, 3, 5] u{i}" for i in range(original))
    nodes = [f"p{i} = Conv(a, w) q{i} = QDQ<3, 128>(p{i})" for i in range(packed)]
    nodes += [f"q{packed + i} = DequantizeLinear(u{i}, a_s)" for i in range(original)]
    parts = ", ".join(f"q{i}" for i in range(packed + original))
    body = f"a = QDQ<4, 128>(x) {' '.join(nodes)} b = Concat<axis=1>({parts}) y = QDQ<3, 128>(b)"
    return qdq_model(f"(float[1, 3, 3, 5] x{inputs}) => (float[] y) {{ {body} }}", w=weights(4, 3, 1, 1))


def test_a_join_follows_the_majority_of_its_inputs():
    assert conversions(check(joined(packed=2, original=1))) == ["u0 to packed"]
    (conversion,) = conversions(check(joined(packed=1, original=2)))
    assert conversion.endswith("to original")


def test_elementwise_float_nodes_run_in_the_packed_layout():
    model = qdq_model(
        """(float[N, 3, 4, 5] x) => (float[] y) {
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = Abs(b)  d = QDQ<3, 0>(c)  e = Conv(d, w)  y = QDQ<3, 128>(e)
        }""",
        w=weights(3, 3, 1, 1),
    )
    found = check(model)
    assert steps(found)["abs"] == 1 and not conversions(found)


def test_an_add_waits_for_the_later_of_two_convolutions():
    model = qdq_model(
        """(float[1, 3, 4, 5] x) => (float[] y) {
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = QDQ<3, 128>(b)
            d = MaxPool<kernel_shape=[1, 1]>(a)  e = Add(d, c)  y = QDQ<3, 128>(e)
        }""",
        w=weights(3, 3, 1, 1),
    )
    assert [step.operator for step in check(model).other_steps if step.kernel == "fused"] == ["Add"]
