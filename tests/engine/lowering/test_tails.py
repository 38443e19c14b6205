"""Indices, comparisons and integer arithmetic, as at the end of a detector, against ONNX Runtime."""

import numpy as np
import pytest

from quantkit import Engine
from quantkit.errors import DataError
from tests.engine.models import Dequantized, check, dyadic, integers, qdq_model, sessions, steps, weights
from tests.graph.support import random_feed

CONSTANTS = {
    "w": weights(6, 4, 1, 1),
    "flat": integers(2, 6, 20),
    "all_scores": integers(2, -1),
    "five": integers(5),
    "six": np.int64(6),
    "minus_three": np.int64(-3),
    "last": integers(-1),
    "columns": integers(1, 1, 6),
    "half": np.float32(0.5),
    "palette": dyadic(6, 3),
    "pairs": integers(1, -2, 0, 4).reshape(2, 2),
}
TAILS = {
    "a detector's best boxes": """
        c = Reshape(b, flat)  rows = Transpose<perm=[0, 2, 1]>(c)  best = ReduceMax<keepdims=0>(rows, last)
        v, i = TopK(best, five)  j = Unsqueeze(i, last)  k = Tile(j, columns)  kept = GatherElements<axis=1>(rows, k)
        d = Reshape(kept, all_scores)  scores, n = TopK(d, five)  label = Mod(n, six)  box = Div(n, six)
        e = Unsqueeze(box, last)  found = GatherND<batch_dims=1>(kept, e)  f = Unsqueeze(label, last)
        g = Cast<to=1>(f)  y = Concat<axis=2>(found, g)  z = Concat<axis=0>(label, box)""",
    "a class map and its colours": """
        c = ArgMax<axis=1, keepdims=0>(b)  y = Gather(palette, c)  d = ArgMin<axis=2, select_last_index=1>(b)
        e = Transpose<perm=[0, 3, 2, 1]>(d)  z = Cast<to=2>(e)""",
    "thresholds": """
        c = Greater(b, half)  m = ReduceMean(b, last)  d = LessOrEqual(b, m)  e = Not(d)  f = Xor(c, e)
        g = Or(f, d)  h = And(g, c)  y = Where(h, b, half)  z = Transpose<perm=[0, 2, 3, 1]>(f)""",
    "integers": """
        c = Cast<to=7>(b)  d = Mul(c, six)  e = Sub(d, five)  f = Div(e, minus_three)  g = Mod<fmod=1>(f, five)
        h = Neg(g)  i = Abs(f)  j = Add(h, i)  y = Clip(j, , six)  z = Equal(y, five)""",
    "the least of the channels": "y, i = TopK<axis=1, largest=0>(b, five)  z = GatherND(i, pairs)",
}


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_needs_no_session(name):
    text = f"(float[2, 4, 4, 5] x) => (y, z) {{ a = QDQ<4, 128>(x)  r = Conv(a, w)  b = QDQ<1, 128>(r) {TAILS[name]} }}"
    found = check(qdq_model(text, 21, **CONSTANTS))
    assert sessions(found) == 0 and not steps(found)["layout"]


def embedding(table, axis=0):
    text = f"(int64[2, N] x) => (y) {{ a = Gather<axis={axis}>(table, x)  y = QDQ<3, 128>(a) }}"
    return qdq_model(text, 21, table=table)


@pytest.mark.parametrize(
    ("table", "axis"),
    [
        (dyadic(9, 6), 1),
        (weights(9, 6), 0),
        (weights(9, 6), 1),
        (Dequantized(np.arange(54, dtype=np.uint8).reshape(9, 6), 0.25, 20), 0),
    ],
)
def test_a_table_is_read_as_it_is_stored(table, axis):
    found = check(embedding(table, axis), {"x": integers(5, 0, -1, 2, 2, -6).reshape(2, 3)})
    assert sessions(found) == 0 and steps(found)["Take"]


@pytest.mark.parametrize("index", [9, -10])
def test_a_token_outside_its_table_is_refused(index):
    with pytest.raises(DataError, match=f"'x' holds the index {index}, but what it indexes has 9 entries"):
        Engine(embedding(weights(9, 6)), 1).run(None, {"x": np.full((2, 1), index)})


def test_a_formula_reads_what_an_expand_repeats():
    text = """(float[2, 4, 4, 5] x) => (y) {
        a = QDQ<4, 128>(x)  b = Conv(a, w)  c = ReduceMax(b, last)  size = Shape(b)  d = Expand(c, size)  y = Sub(b, d)
    }"""
    model = qdq_model(text, 21, **CONSTANTS)
    found = check(model, random_feed(model))
    assert sessions(found) == 0 and "Expand" not in [step.name for step in found.other_steps]
