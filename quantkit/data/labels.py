"""Finds the true class of each sample: in a list or an array, beside the samples, or in class folders."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.classes import ClassIndex, whole_number
from quantkit.data.folders import is_array
from quantkit.data.label_lists import LabelList
from quantkit.data.npy import StoredArray, open_arrays
from quantkit.data.sources import Source
from quantkit.errors import DataError
from quantkit.numerics.affine import Array
from quantkit.options.data import DataOptions

# The position of each sample's true class among the model's scores, and a sentence on where they come from.
Labels = tuple[Array | None, str]


def find_labels(source: Source, options: DataOptions, classes: ClassIndex) -> Labels:
    """The labels of all samples of a source."""
    labels, note = given_labels(options, classes, source)
    if labels is not None:
        if len(labels) != len(source):
            raise DataError(f"There are {len(labels)} labels for {len(source)} samples. Give one for each.")
    elif next(source.parts()).stored_labels is not None:
        stored = [stored_labels(part, classes) for part in source.parts()]
        if any(part is None for part in stored):
            raise DataError("Only some of the samples come with labels. Give labels for all, or for none.")
        labels, note = np.concatenate([part for part in stored if part is not None]), "Labels come with the samples."
    elif source.files and all("/" in file for file in source.files):
        labels, note = _from_folders([source.name(index).split("/")[0] for index in range(len(source))], classes)
    counted_from_zero = classes.first_label is None and not classes.names
    if labels is not None and counted_from_zero and len(labels) >= classes.count and labels.min() > 0:
        note += " No label is 0: if they count from one, give --first-label 1."
    return labels, note


def given_labels(options: DataOptions, classes: ClassIndex, source: Source | None = None) -> Labels:
    """The labels that the `labels` option gives, if any."""
    given, files = options.labels, source.files if source else ()
    if given is None:
        return None, ""
    origin = str(given) if isinstance(given, Path) else "the given array"
    if isinstance(given, Path) and not is_array(given.name):
        listed = LabelList(given, classes)
        one_file_each = source is not None and len(files) == len(source)
        if one_file_each and (by_name := listed.by_name(files)):
            return np.array(by_name), f"Labels come from {origin}, by file name."
        labels = np.array(listed.in_order(files if one_file_each else ()))
    else:
        labels = _from_array(_only_array(given) if isinstance(given, Path) else given, classes, origin)
    _check_order_is_plain(files)
    return labels, f"Labels come from {origin}, in the order of the samples."


def stored_labels(source: Source, classes: ClassIndex) -> Array | None:
    """The labels that a .npz file, a dict or a tuple holds beside its samples, if any."""
    if source.stored_labels is None:
        return None
    origin = source.name(0)
    stored = source.stored_labels
    one_hot_row = len(source) == 1 and np.shape(stored) == (classes.count,)
    labels = _from_array(_values(stored)[None] if one_hot_row else stored, classes, origin)
    if len(labels) != len(source):
        raise DataError(f"{origin}: there are {len(labels)} labels for {len(source)} samples. Give one for each.")
    return labels


def _only_array(path: Path) -> StoredArray:
    arrays = open_arrays(path)
    if len(arrays) != 1 and "labels" not in arrays:
        raise DataError(f"{path} holds {len(arrays)} arrays. Name the one with the labels 'labels'.")
    return arrays.get("labels") or next(iter(arrays.values()))


def _values(given: Any) -> Array:
    if isinstance(given, StoredArray):
        return given.read()
    if isinstance(given, Mapping | set):
        raise DataError(f"The labels are a {type(given).__name__}. Give a list in the order of the samples.")
    try:
        return np.asarray(given if hasattr(given, "__array__") or np.isscalar(given) else list(given))
    except (TypeError, ValueError) as error:
        raise DataError(f"The labels cannot be read as an array: {error}") from None


def _from_array(given: Any, classes: ClassIndex, origin: str) -> Array:
    values = np.atleast_1d(_values(given))
    if values.shape[1:] == (classes.count,) and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        return np.asarray(values.argmax(axis=1))
    if values.size not in (0, max(values.shape)):
        raise DataError(f"The labels of {origin} have shape {list(values.shape)}. Give one class for each sample.")
    values = values.astype({"b": int, "S": str}.get(values.dtype.kind, values.dtype))
    flat = values.ravel().tolist()
    return np.array([classes.position(label, f"Label {at} of {origin}") for at, label in enumerate(flat)], np.int64)


def _check_order_is_plain(files: Sequence[str]) -> None:
    """Programs sort 10.jpg before 2.jpg and people after it, so a list in order could mean either."""
    by_number = sorted(files, key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(32), file).split("/"))
    for first, other in zip(files, by_number, strict=True):
        if first != other:
            raise DataError(
                f"The labels are given in order, but it is not clear whether {first} comes before or after {other}. "
                "List file names with the labels, or pad the numbers in the names with zeros."
            )


def _from_folders(folders: list[str], classes: ClassIndex) -> Labels:
    """Sub-folders need not be classes. Unless an option says that they are, a misfit is a note and not an error."""
    names = sorted(set(folders))
    if classes.names or all(whole_number(name) is not None for name in names):
        try:
            positions = {name: classes.position(name, f"Folder {name}") for name in names}
        except DataError as error:
            if classes.names or classes.first_label is not None:
                raise
            return None, f"The sub-folders are not used as labels. {error}"
        rule = "by their names" if classes.names else "by their numbers"
    elif len(names) == classes.count:
        positions, rule = {name: position for position, name in enumerate(names)}, "in sorted order"
    else:
        return None, (
            f"The sub-folders are not used as labels: there are {len(names)} for {classes.count} classes. "
            "If they are some of the classes, give --class-names FILE."
        )
    return np.array([positions[folder] for folder in folders]), f"Labels come from the class folders, {rule}."
