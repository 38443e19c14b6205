"""Reads .npy and .npz files a piece at a time. Pickles are never loaded."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from quantkit.data.inputs import check_size
from quantkit.errors import DataError
from quantkit.numerics.affine import Array

ARRAY_SUFFIXES = (".npy", ".npz")

_DAMAGE = (ValueError, TypeError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error, RuntimeError)


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file, or in a member of a .npz file."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int

    def read(self) -> Array:
        """The whole array."""
        check_size(self.shape, str(self.path))
        (whole,) = self.pieces(0, [0])
        return whole

    def pieces(self, leading: int, indices: Iterable[int]) -> Iterator[Array]:
        """The sub-arrays below the first `leading` axes, by their flat index over those axes."""
        outer, inner = self.shape[:leading], self.shape[leading:]
        with _explaining(self.path):
            if self.member is None:
                # A map that stayed open would keep every page that was read in this process's memory.
                yield from (np.array(np.load(self.path, "r")[np.unravel_index(index, outer)]) for index in indices)
                return
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                if self.fortran_order:  # Each piece is strewn over the whole member.
                    whole = np.lib.format.read_array(file)
                    yield from (np.array(whole[np.unravel_index(index, outer)]) for index in indices)
                    return
                size = math.prod(inner) * self.dtype.itemsize
                for index in indices:
                    file.seek(self.offset + index * size)
                    yield np.frombuffer(file.read(size), self.dtype).reshape(inner)


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a file by name, read as far as their headers. The array of a .npy file has the name ''."""
    with _explaining(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {"": _read_header(file, path.stat().st_size, path, None)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".npy"):
                    with archive.open(entry) as member:
                        arrays[entry.filename[:-4]] = _read_header(member, entry.file_size, path, entry.filename)
        return arrays


def _read_header(file: IO[bytes], file_size: int, path: Path, member: str | None) -> StoredArray:
    layout = np.lib.format
    read = layout.read_array_header_1_0 if layout.read_magic(file) == (1, 0) else layout.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.hasobject:
        raise DataError(f"{path} holds pickled Python objects, which are never loaded. Save plain numeric arrays.")
    if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize > file_size:
        raise DataError(f"{path} is cut short: it is too small for its array of shape {list(shape)}. Save it again.")
    return StoredArray(path, member, shape, dtype, fortran_order, file.tell())


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise DataError(
            f"{path} is damaged or is not a {path.suffix} file ({error}). Write it with numpy.save or numpy.savez."
        ) from None
