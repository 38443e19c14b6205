"""The reader's model of an operator computes what LiteRT does."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from quantkit.errors import ModelError
from quantkit.graph.load import is_quantized, load
from quantkit.graph.tflite.network import SAME, VALID, Operator, Quantization, Tensor
from quantkit.numerics.affine import Affine
from tests.graph.tflite.files import as_read, constant, edit, in_litert, write

RANDOM = np.random.default_rng(0)
SHAPE = 2, 6, 5, 8
X, Y = RANDOM.normal(0, 2, (2, *SHAPE)).astype(np.float32)
WHOLE, DIVISORS = np.int32(X * 5), np.int32([3, -4, 5, 7, -2, 9, 1, 6])
CORNERS = RANDOM.uniform(0, 4, (30, 2))
BOXES, SCORES = np.hstack([CORNERS, CORNERS + 3]).astype(np.float32), X.ravel()[:30]
ROWS = RANDOM.integers(0, 5, (2, 3), np.int32)
BOOL, INT = (SHAPE, "bool"), (SHAPE, "int32")
KEEP = {"keepDims": True}
# The inputs (arrays are fed, and others are constants), the outputs (float unless stated) and the options.
CASES = {
    **{kind: ([X.round(), Y[0, 0].round()], [BOOL]) for kind in ("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL")},
    **{kind: ([WHOLE, 2], [BOOL]) for kind in ("LESS_EQUAL", "GREATER")},
    **{kind: ([X > 0, Y > 0], [BOOL]) for kind in ("LOGICAL_AND", "LOGICAL_OR")},
    **{f"{kind} of floats": ([X, Y], [SHAPE]) for kind in ("FLOOR_DIV", "FLOOR_MOD", "ADD_N", "SQUARED_DIFFERENCE")},
    **{f"{kind} of integers": ([WHOLE, DIVISORS], [INT]) for kind in ("FLOOR_DIV", "FLOOR_MOD", "MUL", "MAXIMUM")},
    **{kind: ([X], [SHAPE]) for kind in ("SIGN", "SQUARE", "GELU", "L2_NORMALIZATION")},
    "LOGICAL_NOT": ([X > 0], [BOOL]),
    "SELECT": ([np.array([True, False]), X, Y], [SHAPE]),
    "SELECT_V2": ([X[0, 0] > 0, X, 1.5], [SHAPE]),
    "CAST": ([X > 0], [SHAPE]),
    "RSQRT": ([np.abs(X)], [SHAPE]),
    "ARG_MIN": ([X, 2], [((2, 6, 8), "int32")], {"outputType": schema.TensorType.INT32}),
    "REDUCE_PROD": ([X, [1]], [(2, 5, 8)]),
    "REDUCE_ANY": ([X > 2, [3]], [((2, 6, 5, 1), "bool")], KEEP),
    "REDUCE_ALL": ([X < 2, [-1, 3]], [((2, 6, 5), "bool")]),
    "CUMSUM": ([WHOLE, 2], [INT], {"exclusive": True, "reverse": True}),
    "LOCAL_RESPONSE_NORMALIZATION": ([X], [SHAPE], {"radius": 2, "bias": 1.5, "alpha": 0.1, "beta": 0.75}),
    "REVERSE_V2": ([X, [-1]], [SHAPE]),
    "BROADCAST_TO": ([X[0, 0], list(SHAPE)], [SHAPE]),
    "TILE": ([X, [1, 2, 1, 3]], [(2, 12, 5, 24)]),
    "STRIDED_SLICE with an ellipsis and a new axis": (
        [X, [-1, 0, 0, 1], [0, 0, 0, 7], [1, 1, 1, 2]],
        [(6, 5, 1, 3)],
        {"shrinkAxisMask": 0b0001, "ellipsisMask": 0b0010, "newAxisMask": 0b0100},
    ),
    "TOPK_V2": ([X, 3], [(2, 6, 5, 3), ((2, 6, 5, 3), "int32")]),
    "GATHER by a matrix": ([X[0], ROWS], [(6, 2, 3, 8)], {"axis": 1}),
    "GATHER by a scalar": ([X, 4], [(2, 6, 8)], {"axis": -2}),
    "GATHER in batches": ([X, ROWS], [(2, 6, 3, 8)], {"axis": 2, "batchDims": 1}),
    "GATHER_ND": ([X[0], ROWS], [(2,)]),
    "SCATTER_ND": ([np.int32([[4], [1], [4]]), X[0, :3], [6, 5, 8]], [(6, 5, 8)]),
    "NON_MAX_SUPPRESSION_V4": ([BOXES, SCORES, 12, 0.3, 0.0], [((12,), "int32"), ((), "int32")]),
    "NON_MAX_SUPPRESSION_V5": ([BOXES, SCORES, 3, 0.3, -1.0, 0.0], [((3,), "int32"), (3,), ((), "int32")]),
    "BATCH_MATMUL": ([X, Y], [(2, 6, 5, 5)], {"adjY": True}),
    "FULLY_CONNECTED by a computed matrix": ([X, Y[0, 0]], [(2, 6, 5, 5)], {"keepNumDims": True}),
}


def one_operator(path, kind, operands, results, options=None):
    """The file, and the arrays to feed it."""
    inputs = [
        Tensor(f"x{at}", x.shape, x.dtype.name) if isinstance(x, np.ndarray) else constant(x)
        for at, x in enumerate(operands)
    ]
    typed = [result if result and isinstance(result[-1], str) else (result, "float32") for result in results]
    operator = Operator(kind, inputs, [Tensor(f"y{at}", *result) for at, result in enumerate(typed)], options or {})
    fed = [x for x in operands if isinstance(x, np.ndarray)]
    return write(path, [tensor for tensor in inputs if tensor.data is None], [operator]), *fed


@pytest.mark.parametrize("case", CASES)
def test_an_operator_is_read_as_litert_computes_it(case, tmp_path):
    call = one_operator(tmp_path / "m.tflite", case.split()[0], *CASES[case])
    for actual, expected in zip(as_read(*call), in_litert(*call), strict=True):
        assert expected.ndim == 0 or len(np.unique(expected)) > 1
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def int8_weights(*shape):
    scales = RANDOM.uniform(1e-3, 4e-3, shape[0]).astype(np.float32)
    return constant(RANDOM.integers(-127, 128, shape, np.int8), Quantization(scales, np.zeros(shape[0], np.int64)))


WINDOW = {"padding": SAME, "strideH": 1, "strideW": 1}
LAYERS = {
    "FULLY_CONNECTED": (int8_weights(16, 8), {"keepNumDims": True, "asymmetricQuantizeInputs": True}),
    "CONV_2D": (int8_weights(16, 3, 3, 8), WINDOW),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dequantized", [False, True])
def test_int8_weights_round_a_float_input_unless_they_are_dequantized_first(kind, dequantized, tmp_path):
    (weights, options), x, y = LAYERS[kind], Tensor("x", SHAPE, "float32"), Tensor("y", (2, 6, 5, 16), "float32")
    real = Tensor("real", weights.shape, "float32")
    layer = Operator(kind, [x, real if dequantized else weights, constant(np.ones(16))], [y], options)
    path = write(tmp_path / "m.tflite", [x], [Operator("DEQUANTIZE", [weights], [real])] * dequantized + [layer])
    (actual,), (expected,) = as_read(path, X), in_litert(path, X)
    assert np.median(np.abs(actual - expected)) < 1e-5


def test_an_int16_layer_with_its_int64_bias(tmp_path):
    weights, _ = LAYERS["CONV_2D"]
    x = Tensor("x", SHAPE, "int16", Quantization.of(Affine(2**-12, 0, "int16")))
    y = Tensor("y", (2, 6, 5, 16), "int16", Quantization.of(Affine(2**-10, 0, "int16")))
    units = Quantization(weights.quantization.scale * 2**-12, weights.quantization.zero_point)
    bias = Tensor("bias", (16,), "int64", units, RANDOM.integers(-(10**7), 10**7, 16))
    call = (
        write(tmp_path / "m.tflite", [x], [Operator("CONV_2D", [x, weights, bias], [y], WINDOW)]),
        x.affine.quantize(X),
    )
    (actual,), (expected,) = as_read(*call), in_litert(*call)
    assert np.abs(actual.astype(int) - expected).max() <= 1 < np.ptp(expected.astype(int)) // 1000


def indices(numbers):
    return schema.Int32VectorT(values=np.int32(numbers))


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_float16_weights_are_float_constants(block, tmp_path):
    present = RANDOM.random((16, 8 // block)) < 0.4
    weights = RANDOM.normal(0, 1, (*present.shape, block)).astype(np.float16)
    x, y = Tensor("x", SHAPE, "float32"), Tensor("y", (60, 16), "float32")
    packed = constant(weights[present], name="packed")
    dense, real = Tensor("dense", (16, 8), "float16"), Tensor("real", (16, 8), "float32")
    unpacking = [Operator("DENSIFY", [packed], [dense]), Operator("DEQUANTIZE", [dense], [real])]

    def make_sparse(_, tensors):
        columns = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
        columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
        columns.arraySegments = indices([0, *present.sum(axis=1).cumsum()])
        columns.arrayIndices = indices(present.nonzero()[1])
        levels = [schema.DimensionMetadataT(denseSize=16), columns, schema.DimensionMetadataT(denseSize=block)]
        blocked = schema.SparsityParametersT([0, 1, 2], [1], levels)
        tensors["packed"].shape = [16, 8]
        tensors["packed"].sparsity = blocked if block > 1 else schema.SparsityParametersT([0, 1], None, levels[:2])

    path = write(tmp_path / "m.tflite", [x], [*unpacking, Operator("FULLY_CONNECTED", [x, real, None], [y])])
    expected = X.reshape(60, 8) @ (weights * present[..., None]).reshape(16, 8).T
    edit(path, make_sparse)
    for run in (as_read, in_litert):
        np.testing.assert_allclose(run(path, X)[0], expected, atol=1e-4)
    assert not is_quantized(load(path))


def test_mediapipes_transposed_convolution(tmp_path):
    weights, bias = constant(RANDOM.normal(0, 1, (3, 3, 2, 8))), constant(RANDOM.normal(0, 1, 3))
    x, y = Tensor("x", SHAPE, "float32"), Tensor("y", (2, 18, 10, 3), "float32")

    def make_custom(model, _):
        model.operatorCodes[0] = schema.OperatorCodeT(
            32, "Convolution2DTransposeBias", 1, schema.BuiltinOperator.CUSTOM
        )
        model.subgraphs[0].operators[0].customOptions = np.int32([1, 2, 3]).view(np.uint8)

    path = edit(write(tmp_path / "m.tflite", [x], [Operator("TANH", [x, weights, bias], [y])]), make_custom)
    np.testing.assert_allclose(as_read(path, X)[0], in_litert(path, X)[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_a_convolution_of_interleaved_batches_is_one_dilated_layer(kind, tmp_path):
    x, y = Tensor("x", SHAPE, "float32"), Tensor("y", SHAPE, "float32")
    spread, result = Tensor("spread", (12, 5, 4, 8), "float32"), Tensor("result", (12, 3, 2, 8), "float32")
    weights = constant(RANDOM.normal(0, 1, (8 if kind == "CONV_2D" else 1, 3, 3, 8)))
    options = (
        WINDOW | {"padding": VALID, "fusedActivationFunction": 1} | ({"depthMultiplier": 1} if "DEPTH" in kind else {})
    )
    steps = [
        Operator("SPACE_TO_BATCH_ND", [x, constant([2, 3]), constant([[2, 2], [3, 4]])], [spread]),
        Operator(kind, [spread, weights, constant(np.ones(8))], [result], options),
        Operator("BATCH_TO_SPACE_ND", [result, constant([2, 3]), constant([[0, 0], [0, 1]])], [y]),
    ]
    path = write(tmp_path / "m.tflite", [x], steps)
    np.testing.assert_allclose(as_read(path, X)[0], in_litert(path, X)[0], atol=1e-4)
    assert [node.op_type for node in load(path).graph] == ["Transpose", "Conv", "Relu", "Transpose"]


def test_errors_give_the_true_cause(tmp_path):
    def make_int4(_, tensors):
        tensors["x0"].type = schema.TensorType.INT4

    with pytest.raises(ModelError, match="'x0' is int4"):
        load(edit(one_operator(tmp_path / "m.tflite", "TANH", [X], [SHAPE])[0], make_int4))
    with pytest.raises(ModelError, match=r"operator TRANSPOSE, .* 'x1' is computed at run time"):
        load(one_operator(tmp_path / "m.tflite", "TRANSPOSE", [X, np.int32([0, 1, 2, 3])], [SHAPE])[0])
