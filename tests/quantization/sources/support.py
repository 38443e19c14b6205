"""What the tests of the starting points share."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def pictures(count, height=16, width=24, seed=0, top=256):
    """Smooth uint8 RGB images, with their channels last."""
    rng = np.random.default_rng(seed)
    coarse = rng.random((count, height // 4, width // 4, 3)).repeat(4, 1).repeat(4, 2)
    return (top * (0.8 * coarse + 0.2 * rng.random(coarse.shape))).astype(np.uint8)


def sqnr(expected, actual):
    expected = np.asarray(expected, float)
    return 10 * np.log10(np.sum(expected**2) / (np.sum((expected - actual) ** 2) + 1e-30))


def opened(path):
    return Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def outputs_in_litert(path, samples):
    """The real values of the first output for each sample, as a program gets them from LiteRT."""
    interpreter, results = Interpreter(str(path), num_threads=1), []
    interpreter.allocate_tensors()
    (source,), (output, *_) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = output["quantization"]
    for sample in samples:
        interpreter.set_tensor(source["index"], np.ascontiguousarray(sample[None]))
        interpreter.invoke()
        results.append((interpreter.get_tensor(output["index"])[0].astype(float) - zero_point) * (scale or 1))
    return np.array(results)


def operators(path):
    """The name of each operator with the type of its first output."""
    interpreter = opened(path)
    types = {tensor["index"]: tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()}
    return [f"{op['op_name']} {types[op['outputs'][0]]}" for op in interpreter._get_ops_details()]
