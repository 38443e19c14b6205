"""Writes a model's outputs for any number of samples to an .npz file, by way of disk rather than memory."""

import tempfile
import zipfile
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantkit.data.dataset import Batch
from quantkit.engine.engine import Engine
from quantkit.engine.ops.operator import Shape
from quantkit.engine.stacking import Stacker
from quantkit.errors import ModelError
from quantkit.files import atomic_write

_CHUNK_BYTES = 2**20


class _Spool:
    """One output of every call: the bytes in a file that all outputs share, and here only where they are."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._file = name, file
        self._dtype = np.dtype(np.float32)
        self._parts: list[tuple[int, Shape]] = []
        self._by_sample = True

    def append(self, result: Any, batch: Batch) -> None:
        if not isinstance(result, np.ndarray) or result.dtype.hasobject:
            raise ModelError(f"Output {self.name!r} is no tensor of numbers, as an .npz needs. Use Engine.run.")
        self._by_sample &= result.shape[:1] == (batch.count + batch.filler,)
        array, self._dtype = batch.real(result), result.dtype
        self._parts.append((self._file.tell(), array.shape))
        self._file.write(array.tobytes())

    def arrays(self) -> dict[str, tuple[Shape, list[tuple[int, Shape]]]]:
        """The shape and the parts of each array to write, by name."""
        shapes = [shape for _, shape in self._parts]
        if self._by_sample and len({shape[1:] for shape in shapes}) == 1:
            return {self.name: ((sum(shape[0] for shape in shapes), *shapes[0][1:]), self._parts)}
        if len(set(shapes)) == 1:
            return {self.name: ((len(shapes), *shapes[0]), self._parts)}
        return {f"{self.name}/{call}": (part[1], [part]) for call, part in enumerate(self._parts)}

    def write(self, archive: zipfile.ZipFile) -> dict[str, Shape]:
        arrays = self.arrays()
        for name, (shape, parts) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                header = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(entry, header)
                for start, part in parts:
                    self._copy(start, prod(part) * self._dtype.itemsize, entry)
        return {name: shape for name, (shape, _) in arrays.items()}

    def _copy(self, start: int, size: int, entry: IO[bytes]) -> None:
        self._file.seek(start)
        for done in range(0, size, _CHUNK_BYTES):
            entry.write(self._file.read(min(_CHUNK_BYTES, size - done)))


def record_outputs(engine: Engine, batches: Iterable[Batch], path: Path) -> dict[str, dict[str, Shape]]:
    """Run the batches and save the results. Returns, for each output, the shape of each array written for it.

    An output is one array with the samples along axis 0; one without a batch axis gets a new axis 0 for the calls.
    If its shape differs between calls, it is one array a call, named NAME/0, NAME/1 and so on.
    """
    names = list(dict.fromkeys(info.name for info in engine.get_outputs()))
    # Beside the output, since the system's temporary folder may be small, or may itself be memory.
    with tempfile.TemporaryFile(dir=path.resolve().parent) as scratch:
        spools = [_Spool(name, scratch) for name in names]
        for batch, results in Stacker(engine, names).stream(batches):
            for spool, result in zip(spools, results, strict=True):
                spool.append(result, batch)
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            return {spool.name: spool.write(archive) for spool in spools}
