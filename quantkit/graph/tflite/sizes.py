"""Settles the sizes that a file leaves free, as Keras does with the batch. The file states each of them as 1."""

from collections.abc import Mapping, Sequence

import numpy as np

from quantkit.errors import ModelError, OptionError, suggestion
from quantkit.graph.tflite.flatbuffer import litert
from quantkit.graph.tflite.network import Network, Tensor


def settle_sizes(network: Network, contents: bytes, shapes: Mapping[str, Sequence[int]], name: str) -> None:
    """Give each tensor, in place, the shape that one run in LiteRT does. What follows from shapes becomes constant."""
    for key in shapes.keys() - network.inputs.keys():
        raise OptionError(f"The model has no input {key!r}.{suggestion(key, network.inputs)}")
    for key, tensor in network.inputs.items():
        tensor.shape = _input_shape(key, tensor, shapes.get(key))
    computed = [tensor for operator in network.operators for tensor in operator.outputs]
    # LiteRT has no kernels for custom operators, whose names are not in capitals.
    if not any(tensor.free for tensor in computed) or not all(each.kind.isupper() for each in network.operators):
        return
    module = litert("interpreter")
    try:
        interpreter = module.Interpreter(
            model_content=contents,
            experimental_op_resolver_type=module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        for tensor in network.inputs.values():
            interpreter.resize_tensor_input(tensor.number, tensor.shape)
        interpreter.allocate_tensors()
        for tensor in network.inputs.values():
            interpreter.set_tensor(tensor.number, np.zeros(tensor.shape, tensor.dtype))
        interpreter.invoke()
        details = {each["index"]: each["shape"] for each in interpreter.get_tensor_details()}
        for tensor in computed:
            tensor.shape = tuple(details[tensor.number].tolist())
        for tensor in _made_of_shapes(network):
            tensor.data = np.asarray(interpreter.get_tensor(tensor.number))
    except (RuntimeError, ValueError) as error:
        sizes = ", ".join(str(list(tensor.shape)) for tensor in network.inputs.values())
        raise ModelError(f"LiteRT cannot run {name} on inputs of {sizes}: {error}") from error


def _input_shape(key: str, tensor: Tensor, given: Sequence[int] | None) -> tuple[int, ...]:
    stated = ", ".join("?" if axis in tensor.free else str(size) for axis, size in enumerate(tensor.shape))
    if given is None:
        if any(axis and tensor.shape[axis] == 1 for axis in tensor.free):
            raise OptionError(f"Input {key!r} has the shape [{stated}]. Fix its sizes with `quantize --shape`.")
        return tensor.shape
    pairs = enumerate(zip(given, tensor.shape, strict=False))
    if len(given) != len(tensor.shape) or any(a < 1 or (a != b and axis not in tensor.free) for axis, (a, b) in pairs):
        raise OptionError(f"Input {key!r} has the shape [{stated}], so it cannot be {list(given)}.")
    return tuple(given)


def _made_of_shapes(network: Network) -> set[Tensor]:
    found: set[Tensor] = set()
    for operator in network.operators:
        variables = [tensor for tensor in operator.inputs if tensor and tensor.data is None]
        if operator.kind == "SHAPE" or (variables and found.issuperset(variables)):
            found.update(operator.outputs)
    return found
