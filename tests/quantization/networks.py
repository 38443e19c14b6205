"""Small float networks, samples for them, and readers of quantized files that owe nothing to the quantizer."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from quantkit.graph.session import ort
from tests.graph.support import arrays, parse, runtime
from tests.quantized_models import sqnr_db

CHANNELS, SIDE = 8, 8
IMAGE = f"float[N,{CHANNELS},{SIDE},{SIDE}] x"
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
FLOAT_KERNELS = (*LAYERS, "FusedConv", "FusedGemm", "FusedMatMul")
CONSTANTS = {
    "full": (8, 8, 3, 3),
    "point": (8, 8, 1, 1),
    "point2": (8, 8, 1, 1),
    "depth": (8, 1, 3, 3),
    "halves": (8, 4, 3, 3),
    "dense": (10, 8),
    "b": (8,),
    "b10": (10,),
    "zero": 0.0,
    "six": 6.0,
}


def network(body, outputs="float[N,?,?,?] y", inputs=IMAGE, **constants):
    used = {name: value for name, value in (CONSTANTS | constants).items() if name in body}
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **used)


def classifier(**constants):
    """One layer of each common kind, and the usual ops between them."""
    body = """
        [stem] s = Conv<pads=[1,1,1,1]>(x, full, b)                     [relu] r = Relu(s)
        [expand] e = Conv(r, point, b)                                  [swish] h = HardSwish(e)
        [depthwise] d = Conv<group=8, pads=[1,1,1,1]>(h, depth, b)      [relu6] c = Clip(d, zero, six)
        [project] p = Conv(c, point2)                                   [residual] a = Add(p, r)
        [pool] m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        [grouped] g = Conv<group=2>(m, halves, b)                       [last_relu] t = Relu(g)
        [mean] v = GlobalAveragePool(t)  [flatten] f = Flatten(v)       [head] y = Gemm<transB=1>(f, dense, b10)"""
    return network(body, "float[N,10] y", **constants)


def images(count, seed=0, shape=(CHANNELS, SIDE, SIDE)):
    """Noise whose neighbouring pixels and channels are alike and whose mean is not zero, as in photos."""
    rng = np.random.default_rng(seed)

    def image():
        shared = rng.normal(0, 0.7, shape[1:]) + rng.normal(0.5, 0.5, (shape[0], 1, 1))
        return (shared + rng.normal(0, 0.3, (1, *shape))).astype(np.float32)

    return [image() for _ in range(count)]


def outputs_of(model, samples, optimize=False):
    """Each output, with the samples along axis 0."""
    session = runtime(model, optimize)
    by_sample = [session.run(None, {session.get_inputs()[0].name: x}) for x in samples]
    return [np.concatenate(parts) for parts in zip(*by_sample, strict=True)]


def error_db(model, quantized, samples=None, optimize=False):
    """The worst output's SQNR. By default it is on images that most tests calibrate with, so nothing is clipped."""
    samples = images(8) if samples is None else samples
    pairs = zip(outputs_of(model, samples), outputs_of(quantized, samples, optimize), strict=True)
    return min(sqnr_db([expected], [actual]) for expected, actual in pairs)


def with_outputs(model, names):
    """A copy whose outputs are these tensors."""
    copy = onnx.load_from_string(model.SerializeToString())
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def as_run(model):
    """The graph after ONNX Runtime's fusions."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level, options.optimized_model_filepath = 4, str(Path(folder, "run.onnx"))
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def float_kernels(model):
    """The nodes that ONNX Runtime multiplies in float."""
    return [node for node in as_run(model).graph.node if node.op_type in FLOAT_KERNELS]


def stored(model, operand):
    """By layer name, the constants behind the DequantizeLinear of an operand: 1 for weights, 2 for the bias."""
    constants = arrays(model)
    sources = {node.output[0]: node.input for node in model.graph.node if node.op_type == "DequantizeLinear"}
    layers = (node for node in model.graph.node if node.op_type in LAYERS and len(node.input) > operand)
    return {
        node.name: [constants[name] for name in sources[node.input[operand]]]
        for node in layers
        if node.input[operand] in sources
    }


def quantizers(model):
    """The scale and zero point of each QuantizeLinear, by the tensor that it reads."""
    constants = arrays(model)
    nodes = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {node.input[0]: (constants[node.input[1]], constants[node.input[2]]) for node in nodes}
