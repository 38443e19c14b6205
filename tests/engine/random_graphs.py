"""Seeded random QDQ graphs with exact arithmetic, which mix layers, tables, movement and float nodes freely."""

import numpy as np

from tests.engine.models import dyadic, integers, qdq_model, weights


class _Graph:
    """Every tensor has four axes, and its shape is kept without the batch."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.lines, self.constants = [], {}
        self.shapes = {"x": (self.pick(1, 3, 4), self.pick(1, 4, 6), self.pick(4, 5))}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, value):
        self.constants[f"c{len(self.constants)}"] = value
        return f"c{len(self.constants) - 1}"

    def op(self, op, *inputs):
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def quantized(self, x):
        return self.op(f"QDQ<{self.pick(3, 3, 4)}, {self.pick(128, 128, 100, -2)}>", x)

    def conv(self, x, c, h, w):
        group, k = self.pick(1, 1, c), self.pick(1, 3)
        outputs, stride = c if group > 1 else self.pick(c, 4, 6), self.pick(1, 1, 2)
        op = f"Conv<group={group}, pads={[k // 2] * 4}, strides={[stride] * 2}>"
        inputs = self.quantized(x), weights(outputs, c // group, k, k, seed=len(self.lines))
        if self.rng.random() < 0.3:
            inputs = inputs[0], dyadic(outputs, c // group, k, k) / 4
        return self.op(op, *inputs, dyadic(outputs)), (outputs, -(-h // stride), -(-w // stride))

    def activation(self, x, *shape):
        op, *bounds = self.pick(("Relu",), ("Abs",), ("Clip", np.float32(-1), np.float32(2.5)), ("Neg",))
        return self.op(op, x, *bounds), shape

    def scale(self, x, c, h, w):
        factors = dyadic(*self.pick((c, 1, 1), (c, 1, 1), (1,), (w,), (h, w)), seed=len(self.lines))
        return self.op(self.pick("Mul", "Add", "Sub"), self.quantized(x), factors), (c, h, w)

    def binary(self, x, *shape):
        other = self.pick(*(name for name, own in self.shapes.items() if own == shape))
        other = self.pick(other, other, self.op("GlobalMaxPool", other))
        operands = [self.quantized(x), self.quantized(other)][:: self.pick(1, -1)]
        return self.op(self.pick("Add", "Add", "Mul", "Max"), *operands), shape

    def concat(self, x, *shape):
        axis, other = self.pick(1, 1, 2, 3), self.pick(*(name for name, own in self.shapes.items() if own == shape))
        doubled = tuple(size * (1 + (index + 1 == axis)) for index, size in enumerate(shape))
        return self.op(f"Concat<axis={axis}>", x, other), doubled

    def transpose(self, x, *shape):
        order = self.pick((2, 3, 1), (3, 1, 2), (1, 3, 2), (2, 1, 3))
        return self.op(f"Transpose<perm={[0, *order]}>", x), tuple(shape[axis - 1] for axis in order)

    def reshape(self, x, c, h, w):
        shape = self.pick((h, c, w), (c * h, 1, w), (c, w, h), (1, c, h * w))
        return self.op("Reshape", x, integers(-1, *shape)), shape

    def slice(self, x, *shape):
        axis, (start, end, step) = self.pick(1, 1, 2, 3), self.pick((0, 99, 2), (-1, -99, -1), (-2, 99, 1))
        sliced = tuple(len(range(size)[start:end:step]) if i + 1 == axis else size for i, size in enumerate(shape))
        return self.op("Slice", x, *map(integers, (start, end, axis, step))), sliced

    def pad(self, x, c, h, w):
        mode, more = self.pick(("constant", 0), ("constant", 1), ("edge", 0))
        return self.op(f'Pad<mode="{mode}">', x, integers(0, more, 1, 0, 0, 0, 0, 2)), (c + more, h + 1, w + 2)

    def pool(self, x, c, h, w):
        op = "MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>"
        return self.op(op, x), (c, -(-h // 2), -(-w // 2))

    def resize(self, x, c, h, w):
        return self.op("Resize", x, "", np.float32([1, 1, 2, 1])), (c, 2 * h, w)

    def across_samples(self, x, *shape):
        return self.op("CumSum", self.quantized(x), np.int64(self.pick(0, 1))), shape


def random_graph(seed):
    """A model with the input `x`, whose batch is free, and up to three outputs."""
    graph = _Graph(seed)
    kinds = [graph.conv] * 4 + [graph.binary, graph.activation, graph.transpose] * 2
    kinds += [graph.scale, graph.concat, graph.reshape, graph.slice, graph.pad, graph.pool, graph.resize]
    for _ in range(12):
        x = graph.pick(*list(graph.shapes)[-2:], list(graph.shapes)[-1])
        y, shape = (graph.across_samples if graph.rng.random() < 0.03 else graph.pick(*kinds))(x, *graph.shapes[x])
        if np.prod(shape) < 3000 and shape[0] < 40:
            graph.shapes[graph.pick(y, graph.quantized(y))] = shape
    computed = list(graph.shapes)[1:]
    outputs = dict.fromkeys([graph.quantized(computed[-1]), graph.pick(*computed), computed[-1]][: graph.pick(1, 2, 3)])
    header = f"(float[N, {str(graph.shapes['x'])[1:-1]}] x) => ({', '.join(f'float[?, ?, ?, ?] {y}' for y in outputs)})"
    return qdq_model(header + "{\n" + "\n".join(graph.lines).replace(", , ", ', "", ') + "}", **graph.constants)
