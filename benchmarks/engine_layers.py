"""Single layers through GemmConv2d beside ONNX Runtime's QLinearConv, and the CPU's multiply peak."""

import ctypes
from functools import partial
from itertools import product

import numpy as np
import onnx
import onnxruntime
from engine_timing import medians, print_table

from quantkit import Affine, GemmConv2d
from quantkit.engine.kernels.code.cpus import select_cpu
from quantkit.engine.kernels.code.emitter import I32, Variable
from quantkit.engine.kernels.code.kernel import Kernel
from quantkit.engine.kernels.loader import addresses
from quantkit.engine.kernels.steps import allocate

# (height, width, input channels, output channels, kernel, stride, groups)
LAYERS = {
    "3x3, 64 channels, 56x56": (56, 56, 64, 64, 3, 1, 1),
    "3x3, 512 channels, 7x7": (7, 7, 512, 512, 3, 1, 1),
    "1x1, 96 to 576, 14x14": (14, 14, 96, 576, 1, 1, 1),
    "depthwise 3x3, 144 channels, 56x56": (56, 56, 144, 144, 3, 1, 144),
    "3x3, 32 groups of 4, 56x56": (56, 56, 128, 128, 3, 1, 32),
    "3x3, 37 to 53, 45x45": (45, 45, 37, 53, 3, 1, 1),
    "1x1, 58 to 117, 28x28": (28, 28, 58, 117, 1, 1, 1),
    "depthwise 5x5, 57 channels, 45x45": (45, 45, 57, 57, 5, 1, 57),
    "3x3 stride 2, 3 to 32, 1080p": (1080, 1920, 3, 32, 3, 2, 1),
    "3x3, 16 channels, 1080p": (1080, 1920, 16, 16, 3, 1, 1),
}


def layer_table(cpu):
    """Both sides take and give NCHW arrays and the same 7-bit weights, which ONNX Runtime gets in either type."""
    rng, rows = np.random.default_rng(0), []
    for label, (height, width, inputs, outputs, kernel, stride, groups) in LAYERS.items():
        x = rng.integers(0, 256, (1, inputs, height, width), np.uint8)
        weights = rng.normal(0, 18, (outputs, inputs // groups, kernel, kernel)).clip(-64, 64).astype(np.int8)
        geometry = {"strides": (stride,) * 2, "pads": (kernel // 2,) * 4}
        source, target = Affine(0.02, 128, "uint8"), Affine(0.11, 128, "uint8")
        conv = GemmConv2d.configure(weights, input=source, output=target, weight_scale=0.003, groups=groups, **geometry)
        channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        ms = medians(
            {
                "NCHW": partial(conv.run, x, threads=1, cpu=cpu),
                "NHWC": partial(conv.run, channels_last, layout="NHWC", threads=1, cpu=cpu),
                "uint8": qlinear_conv(x, weights.view(np.uint8) ^ 128, 128, group=groups, **geometry),
                "int8": qlinear_conv(x, weights, 0, group=groups, **geometry),
            }
        )
        ratios = (f"{ms[peer] / ms['NCHW']:.2f}x" for peer in ("uint8", "int8"))
        rows.append([label, *(f"{time:.3g}" for time in ms.values()), *ratios])
    header = ["Layer", "NCHW", "NHWC", "ORT uint8 weights", "ORT int8 weights", "NCHW vs uint8", "NCHW vs int8"]
    print_table("GemmConv2d called directly, ms, one thread", header, rows)


def qlinear_conv(x, weights, zero_point, **attributes):
    middle = np.uint8(128)
    operands = (
        np.float32(0.02),
        middle,
        weights,
        np.float32(0.003),
        weights.dtype.type(zero_point),
        np.float32(0.11),
        middle,
    )
    constants = [onnx.numpy_helper.from_array(np.asarray(value), f"c{index}") for index, value in enumerate(operands)]
    node = onnx.helper.make_node("QLinearConv", ["x", *(tensor.name for tensor in constants)], ["y"], **attributes)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, [None] * 4)] for name in "xy"]
    graph = onnx.helper.make_graph([node], "layer", *ends, constants)
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x})


def multiply_peak(cpu_name):
    """The CPU's fastest instruction for 8-bit weights, a loop that does nothing else, and the loop's multiplies."""
    cpu, turns, sums = select_cpu(cpu_name), 10**5, 12
    dot = next(dot for dot in cpu.dots if not dot.sums_in_int16)
    kernel = Kernel(only_multiply, cpu, (dot, sums))
    data = allocate(2 * sums * cpu.width)
    arguments = np.array([data.ctypes.data, turns], np.int64)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(addresses([kernel])[kernel])
    return dot.name, lambda kept_alive=data: loop(arguments.ctypes.data), turns * sums * cpu.lanes * dot.depth


def only_multiply(b, cpu, dot, sums, *, data, turns):
    def load(index):
        return b.load(data + index * cpu.width, I32, cpu.lanes)

    inputs, totals = [load(0), load(1)], [Variable(load(index)) for index in range(sums)]
    with b.loop(turns) as turn:
        # Weights that change with the turn cannot be multiplied ahead of the loop.
        weights = [load((turn & 1) + index) for index in range(sums // 2)]
        for total, (w, x) in zip(totals, product(weights, inputs), strict=True):
            total.value = dot.apply(total.value, x, w)
    for index, total in enumerate(totals):
        b.store(data + index * cpu.width, total.value)
