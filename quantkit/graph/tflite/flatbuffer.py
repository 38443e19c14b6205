"""Between a `Network` and the bytes of a .tflite file, through ai-edge-litert's schema."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from quantkit.errors import ModelError, OptionError, QuantkitError
from quantkit.graph.limits import check_graph_size, check_tensor_size
from quantkit.graph.tflite.network import Network, Operator, Quantization, Tensor
from quantkit.graph.tflite.sparse import densified
from quantkit.graph.tflite.versions import version_of
from quantkit.numerics.affine import Array

MAGIC = b"TFL3"
SIGNATURE = "serving_default"
_TYPES = ("float32", "float16", "int32", "uint8", "int64", "int8", "int16", "bool")
_LARGEST_FILE = 2**31 - 2**24
# The tables of options that are not named after their operator.
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    **dict.fromkeys(("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "Reducer"),
    "L2_NORMALIZATION": "L2Norm",
}


def litert(module: str) -> Any:
    """A module of ai-edge-litert, which is an extra."""
    try:
        return import_module(f"ai_edge_litert.{module}")
    except ImportError as error:
        raise OptionError("A .tflite file needs LiteRT. Install it with `pip install ai-edge-litert`.") from error


@cache
def _schema() -> Any:
    return litert("schema_py_generated")


def _table(kind: str, **fields: Any) -> Any:
    table = getattr(_schema(), f"{kind}T")()
    for name, entry in fields.items():
        assert hasattr(table, name), f"{kind} has no field {name}"
        setattr(table, name, entry)
    return table


@cache
def _options_name(kind: str) -> str | None:
    """The schema's name for an operator's table of options, if it has one."""
    wanted = f"{_SHARED_OPTIONS.get(kind, kind.replace('_', ''))}Options".lower()
    return next((name for name in vars(_schema().BuiltinOptions) if name.lower() == wanted), None)


class _AlignedBuffer:
    """The schema asks for 16-byte alignment, which microcontrollers need and its Python code leaves out."""

    def __init__(self, contents: bytes) -> None:
        self._contents = contents

    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self._contents))
        return _table("Buffer", data=np.frombuffer(self._contents, np.uint8)).Pack(builder)


class _SharedQuantization:
    """Equal vectors are stored once. Zero points alone take 16 bytes a channel, a quarter of a small file."""

    def __init__(self, given: Quantization, offsets: dict[tuple[str, bytes], int]) -> None:
        self._given, self._offsets = given, offsets

    def _vector(self, builder: Any, array: Array) -> int:
        if (key := (array.dtype.name, array.tobytes())) not in self._offsets:
            self._offsets[key] = builder.CreateNumpyVector(array)
        return self._offsets[key]

    def Pack(self, builder: Any) -> Any:
        schema, given = _schema(), self._given
        scale = self._vector(builder, given.scale.astype(np.float32))
        zero_point = self._vector(builder, given.zero_point.astype(np.int64))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scale)
        schema.QuantizationParametersAddZeroPoint(builder, zero_point)
        schema.QuantizationParametersAddQuantizedDimension(builder, given.axis)
        return schema.QuantizationParametersEnd(builder)


def encode(network: Network) -> bytes:
    """The file. The same network gives the same bytes."""
    schema, buffers, codes = _schema(), {b"": 0}, dict[tuple[str, int], int]()
    used = (tensor for each in network.operators for tensor in (*each.inputs, *each.outputs) if tensor)
    numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys([*network.inputs.values(), *used]))}
    vectors = dict[tuple[str, bytes], int]()

    def buffer(contents: bytes) -> int:
        return buffers.setdefault(contents, len(buffers))

    def tensor_table(each: Tensor) -> Any:
        return _table(
            "Tensor",
            name=each.name,
            shape=np.array(each.shape, np.int32),
            type=getattr(schema.TensorType, each.dtype.upper()),
            buffer=0 if each.data is None else buffer(each.data.tobytes()),
            quantization=each.quantization and _SharedQuantization(each.quantization, vectors),
        )

    def operator(each: Operator) -> Any:
        options = _options_name(each.kind)
        return _table(
            "Operator",
            opcodeIndex=codes.setdefault((each.kind, version_of(each)), len(codes)),
            inputs=[numbers[tensor] if tensor else -1 for tensor in each.inputs],
            outputs=[numbers[tensor] for tensor in each.outputs],
            builtinOptionsType=getattr(schema.BuiltinOptions, options) if options else 0,
            builtinOptions=_table(options, **each.options) if options else None,
        )

    graph = _table(
        "SubGraph",
        name="main",
        tensors=list(map(tensor_table, numbers)),
        inputs=[numbers[tensor] for tensor in network.inputs.values()],
        outputs=[numbers[tensor] for tensor in network.outputs.values()],
        operators=list(map(operator, network.operators)),
    )
    inputs, outputs = (
        [_table("TensorMap", name=name, tensorIndex=numbers[tensor]) for name, tensor in side.items()]
        for side in (network.inputs, network.outputs)
    )
    metadata = [_table("Metadata", name=key, buffer=buffer(text.encode())) for key, text in network.metadata.items()]
    if (size := sum(map(len, buffers))) > _LARGEST_FILE:
        raise ModelError("The weights are over 2 GB, which a .tflite file cannot hold. Write an .onnx file.")
    model = _table(
        "Model",
        version=3,
        description="quantkit",
        operatorCodes=[_code_table(kind, version) for kind, version in codes],
        subgraphs=[graph],
        buffers=[_AlignedBuffer(contents) if contents else _table("Buffer") for contents in buffers],
        metadata=metadata,
        signatureDefs=[_table("SignatureDef", signatureKey=SIGNATURE, inputs=inputs, outputs=outputs)],
    )
    builder = schema.flatbuffers.Builder(size + 2**20)
    builder.Finish(model.Pack(builder), MAGIC)
    return bytes(builder.Output())


def _code_table(kind: str, version: int) -> Any:
    code = getattr(_schema().BuiltinOperator, kind)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version)


@contextmanager
def as_damage(name: str) -> Iterator[None]:
    """Offsets that lead nowhere, and operands that do not fit each other, show as any of these errors."""
    try:
        yield
    except QuantkitError:
        raise
    except (struct.error, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{name} is truncated, damaged or no .tflite file. Download or write it again.") from error


def decode(contents: bytes, name: str) -> Network:
    """The main graph of a file that may be damaged. Messages call the file `name`."""
    with as_damage(name):
        if contents[4:8] != MAGIC:
            raise ValueError(contents[4:8])
        return _decode(_schema().Model.GetRootAs(contents), contents)


def _decode(model: Any, contents: bytes) -> Network:
    schema, graph = _schema(), _items(model, "Subgraphs")[0]
    names = {code: kind for kind, code in vars(schema.BuiltinOperator).items() if kind.isupper()}
    kinds = [
        (code.CustomCode() or b"").decode() or names.get(number, f"number {number}")
        for code in _items(model, "OperatorCodes")
        for number in [max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
    ]
    buffers = [
        contents[each.Offset() :][: each.Size()] if each.Offset() > 1 else _vector(each, "Data").data
        for each in _items(model, "Buffers")
    ]
    tensors = {number: _tensor(table, number, buffers) for number, table in enumerate(_items(graph, "Tensors"))}
    operators = [
        Operator(
            kinds[table.OpcodeIndex()],
            [None if number == -1 else tensors[number] for number in _vector(table, "Inputs").tolist()],
            [tensors[number] for number in _vector(table, "Outputs").tolist()],
            _options(table),
        )
        for table in _items(graph, "Operators")
    ]
    signatures = [signature for signature in _items(model, "SignatureDefs") if signature.SubgraphIndex() == 0]

    def side(field: str) -> dict[str, Tensor]:
        keys = {entry.TensorIndex(): entry.Name().decode() for each in signatures[:1] for entry in _items(each, field)}
        return {keys.get(number, tensors[number].name): tensors[number] for number in _vector(graph, field).tolist()}

    metadata = {}
    for entry in _items(model, "Metadata"):
        with suppress(UnicodeDecodeError):  # Other tools keep binary records here.
            metadata[entry.Name().decode()] = bytes(buffers[entry.Buffer()]).decode()
    return Network(side("Inputs"), side("Outputs"), operators, metadata)


def _items(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > len(table._tab.Bytes):
        raise IndexError(field)
    check_graph_size(count // 8, 0)  # An operator brings a few tensors and buffers with it.
    return [getattr(table, field)(index) for index in range(count)]


def _vector(table: Any, field: str) -> Any:
    return np.zeros(0, np.uint8) if getattr(table, f"{field}IsNone")() else getattr(table, f"{field}AsNumpy")()


def _options(operator: Any) -> dict[str, Any]:
    if not operator.CustomOptionsIsNone():
        return {"custom": operator.CustomOptionsAsNumpy().tobytes()}
    table = operator.BuiltinOptions()
    options = _schema().BuiltinOptionsCreator(operator.BuiltinOptionsType(), table) if table else None
    return dict(vars(options)) if options else {}


def _tensor(table: Any, number: int, buffers: list[Any]) -> Tensor:
    name, shape = (table.Name() or b"").decode(), tuple(_vector(table, "Shape").tolist())
    dtype = next((each for each in _TYPES if getattr(_schema().TensorType, each.upper()) == table.Type()), None)
    if dtype is None:
        kind = {code: kind for kind, code in vars(_schema().TensorType).items() if kind.isupper()}[table.Type()]
        raise ModelError(f"Tensor {name!r} is {kind.lower()}, and quantkit reads only {', '.join(_TYPES)}.")
    if min(shape, default=0) < 0:
        raise ValueError(shape)
    check_tensor_size(name, shape)
    given, quantization, stored = table.Quantization(), None, buffers[table.Buffer()]
    if given and given.ScaleLength() and "int" in dtype:
        scale, zero_point = np.broadcast_arrays(_vector(given, "Scale"), _vector(given, "ZeroPoint"))
        axis = given.QuantizedDimension() if len(shape) > 1 else 0
        if not (np.isfinite(scale) & (scale >= 0)).all() or (len(scale) > 1 and len(scale) != shape[axis]):
            raise ValueError(scale)
        quantization = Quantization(scale, zero_point, axis)
    data = np.frombuffer(stored, dtype) if len(stored) or table.Sparsity() or not math.prod(shape) else None
    if data is not None and table.Sparsity():
        data = densified(data, shape, _schema().SparsityParametersT.InitFromObj(table.Sparsity()))
    data = None if data is None else data.reshape(shape)
    free = tuple(np.flatnonzero(_vector(table, "ShapeSignature") < 0).tolist())
    return Tensor(name, shape, dtype, quantization, data, number, free)
