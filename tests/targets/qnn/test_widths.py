"""Which tensors get 16 bits, what the file looks like, and what is said about it."""

from functools import cache

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import BudgetError, OptionError
from tests.graph.support import arrays
from tests.quantization.networks import classifier, error_db, images, network, outputs_of
from tests.quantized_models import sqnr_db
from tests.targets.qnn.simulator import widths

pytestmark = pytest.mark.usefixtures("without_trial")
DEPTH = 12


def chain(*weak, common=60):
    """Each `weak` tensor carries a large common term that the next layer takes out, so 8 bits are too few for it."""
    weights = np.linalg.qr(np.random.default_rng(0).normal(size=(DEPTH, 8, 8)))[0]
    biases = np.zeros((DEPTH, 8))
    for index in weak:
        weights[index + 1] -= weights[index + 1].mean(axis=1, keepdims=True)
        biases[index] = common
    names = ["x", *(f"t{index}" for index in range(DEPTH - 1)), "y"]
    body = " ".join(f"{names[i + 1]} = Conv({names[i]}, w{i}_, c{i}_)" for i in range(DEPTH))
    constants = {f"w{i}_": w.reshape(8, 8, 1, 1) for i, w in enumerate(weights)}
    return network(body, **constants, **{f"c{i}_": bias for i, bias in enumerate(biases)})


def for_npu(model, data=None, **options):
    return quantkit.quantize(model, images(32) if data is None else data, target="qnn", effort="fast", **options)


def wide(result):
    """The float model's own tensors that have 16 bits."""
    return {name for name, bits in widths(result.model).items() if bits == 16 and "_" not in name}


@cache
def mixed_chain(weak):
    """The chain under a budget that 8 bits would meet but for its weak tensor."""
    return for_npu(chain(weak), min_sqnr=24)


@pytest.mark.parametrize("weak", [4, 7])
def test_the_tensor_that_does_the_harm_is_the_first_to_get_16_bits(weak):
    model = chain(weak)
    mixed, narrow = mixed_chain(weak), for_npu(model, activations="uint8", min_sqnr=-99)
    assert wide(mixed) == {f"t{weak}"} and wide(narrow) == set()
    assert error_db(model, mixed.model) > error_db(model, narrow.model) + 6
    assert mixed.summary.tensor_bits == widths(mixed.model)


def test_unasked_16_bits_go_only_where_they_pay():
    assert wide(for_npu(chain(2, 7))) >= {"t2", "t7"}
    assert set(widths(for_npu(network("y = Conv(x, point)")).model).values()) == {8}


def test_every_op_has_one_width_and_a_bias_in_steps_of_its_input():
    proto = mixed_chain(4).model
    onnx.checker.check_model(proto, full_check=True)
    constants, made_by = arrays(proto), {node.output[0]: node for node in proto.graph.node}
    read_by = {node.input[0]: node for node in proto.graph.node}
    types = []
    for conv in (node for node in proto.graph.node if node.op_type == "Conv"):
        x, weights, bias = (made_by[name] for name in conv.input)
        types.append(constants[x.input[2]].dtype)
        assert constants[read_by[conv.output[0]].input[2]].dtype == types[-1]
        product = constants[x.input[1]] * constants[weights.input[1]]
        np.testing.assert_allclose(constants[bias.input[1]], product, rtol=1e-6)
    assert [index for index, dtype in enumerate(types) if dtype == np.uint16] == [4, 5]


def test_the_engine_computes_a_mixed_file():
    proto, (x,) = mixed_chain(4).model, images(1)
    assert sqnr_db(outputs_of(proto, [x]), quantkit.Engine(proto, threads=1).run(None, {"x": x})) > 38


def test_a_budget_widens_tensors_and_leaves_no_layer_in_float():
    model = chain(4)
    least, most = (result.summary.sqnr_db for result in (mixed_chain(4), for_npu(model, activations="uint16")))
    result = for_npu(model, min_sqnr=least + 3)
    assert {"t4"} < wide(result) and 8 in widths(result.model).values() and result.summary.float_nodes == ()
    assert error_db(model, result.model, images(32, seed=9)) > least + 2
    with pytest.raises(BudgetError, match="No choice of upgrades"):
        for_npu(model, min_sqnr=most + 10)


def test_uint16_is_for_every_tensor():
    assert set(widths(for_npu(classifier(), activations="uint16").model).values()) == {16}


def test_shapes_are_fixed_from_the_samples_or_as_given():
    model = network("c = Conv(x, point) s = Shape(c) y = Reshape(c, s)", inputs="float[N,8,H,W] x")
    table = quantkit.calibrate(model, images(8))
    given = quantkit.quantize(model, calibration=table, target="qnn", shape=["2,8,5,6"])
    for result, shape in ((for_npu(model), [1, 8, 8, 8]), (given, [2, 8, 5, 6])):
        graph = result.model.graph
        assert [[d.dim_value for d in x.type.tensor_type.shape.dim] for x in (*graph.input, *graph.output)] == [
            shape
        ] * 2
        assert "Shape" not in {node.op_type for node in (*graph.node, *result.summary.float_nodes)}


def test_the_summary_gives_the_widths_and_the_tail_but_no_speed():
    summary = mixed_chain(4).summary
    assert "3 of 15 activation tensors" in str(summary) and "'t4'" in str(summary)
    assert summary.speedup is None and "Speed" not in str(summary)
    tail = for_npu(network("c = Conv(x, point) e = Exp(c) s = Sigmoid(c) y = Concat<axis=1>(e, s)")).summary
    assert {node.op_type for node in tail.float_nodes} == {"Concat", "Exp", "Sigmoid"}
    assert "1 Exp, 1 Sigmoid, 1 Concat: after the last integer layer" in str(tail)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "qnn", "activations": "int8"}, "uint8 and uint16"),
        ({"target": "qnn", "weights_only": True}, "--weights-only"),
        ({"activations": "uint16"}, "Only the targets qnn"),
        ({"target": "acl", "activations": "uint16"}, "Only the targets qnn"),
    ],
)
def test_what_a_target_lacks_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        quantkit.quantize(classifier(), images(4), **options)
