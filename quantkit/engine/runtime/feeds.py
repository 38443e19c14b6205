"""The inputs and outputs of a model as callers see them, and the checks on what they pass."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.errors import DataError, suggestion
from quantkit.graph.edit import name_of


@dataclass(frozen=True)
class TensorInfo:
    """An input or output, like onnxruntime's NodeArg: `type` is, say, "tensor(float)", and a free size is no int."""

    name: str
    type: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> "TensorInfo":
        kind = "seq(tensor({}))" if isinstance(value.type, ir.SequenceType) else "tensor({})"
        shape = None if value.shape is None else [n if isinstance(n, int) else n.value for n in value.shape.dims]
        return cls(name_of(value), kind.format((value.dtype or ir.DataType.UNDEFINED).name.lower()), shape)


class FeedChecker:
    """Turns a caller's feed into dense arrays that fit the model, or says what is wrong with it."""

    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self._infos = {name_of(value): TensorInfo.of(value) for value in inputs}
        numeric = [v for v in inputs if isinstance(v.type, ir.TensorType) and v.dtype != ir.DataType.STRING]
        self._dtypes = {name_of(value): value.dtype.numpy() for value in numeric if value.dtype is not None}

    def arrays(self, feed: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Hashable, ...]]:
        """Checks names and types, and also returns the shapes. Inputs that are no numbers are left to ONNX Runtime."""
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise DataError(
                f"The feed is a dict of arrays by input name, {list(self._infos)}, not {type(feed).__name__}."
            )
        if feed.keys() != self._infos.keys():
            self._refuse_names(feed)
        arrays, shapes = dict(feed), []
        for name, dtype in self._dtypes.items():
            given = arrays[name]
            if type(given) is not np.ndarray or given.dtype is not dtype or not given.flags.carray:
                given = arrays[name] = self._array(name, given)
            shapes.append(given.shape)
        return arrays, tuple(shapes)

    def shapes(self, arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
        """The shape of each numeric input, once it is known to fit."""
        for name in self._dtypes:
            expected, shape = self._infos[name].shape, arrays[name].shape
            if expected is not None and not _fits(shape, expected):
                hint = "Add the batch axis." if _fits(shape, expected[1:]) else "Check its size and the order of axes."
                raise DataError(f"Input {name!r} must have the shape {expected}, not {list(shape)}. {hint}")
        return {name: arrays[name].shape if name in self._dtypes else None for name in self._infos}

    def _refuse_names(self, feed: Mapping[str, Any]) -> None:
        for name in feed:
            if name not in self._infos:
                hint = suggestion(str(name), self._infos) or f" Its inputs are {list(self._infos)}."
                raise DataError(f"The model has no input {name!r}.{hint}")
        raise DataError(f"The feed lacks the inputs {[name for name in self._infos if name not in feed]}. Add them.")

    def _array(self, name: str, given: Any) -> Any:
        dtype = self._dtypes[name]
        if not isinstance(given, np.ndarray):
            try:
                given = np.asarray(given, dtype if isinstance(given, list | tuple | int | float) else None)
            except (OverflowError, TypeError, ValueError) as error:
                raise DataError(f"Input {name!r} is no array of {dtype}: {error}") from error
        if given.dtype != dtype:
            raise DataError(f"Input {name!r} must be {dtype}, not {given.dtype}. Convert it with .astype('{dtype}').")
        dense = type(given) is np.ndarray and given.flags.c_contiguous and given.flags.aligned
        return given if dense else np.array(given, order="C")


def _fits(shape: Sequence[int], expected: Sequence[object]) -> bool:
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(size == stated or not isinstance(stated, int) for size, stated in pairs)
