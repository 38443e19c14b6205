"""Small .tflite files, put together operator by operator, and what LiteRT and the reader make of them."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.graph.tflite.flatbuffer import MAGIC, encode
from quantkit.graph.tflite.network import Network, Tensor
from tests.graph.support import runtime


def constant(array, quantization=None, name="constant"):
    array = np.asarray(array)
    array = array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype))
    return Tensor(name, array.shape, array.dtype.name, quantization, array)


def write(path, inputs, operators, outputs=None):
    """The outputs are the last operator's unless given."""
    sides = ({t.name: t for t in side} for side in (inputs, outputs or operators[-1].outputs))
    path.write_bytes(encode(Network(*sides, operators)))
    return path


def edit(path, change):
    """Change a file through the schema's own classes, in ways that the writer has no use for."""
    model, builder = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0), schema.flatbuffers.Builder()
    change(model, {tensor.name.decode(): tensor for tensor in model.subgraphs[0].tensors})
    builder.Finish(model.Pack(builder), MAGIC)
    path.write_bytes(builder.Output())
    return path


def in_litert(path, *inputs):
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def as_read(path, *inputs):
    session = runtime(to_proto(load(path)))
    return session.run(None, {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=True)})
