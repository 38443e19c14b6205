"""Seeded chains of windows, resizes, pads and selections, with the odd settings that an NPU's fast paths overlook."""

import numpy as np

from tests.graph.support import parse, run

CHANNELS = 8


def _convolution(rng, sizes):
    group, kernel = rng.choice([1, 2, CHANNELS, CHANNELS]), rng.integers(1, 5, 2)
    settings = {"group": group, "strides": rng.integers(1, 4, 2), "dilations": rng.choice([1, 1, 2, 3], 2)}
    weights = _weights(rng, CHANNELS, CHANNELS // group, *kernel)
    return "Conv", settings | {"pads": rng.integers(0, 4, 4)}, [weights]


def _transposed_convolution(rng, sizes):
    group, kernel, strides = rng.choice([1, 1, CHANNELS]), rng.integers(2, 5, 2), rng.integers(1, 3, 2)
    settings = {"group": group, "strides": strides, "dilations": [rng.choice([1, 1, 2])] * 2}
    settings |= {"output_padding": rng.integers(0, strides), "pads": rng.integers(0, np.tile(kernel, 2) // 2 + 1)}
    return "ConvTranspose", settings, [_weights(rng, CHANNELS, CHANNELS // group, *kernel)]


def _pool(rng, sizes):
    kernel, op_type = rng.integers(2, 4), rng.choice(["AveragePool", "AveragePool", "MaxPool"])
    settings = {"kernel_shape": [kernel] * 2, "strides": [rng.integers(1, 4)] * 2, "ceil_mode": rng.integers(2)}
    counted = {"count_include_pad": rng.integers(2)} if op_type == "AveragePool" else {}
    return op_type, settings | counted | {"pads": rng.integers(0, 2, 4)}, []


def _resize(rng, sizes):
    positions = rng.choice(["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"])
    settings = {"mode": f'"{rng.choice(["linear", "nearest"])}"', "coordinate_transformation_mode": f'"{positions}"'}
    return "Resize", settings, [None, np.array([1, 1, *rng.choice([0.5, 0.75, 1.5, 2, 3], 2)], np.float32)]


def _pad(rng, sizes):
    mode, amounts = rng.choice(["constant", "constant", "edge", "reflect"]), np.zeros((2, 4), np.int64)
    amounts[:, 2:] = rng.integers(0, min(4, *sizes), (2, 2))
    return "Pad", {"mode": f'"{mode}"'}, [amounts.ravel()]


def _gather(rng, sizes):
    axis = rng.integers(2)
    return "Gather", {"axis": 2 + axis}, [rng.integers(0, sizes[axis], rng.integers(8, 40))]


def _activation(rng, sizes):
    return rng.choice(["Gelu", "HardSwish", "LeakyRelu", "Relu", "Tanh"]), {}, []


def _weights(rng, *shape):
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)


_BLOCKS = (_convolution, _convolution, _transposed_convolution, _pool, _pool, _resize, _pad, _gather, _activation)


def random_graph(seed, blocks=4):
    """A model and the shape of one sample. Maps stay between 8 and 48 pixels a side before each block."""
    rng = np.random.default_rng(seed)
    shape, lines, constants = (CHANNELS, *rng.integers(12, 20, 2).tolist()), [], {}

    def add(op_type, settings, operands):
        names = ['""' if array is None else f"k{len(lines)}_{at}" for at, array in enumerate(operands)]
        constants.update({name: array for name, array in zip(names, operands, strict=True) if array is not None})
        stated = ", ".join(f"{key}={np.asarray(entry).tolist()}" for key, entry in settings.items())
        source = f"t{len(lines) - 1}" if lines else "x"
        lines.append(f"t{len(lines)} = {op_type}{f'<{stated}>' * bool(stated)}({', '.join([source, *names])})")
        text = f"(float{[1, *shape]} x) => (float[1,?,?,?] t{len(lines) - 1}) {{ {' '.join(lines)} }}"
        return parse(text, 20, **constants)

    model = add("Conv", {}, [_weights(rng, CHANNELS, CHANNELS, 1, 1)])
    for _ in range(blocks):
        sizes = run(model, {"x": np.zeros((1, *shape), np.float32)})[0].shape[2:]
        if min(sizes) < 8 or max(sizes) > 48:
            model = add("Resize", {}, [None, None, np.array([1, CHANNELS, *(sizes := (16, 16))])])
        op_type, settings, operands = _BLOCKS[rng.integers(len(_BLOCKS))](rng, sizes)
        if op_type == "Conv":
            # A dilated window must fit the map.
            settings["pads"][2:] += np.maximum(10 - np.array(sizes), 0)
        model = add(op_type, settings, operands)
    return add("Conv", {}, [_weights(rng, 4, CHANNELS, 1, 1)]), shape
