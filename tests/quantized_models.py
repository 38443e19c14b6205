"""Takes a float model through quantization, and holds the result to the float model's answers."""

import numpy as np
import onnx

import quantkit
from tests.graph.support import run, runtime


def sqnr_db(expected, actual):
    """Signal over noise for lists of arrays of equal shapes and types."""
    assert [(array.shape, array.dtype) for array in actual] == [(array.shape, array.dtype) for array in expected]
    signal, found = (np.concatenate([a.ravel() for a in arrays]).astype(np.float64) for arrays in (expected, actual))
    return 10 * np.log10((np.square(signal).sum() + 1e-20) / (np.square(signal - found).sum() + 1e-30))


def assert_close(expected, actual, least_db, what):
    """Each output, over all the samples, is within `least_db` of what was expected."""
    for index in range(len(expected[0])):
        found = sqnr_db([outputs[index] for outputs in expected], [outputs[index] for outputs in actual])
        assert found >= least_db, f"output {index} {what}: {found:.1f} dB"


def quantized(model, feeds, target, least_db=25, reference=None, **options):
    """The result of quantizing, once its model is valid and is close to `reference`, or else to the float model.

    It runs in ONNX Runtime and the engine on the feeds that calibrated it, so no error comes from unseen ranges.
    """
    result = quantkit.quantize(model, feeds, target=target, **options)
    proto, reference = result.model, reference or model
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.graph.input, proto.graph.output) == (reference.graph.input, reference.graph.output)
    feeds = feeds[:4]
    expected = [run(reference, feed) for feed in feeds]
    # Only the portable target promises that ONNX Runtime's integer kernels are right on every CPU.
    session, engine = runtime(proto, optimize=target == "portable"), quantkit.Engine(proto, threads=1)
    assert_close(expected, [session.run(None, feed) for feed in feeds], least_db, "in ONNX Runtime")
    assert_close(expected, [engine.run(None, feed) for feed in feeds], least_db, "in the engine")
    return result


def integer_layers(proto):
    """How many convolutions and matrix products read both their input and their weights from 8 bits."""
    dequantized = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    layers = [node for node in proto.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    return sum(set(node.input[:2]) <= dequantized for node in layers)
