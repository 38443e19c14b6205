"""Outputs that appear whole or not at all, and never in the place of an input."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from quantkit.errors import OptionError

PathLike = str | os.PathLike[str]
_NEVER_SAMPLES = (".onnx", ".data", ".json", ".html")
_KINDS = (".html", ".json", ".npy", ".npz", ".onnx", ".pdf", ".tflite", ".toml")


def check_output(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Refuse an output that cannot be written or would replace an input.

    An input folder stands for the samples in it. Inputs that are not paths are passed over.
    """
    path = Path(path)
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise OptionError(f"The output {path} is a folder. Give a file name.")
    if not folder.is_dir():
        raise OptionError(f"The folder of the output {path} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise OptionError(f"The output {path} is a device or a pipe. Give the name of a regular file.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise OptionError(f"The output {path} is not writable. Choose another place, or change its permissions.")
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            _check_apart(path, Path(source).expanduser())


def check_kind(path: PathLike, suffix: str) -> None:
    """Refuse an output named as another kind of file. It may be a misplaced argument, and no tool would open it."""
    given = Path(path).suffix.lower()
    if given != suffix and given in _KINDS:
        raise OptionError(f"The output is a {suffix} file, but {path} is named as a {given} one. End it in {suffix}.")


def _check_apart(path: Path, source: Path) -> None:
    files: Iterable[Path] = [source]
    real = Path(os.path.realpath(path))
    if source.is_dir() and real.suffix.lower() not in _NEVER_SAMPLES:
        # Here the output would replace a sample, or be read as one by the next command.
        if real.is_relative_to(source.resolve()):
            raise OptionError(f"The output {path} lies among the samples in {source}. Choose another folder.")
        files = source.rglob("*")  # The samples may be links to files elsewhere.
    for file in files if path.exists() else ():
        if file.exists() and path.samefile(file):
            raise OptionError(f"The output {path} would overwrite the input {file}. Choose another name.")


@contextmanager
def atomic_write(path: PathLike, *, inputs: Iterable[object] = ()) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an error."""
    check_output(path, inputs)
    target = Path(os.path.realpath(path))  # Write through a link, as a plain open() would.
    draft = target.with_name(f".quantkit-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        draft.unlink(missing_ok=True)
