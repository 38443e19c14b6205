"""Test graphs from ONNX's text syntax, and their answers straight from ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser

from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import to_proto
from quantkit.graph.session import ort


def parse(text, opset=17, **initializers):
    """A model of the graph. An initializer is an array, or the shape of seeded normal values."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.example": 1, "com.microsoft": 1]>'
    model, rng = onnx.parser.parse_model(f"{header} test {text}"), np.random.default_rng(0)
    for name, given in initializers.items():
        array = rng.normal(0, 0.3, given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def random_feed(model, seed=0, **sizes):
    """Normal values for each input. A free size is 2 unless `sizes` gives it."""
    rng, feed = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else sizes.get(dim.dim_param, 2) for dim in tensor.shape.dim]
        feed[value.name] = np.asarray(rng.normal(0, 2, shape), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feed


def runtime(model, optimize=False):
    """An ONNX Runtime session that owes nothing to quantkit's own."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feed):
    return runtime(model).run(None, feed)


def normalized(model, feed=None, tolerance=1e-4, **sizes):
    """The normal form, once it has proved valid and has given the original's outputs."""
    feed = feed or random_feed(model, **sizes)
    normal = to_proto(normalize(load(model), feed))
    onnx.checker.check_model(normal, full_check=True)
    for actual, expected in zip(run(normal, feed), run(model, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    return normal


def ops(model):
    """The op types in order, as one string."""
    return " ".join(node.op_type for node in model.graph.node)


def attributes(node):
    return {attr.name: onnx.helper.get_attribute_value(attr) for attr in node.attribute}


def arrays(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
