"""Written in the plain way, each of these fails on the NPU, comes out wrong, or goes to the CPU."""

from typing import NamedTuple

import numpy as np

from tests.quantization.networks import images, network


class Trap(NamedTuple):
    """A network on 8 channels. Only if it `has_floats` may nodes stay float."""

    body: str
    activations: str
    constants: dict
    side: int = 8
    has_floats: bool = False

    @property
    def model(self):
        return network(self.body, inputs=f"float[N,8,{self.side},{self.side}] x", **self.constants)

    def samples(self, count):
        return images(count, shape=(8, self.side, self.side))


def between_layers(nodes, activations="uint8", side=8, has_floats=False, **constants):
    """The nodes make `d` of `c`."""
    return Trap(f"c = Conv(x, point) {nodes} y = Conv(d, point2)", activations, constants, side, has_floats)


def resized(mode, positions, scale, side=8, more="", has_floats=False):
    nodes = f'd = Resize<mode="{mode}", coordinate_transformation_mode="{positions}"{more}>(c, "", scales)'
    return between_layers(nodes, "uint8", side, has_floats, scales=np.array([1, 1, scale, scale], np.float32))


def pooled(op_type, kernel, stride, pads, more="", side=8):
    settings = f"kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads={pads}{more}"
    return between_layers(f"d = {op_type}<{settings}>(c)", side=side)


