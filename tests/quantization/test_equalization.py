"""Rescaling channels keeps the float function, and lets channels of very unequal range share a scale."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import quantkit
from quantkit.graph.rescaling import read_factors
from tests.graph.support import arrays
from tests.quantization.networks import error_db, images, network, outputs_of, quantizers, with_outputs
from tests.quantized_models import sqnr_db

SIZES = np.geomspace(0.01, 4, 8)
POINT = np.random.default_rng(1).normal(0, 0.4, (3, 8, 8, 1, 1))
# Each leads from `c`, whose channels have SIZES, to `t`, and says what sizes the channels of `t` have.
BLOCKS = {
    "relu": ("t = Relu(c)", SIZES),
    "relu6": ("t = Clip(c, zero, six)", SIZES),
    "hard-swish": ("t = HardSwish(c)", SIZES),
    "silu": ("s = Sigmoid(c) t = Mul(c, s)", SIZES),
    "leaky": ("t = LeakyRelu<alpha=0.2>(c)", SIZES),
    "depthwise": ("r = Clip(c, zero, six) d = Conv<group=8>(r, depth) t = Clip(d, zero, six)", SIZES),
    "residual": ("d = Conv(x, uneven2) a = Add(c, d) t = Relu(a)", SIZES),
    "two clips": ("r = Clip(c, zero, six) d = Conv(x, uneven2) a = Add(r, d) t = Clip(a, zero, six)", SIZES),
    "concat": ("r = Clip(c, zero, six) d = Conv(x, uneven2) t = Concat<axis=1>(r, d)", np.tile(SIZES, 2)),
    "pools": ("m = MaxPool<kernel_shape=[2,2]>(c) t = AveragePool<kernel_shape=[2,2]>(m)", SIZES),
    "shuffle": (
        "r = Relu(c) u = Reshape(r, apart) v = Transpose<perm=[0,2,1,3,4]>(u) t = Reshape(v, together)",
        SIZES.reshape(2, 4).T.ravel(),
    ),
    "squeeze-excite": (
        "r = Relu(c) m = GlobalAveragePool(r) e = Conv(m, excite) g = HardSigmoid(e) t = Mul(r, g)",
        SIZES,
    ),
}


def uneven_network(block):
    """The last layer undoes the sizes, so that the smallest channel matters as much as the largest."""
    body, sizes = BLOCKS[block]
    return network(
        f"c = Conv(x, uneven) {body} y = Conv(t, evening)",
        uneven=POINT[0] * SIZES.reshape(-1, 1, 1, 1),
        uneven2=POINT[1] * SIZES.reshape(-1, 1, 1, 1),
        excite=POINT[2] / SIZES.reshape(-1, 1, 1),
        evening=np.random.default_rng(2).normal(0, 0.4, (8, len(sizes), 1, 1)) / sizes.reshape(-1, 1, 1),
        apart=np.array([-1, 2, 4, 8, 8]),
        together=np.array([-1, 8, 8, 8]),
    )


def unrounded(proto, plan):
    """The file with its rescaled float weights, and with quantizers that only saturate."""
    constants, nodes = arrays(proto), {node.name: node for node in proto.graph.node}

    def constant(value):
        proto.graph.initializer.append(numpy_helper.from_array(np.float32(value), f"k{len(proto.graph.initializer)}"))
        return proto.graph.initializer[-1].name

    for layer in plan.placement.layers:
        weights, bias = plan.rescaled(layer)
        nodes[layer.name].input[1:] = [constant(layer.as_stored(weights)), constant(bias)]
    for node in proto.graph.node:
        if node.op_type == "QuantizeLinear":
            scale, zero = (constants[name] for name in node.input[1:])
            ends = (constant(scale * (end - int(zero))) for end in (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max))
            node.CopyFrom(helper.make_node("Clip", [node.input[0], *ends], node.output))
        elif node.op_type == "DequantizeLinear" and node.input[0] not in constants:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    del proto.graph.value_info[:]
    return proto


@pytest.mark.parametrize("options", [{}, {"target": "acl", "symmetric_activations": True}], ids=["portable", "acl"])
@pytest.mark.parametrize("block", BLOCKS)
def test_without_rounding_the_function_is_unchanged(block, options, change_effort, plans):
    change_effort(trims_flat_ends=False, fits=False, upgrades=())
    model, data = uneven_network(block), images(8)
    proto = quantkit.quantize(model, data, min_sqnr=-99, **options).model
    assert error_db(model, unrounded(proto, plans[-1]), data) > 60


# One factor cannot make two quantizers each saturate at their own Clip's bound, so "two clips" is left as it is.
@pytest.mark.parametrize("block", [block for block in BLOCKS if block != "two clips"])
def test_channels_of_very_unequal_range_are_rescued(block, change_effort):
    model, found, per_channel = uneven_network(block), [], block not in ("relu", "depthwise", "silu")
    for steps in ({}, {"equalizing_rounds": 0}):
        change_effort(upgrades=(), **steps)
        found.append(error_db(model, quantkit.quantize(model, images(16), per_channel=per_channel, min_sqnr=-99).model))
    assert found[0] > max(25, found[1] + 10)


@pytest.mark.parametrize("block", ["relu", "hard-swish", "silu", "concat"])
def test_the_recorded_factors_turn_inner_tensors_back_into_the_float_ones(block):
    model = uneven_network(block)
    proto = quantkit.quantize(model, images(16)).model
    factors = read_factors({entry.key: entry.value for entry in proto.metadata_props})
    expected, actual = (outputs_of(with_outputs(side, ["c", "t"]), images(4)) for side in (model, proto))
    for name, wanted, found in zip(["c", "t"], expected, actual, strict=True):
        restored = found / factors[name].reshape(-1, 1, 1)
        assert sqnr_db([wanted[:, 0]], [restored[:, 0]]) > 20
        assert sqnr_db([wanted], [restored]) > 25


@pytest.mark.parametrize("target", ["portable", "acl"])
@pytest.mark.parametrize("axis", [1, 2])
def test_boxes_and_scores_in_one_output_each_keep_their_precision(axis, target):
    body = f"""f = Conv(x, point) r = Relu(f) boxes = Conv(r, large) s = Conv(r, point2) scores = Sigmoid(s)
               y = Concat<axis={axis}>(boxes, scores)"""
    model = network(body, large=300 * POINT[0])
    proto = quantkit.quantize(model, images(16), target=target).model
    onnx.checker.check_model(proto, full_check=True)
    expected, actual = (np.split(outputs_of(side, images(8))[0], 2, axis) for side in (model, proto))
    assert all(sqnr_db([wanted], [found]) > 30 for wanted, found in zip(expected, actual, strict=True))
    assert not {"scores", "y"} & quantizers(proto).keys()
