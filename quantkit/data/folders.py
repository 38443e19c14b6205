"""Finds the sample files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from quantkit.data.npy import ARRAY_SUFFIXES
from quantkit.errors import DataError

# HEIC cannot be decoded. It is listed so that such a photo is reported, not silently left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
_NOT_SAMPLES = ("__MACOSX", "@eaDir", "labels.npy")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_array(name: str) -> bool:
    return name.lower().endswith(ARRAY_SUFFIXES)


def sample_files(folder: Path, labels: object = None) -> list[str]:
    """Relative paths of the images, or of the arrays other than the label file, sorted folder by folder."""
    files = list(_walk(folder, "", frozenset()))
    images, arrays = list(filter(is_image, files)), list(filter(is_array, files))
    if isinstance(labels, Path) and labels.is_file():
        arrays = [name for name in arrays if not (name.endswith(labels.name) and labels.samefile(folder / name))]
    if images and arrays:
        raise DataError(f"{folder} holds both images ({images[0]}) and arrays ({arrays[0]}). Keep one kind in it.")
    if not images and not arrays:
        found = f"only other files, such as {files[0]}" if files else "no files"
        raise DataError(f"No samples in {folder}: it has {found}. Give a folder of images or of .npy/.npz files.")
    return images or arrays


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # A link back to a folder above.
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from None
    for name, is_folder in entries:
        if name.startswith(".") or name in _NOT_SAMPLES:
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {real})
        else:
            yield prefix + name