_DEAD = np.random.default_rng(0).normal(0, 0.3, (8, 8, 1, 1)) * np.geomspace(1, 1e-9, 8).reshape(8, 1, 1, 1)
_GELU = {"root": 2**0.5, "one": 1.0, "half": 0.5}
TRAPS = {
    "1x1 depthwise": between_layers("d = Conv<group=8>(c, single, b)", single=(8, 1, 1, 1)),
    "2x2 depthwise": between_layers("d = Conv<group=8, strides=[2,2]>(c, square)", side=17, square=(8, 1, 2, 2)),
    "depthwise with a stride and a dilation": between_layers(
        "d = Conv<group=8, strides=[2,2], dilations=[3,3], pads=[2,2,2,2]>(c, depth)"
    ),
    "16 bits with a stride and a dilation": Trap(
        "y = Conv<strides=[2,2], dilations=[2,2], pads=[2,2,2,2]>(x, full, b)", "uint16", {}
    ),
    "a window in the padding": between_layers("d = Conv<pads=[3,1,0,0]>(c, full, b)"),
    "dilated ConvTranspose": between_layers("d = ConvTranspose<dilations=[2,2], strides=[2,2]>(c, full)"),
    "outputs that no tap reaches": between_layers("d = ConvTranspose<strides=[2,2], output_padding=[1,0]>(c, full, b)"),
    "depthwise output_padding": between_layers(
        "d = ConvTranspose<group=8, strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(c, depth)"
    ),
    "dead channels": Trap("y = Conv(x, dead)", "uint16", {"dead": _DEAD}),
    "dead channels with a bias": Trap("y = Conv<group=8>(x, dead, b)", "uint8", {"dead": _DEAD[:, :1].repeat(2, 3)}),
    "SiLU on 10x10": Trap("c = Conv<pads=[1,1,1,1]>(x, point) s = Sigmoid(c) y = Mul(c, s)", "uint16", {}),
    "Clip before a Concat": Trap(
        "c = Conv(x, full) r = Clip(c, zero, half) d = Conv(x, full, b) y = Concat<axis=1>(r, d)",
        "uint16",
        {"half": 0.5},
    ),
    "Relu before a Concat": Trap(
        "c = Conv(x, full) r = Relu(c) d = Conv(x, full, b) y = Concat<axis=1>(r, d)", "uint8", {}
    ),
    "overhanging pool": pooled("AveragePool", 3, 2, [0] * 4, ", ceil_mode=1"),
    "padded pool without overlap": pooled("AveragePool", 3, 3, [1] * 4, ", count_include_pad=1"),
    "pool with uneven pads": pooled("AveragePool", 3, 2, [1, 0, 0, 0], side=16),
    "pool that counts its pads but not its overhang": pooled(
        "AveragePool", 5, 2, [2] * 4, ", ceil_mode=1, count_include_pad=1"
    ),
    "pool whose last window is dropped": pooled("MaxPool", 2, 2, [1] * 4, ", ceil_mode=1", side=15),
    "MaxPool larger than its map": between_layers("d = MaxPool<kernel_shape=[3,3], strides=[3,3]>(c)", "uint16", 2),
    "one channel from a single column": Trap(
        "c = Conv(x, row) y = Conv<pads=[1,1,1,1]>(c, single)", "uint8", {"row": (12, 8, 1, 8), "single": (1, 12, 3, 3)}
    ),
    "cubic Resize by a half": resized("cubic", "half_pixel", 0.5, has_floats=True),
    "Pad past a MaxPool's window": between_layers(
        "r = Relu(c) p = Pad(r, pads) d = MaxPool<kernel_shape=[2,2], strides=[3,3]>(p)",
        side=16,
        pads=[0, 0, 0, 3, 0, 0, 0, 1],
    ),
    "Pad of channels": Trap(
        "c = Conv(x, point) p = Pad(c, pads) y = Conv(p, more)",
        "uint8",
        {"pads": [0, 0, 1, 0, 0, 8, 0, -1], "more": (4, 16, 1, 1)},
        side=16,
    ),
    "Pad of edges": between_layers('d = Pad<mode="edge">(c, pads)', "uint16", pads=[0, 0, 1, 3, 0, 0, 3, 2]),
    "Resize that shifts": resized("nearest", "half_pixel", 4, more=', nearest_mode="floor"'),
    "Resize that repeats": resized("nearest", "asymmetric", 2),
    "nearest Resize by 1.5": resized("nearest", "half_pixel", 1.5),
    "linear Resize of 15 by 1.5": resized("linear", "half_pixel", 1.5, side=15),
    "linear Resize of 15 by 0.5": resized("linear", "asymmetric", 0.5, side=15),
    "cubic Resize of 15 by 1.5": resized("cubic", "half_pixel", 1.5, side=15, has_floats=True),
    "Gather of many rows": between_layers("d = Gather<axis=2>(c, picks)", picks=np.arange(40) * 3 % 8),
    "Gather between changes of layout": Trap(
        """c = Conv(x, point) m = GlobalAveragePool(c) f = Reshape(m, flat) g = Gather(f, picks)
        t = Transpose<perm=[0,2,3,1]>(g) n = LayerNormalization(t, b) r = Flatten(n) y = Gemm<transB=1>(r, dense)""",
        "uint16",
        {"flat": [-1], "picks": np.arange(8).reshape(1, 8, 1, 1)},
    ),
    "spelled Gelu": between_layers(
        "q = Div(c, root) e = Erf(q) a = Add(e, one) h = Mul(c, a) d = Mul(h, half)", **_GELU
    ),
    "spelled norm over channels": between_layers(
        """m = ReduceMean<axes=[1]>(c) e = Sub(c, m) q = Mul(e, e) v = ReduceMean<axes=[1]>(q) a = Add(v, tiny)
        s = Sqrt(a) d = Div(e, s)""",
        "uint16",
        tiny=0.1,
    ),
    "InstanceNormalization": between_layers("d = InstanceNormalization(c, b, b)", "uint16"),
    "Elu before float nodes": between_layers("e = Elu(c) d = Sin(e)", has_floats=True),
    "decoding tail": Trap(
        "c = Conv(x, point) s = Sigmoid(c) t = Tanh(c) d = Sub(s, t) f = Mul(d, six) y = Concat<axis=1>(f, s)",
        "uint8",
        {},
        has_floats=True,
    ),
}
