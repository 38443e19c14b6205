"""Layers after the last attention compute only the tokens that are kept, and give what they gave on all."""

import math

import numpy as np
import pytest

from quantkit.targets.tflite import write
from tests.graph.support import parse
from tests.targets.tflite.blocks import written
from tests.targets.tflite.devices import in_litert


def classifier(batch, axis, start, stop, pooled):
    return parse(
        f"""(float[{batch},12,8] x) => (y) {{ t = MatMul(x, embed) k = Transpose<perm=[0,2,1]>(t) l = MatMul(t, k)
        w = Softmax(l) h = MatMul(w, t) r = Add(t, h) n = LayerNormalization(r, gain) e = MatMul(n, up) g = Gelu(e)
        p = MatMul(g, down) f = Add(r, p) c = Slice(f, start, stop, axis)
        {"m = ReduceMean(f, axis) s = Add(c, m)" if pooled else "s = Identity(c)"} y = MatMul(s, head) }}""",
        20,
        embed=(8, 8),
        gain=np.ones(8),
        up=(8, 32),
        down=(32, 8),
        head=(stop - start if axis == 2 else 8, 5),
        **{name: np.int64([number]) for name, number in {"axis": axis, "start": start, "stop": stop}.items()},
    )


@pytest.mark.parametrize(
    ("target", "batch", "kept", "pooled", "rows"),
    [
        ("litert", 1, (1, 0, 1), False, 1),
        ("ethos-u", 1, (1, 3, 5), False, 2),
        ("acl", 1, (1, 11, 12), False, 1),
        ("litert", 2, (1, 0, 1), False, 24),
        ("litert", 1, (2, 0, 4), False, 12),
        ("litert", 1, (1, 0, 1), True, 12),
    ],
)
def test_only_kept_tokens_are_computed(target, batch, kept, pooled, rows, tmp_path, monkeypatch):
    model = classifier(batch, *kept, pooled)
    xs = list(np.random.default_rng(0).normal(0, 1, (4, batch, 12, 8)).astype(np.float32))
    file = written(model, xs, tmp_path, target=target)
    shapes = [operator.outputs[0].shape for operator in file.network.operators]
    assert {math.prod(shape[:-1]) for shape in shapes if shape[-1] == 32} == {rows}
    monkeypatch.setattr(write, "with_early_slices", lambda state, operators, outputs: operators)
    whole = written(model, xs, tmp_path, target=target)
    np.testing.assert_allclose(in_litert(file.contents, file.feed), in_litert(whole.contents, whole.feed), atol=1e-4)
