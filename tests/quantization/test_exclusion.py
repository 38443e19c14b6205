"""What users leave in float stays float, in the file and in ONNX Runtime."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import OptionError
from tests.quantization.networks import classifier, error_db, float_kernels, images, network, quantizers, stored

LAYERS = {"stem", "expand", "depthwise", "project", "grouped", "head"}


def excluding(model, **options):
    """The layers that were left float. ONNX Runtime must run as many in float, and the summary must say why."""
    result = quantkit.quantize(model, images(8), **options)
    layers = [node for node in result.summary.float_nodes if node.has_weights]
    assert all("excluded" in node.reason and node.name not in stored(result.model, 1) for node in layers)
    if "target" not in options:
        assert len(float_kernels(result.model)) == len(layers)
    assert error_db(model, result.model, optimize="target" not in options) > 30
    return {node.name for node in layers}


@pytest.mark.parametrize("name", sorted(LAYERS))
def test_a_layer_by_name(name):
    assert excluding(classifier(), exclude=[name]) == {name}


def test_a_grouped_layer_that_acl_would_have_split():
    assert excluding(classifier(), exclude=["grouped"], target="acl") == {"grouped"}


@pytest.mark.parametrize(("ops", "layers"), [(["Gemm"], {"head"}), (["Conv"], LAYERS - {"head"}), (["LSTM"], ())])
def test_layers_by_type(ops, layers):
    assert excluding(classifier(), exclude_ops=ops) == set(layers)


@pytest.mark.parametrize("op", ["Relu", "Clip", "HardSwish", "Add", "MaxPool", "GlobalAveragePool"])
def test_another_op_stays_as_it_is_and_takes_no_layer_with_it(op):
    model = classifier()
    result = quantkit.quantize(model, images(8), exclude_ops=[op])
    names = {node.name for node in model.graph.node if node.op_type == op}
    assert {node.name for node in result.summary.float_nodes if "excluded" in node.reason} == names
    assert {node.name for node in result.model.graph.node if node.op_type == op} >= names
    assert float_kernels(result.model) == []
    assert error_db(model, result.model, optimize=True) > 30


def folding_network():
    body = """[first] c = Conv(x, point)   [padding] p = Pad(c, pads)   [padded] d = Conv(p, full)
              [scaled] e = Conv(d, point2) [norm] n = BatchNormalization(e, ones, b, b, ones)
              [mean] v = ReduceMean<axes=[2,3], keepdims=0>(n)
              [turn] w = Transpose(dense)  [product] m = MatMul(v, w)   [offset] y = Add(m, b10)"""
    return network(body, "float[N,10] y", pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]), ones=np.ones(8))


@pytest.mark.parametrize(
    ("name", "layer"), [("padding", "padded"), ("norm", "scaled"), ("product", "product"), ("offset", "product")]
)
def test_a_node_that_was_folded_away_excludes_the_layer_that_took_it_in(name, layer):
    assert excluding(folding_network(), exclude=[name]) == {layer}


def test_a_type_that_was_respelled():
    assert excluding(folding_network(), exclude_ops=["MatMul"]) == {"product"}
    assert excluding(folding_network(), exclude_ops=["ReduceMean"]) == set()


def test_a_type_that_was_folded_away_excludes_no_layer():
    assert excluding(folding_network(), exclude_ops=["Transpose", "Add"]) == set()


def test_nothing_is_rounded_between_two_excluded_layers():
    model = network("a = Conv(x, point) [one] c = Conv(a, full) r = Relu(c) [two] d = Conv(r, full) y = Conv(d, point)")
    assert len(quantizers(quantkit.quantize(model, images(8), exclude=["one", "two"]).model)) == 4


@pytest.mark.parametrize(("options", "meant"), [({"exclude": ["stme"]}, "stem"), ({"exclude_ops": ["conv"]}, "Conv")])
def test_a_misspelt_name_gets_a_suggestion(options, meant):
    with pytest.raises(OptionError, match=f"Did you mean '{meant}'"):
        quantkit.quantize(classifier(), images(1), **options)
