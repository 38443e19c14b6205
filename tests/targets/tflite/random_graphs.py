"""Seeded chains of blocks with odd sizes and settings: those of the qnn tests, and what moves, joins and reduces."""

import numpy as np

from tests.graph.support import parse, run
from tests.targets.qnn.random_graphs import _BLOCKS as WINDOWS
from tests.targets.qnn.random_graphs import CHANNELS


def _listed(*numbers):
    return np.array(numbers, np.int64)


def _window(rng, shape):
    op_type, settings, operands = WINDOWS[rng.integers(len(WINDOWS))](rng, shape[2:])
    if op_type == "Conv":
        settings["pads"][2:] += np.maximum(10 - np.array(shape[2:]), 0)
    constants = {f"k{at}": array for at, array in enumerate(operands) if array is not None}
    stated = ", ".join(f"{key}={np.asarray(entry).tolist()}" for key, entry in settings.items())
    names = ", ".join(["$in", *("" if array is None else f"$k{at}" for at, array in enumerate(operands))])
    return f"$out = {op_type}{f'<{stated}>' * bool(stated)}({names})", constants


def _pixel_shuffle(rng, shape):
    batch, _, height, width = shape
    text = "$a = Conv($in, $w) $b = Reshape($a, $six) $c = Transpose<perm=[0,1,4,2,5,3]>($b) $out = Reshape($c, $four)"
    shapes = {"six": _listed(batch, CHANNELS, 2, 2, height, width), "four": _listed(batch, -1, 2 * height, 2 * width)}
    return text, shapes | {"w": (4 * CHANNELS, CHANNELS, 1, 1)}


def _many_parts(rng, shape):
    parts = rng.choice(["$in", "$a", "$b"], rng.integers(2, 13))
    text = f"$a = Relu($in) $b = Conv($in, $v) $c = Concat<axis=1>({', '.join(parts)}) $out = Conv($c, $w)"
    weights = rng.normal(0, (CHANNELS * len(parts)) ** -0.5, (CHANNELS, CHANNELS * len(parts), 1, 1))
    return text, {"v": (CHANNELS, CHANNELS, 1, 1), "w": weights}


def _halves(rng, shape):
    axis = rng.integers(1, 4)
    return (
        f"""$a, $b = Split<axis={axis}, num_outputs=2>($in) $c = {rng.choice(["Relu", "Sigmoid", "Tanh"])}($b)
        $out = Concat<axis={axis}>($c, $a)""",
        {},
    )


def _gate(rng, shape):
    axes, reduction = [(1,), (2,), (3,), (2, 3), (1, 2)][rng.integers(5)], rng.choice(["Max", "Mean", "Mean", "Min"])
    text = f"$a = Reduce{reduction}($in, $axes) $b = Sigmoid($a) $out = {rng.choice(['Add', 'Mul', 'Sub'])}($in, $b)"
    return text, {"axes": _listed(*axes)}


def _stepped(rng, shape):
    axis, step = rng.integers(2, 4), rng.choice([-1, 2, 3])
    start, end = (-1, -99) if step < 0 else (rng.integers(2), 99)
    settings = dict(zip("abcd", map(_listed, (start, end, axis, step)), strict=True))
    return "$out = Slice($in, $a, $b, $c, $d)", settings


def _tiled(rng, shape):
    return "$out = Tile($in, $times)", {"times": _listed(1, 1, *rng.integers(1, 3, 2))}


def _clamped(rng, shape):
    low, high = [(-1.0, 1.0), (0.0, 1.0), (-0.5, 2.0), (0.0, 6.0)][rng.integers(4)]
    constants = {"w": (CHANNELS, CHANNELS, 1, 1), "low": low, "high": high}
    return "$a = Conv($in, $w) $out = Clip($a, $low, $high)", constants


def _transposed(rng, shape):
    return "$out = Transpose<perm=[0,1,3,2]>($in)", {}


_BLOCKS = (*[_window] * 8, _pixel_shuffle, _many_parts, _halves, _gate, _stepped, _tiled, _clamped, _transposed)
_HEADS = (
    "$out = Conv($in, $w)",
    "$a = Conv($in, $w) $out = Softmax<axis=1>($a)",
    "$a = Conv($in, $w) $out = Transpose<perm=[0,2,3,1]>($a)",
    "$a = Conv($in, $w) $b = GlobalMaxPool($a) $out = Flatten($b)",
    "$a = Conv($in, $w) $b = Sigmoid($a) $out = Pow($b, $three)",
)


def random_graph(seed, blocks=4):
    """A model from `x` to `y`, and the shape of `x`. Maps have 6 to 24 pixels a side before each block."""
    rng, lines, constants = np.random.default_rng(seed), [], {}
    given = (int(rng.choice([1, 1, 1, 2])), CHANNELS, *rng.integers(8, 16, 2).tolist())

    def add(text, own):
        stem, source = f"b{len(lines)}_", f"b{len(lines) - 1}_out" if lines else "x"
        lines.append(text.replace("$in", source).replace("$", stem))
        constants.update({stem + name: array for name, array in own.items() if f"${name}" in text})
        return parse(f"(float{list(given)} x) => (y) {{ {' '.join(lines)} y = Identity({stem}out) }}", 20, **constants)

    mixer = {"w": (CHANNELS, CHANNELS, 1, 1), "three": 3.0}
    model = add(_HEADS[0], mixer)
    for _ in range(blocks):
        shape = run(model, {"x": np.zeros(given, np.float32)})[0].shape
        if min(shape[2:]) < 6 or max(shape[2:]) > 24:
            shape = (*shape[:2], 12, 12)
            add("$out = Resize($in, , , $sizes)", {"sizes": _listed(*shape)})
        model = add(*_BLOCKS[rng.integers(len(_BLOCKS))](rng, shape))
    return add(_HEADS[rng.integers(len(_HEADS))], mixer), given
