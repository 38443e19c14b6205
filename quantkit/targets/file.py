"""A file as a target writes it, and what its user needs to know of it."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.edit import name_of


@dataclass(frozen=True)
class Port:
    """An input or output. A free size has its name, or None. `layout` is given for images, such as "NHWC"."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: str
    layout: str | None = None
    scale: float | None = None
    zero_point: int | None = None

    def __str__(self) -> str:
        sizes = "of any shape" if self.shape is None else f"[{', '.join(str(size or '?') for size in self.shape)}]"
        levels = f", with scale {self.scale:.6g} and zero point {self.zero_point}" if self.scale else ""
        return " ".join(filter(None, (f"{self.name!r}:", self.dtype, sizes, self.layout))) + levels


@dataclass(frozen=True)
class File:
    """`contents` is None where the file is the ONNX model itself. `rows` are labelled lines for the summary."""

    model: ir.Model
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    contents: bytes | None = None
    rows: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: ir.Model, notes: tuple[str, ...] = ()) -> "File":
        """An .onnx file, whose inputs and outputs are those of the float model."""
        return cls(model, tuple(map(_port, model.graph.inputs)), tuple(map(_port, model.graph.outputs)), notes=notes)


def _port(value: ir.Value) -> Port:
    shape = value.shape and tuple(size if isinstance(size, int) else size.value for size in value.shape)
    dtype = value.dtype.numpy().name if isinstance(value.type, ir.TensorType) and value.dtype else str(value.type)
    return Port(name_of(value), None if value.shape is None else tuple(shape or ()), dtype)
