"""Tells the forms of data apart, and opens each as a source."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from quantkit.data.folders import is_array, is_image, sample_files
from quantkit.data.inputs import InputSpec, leading_input
from quantkit.data.npy import open_arrays
from quantkit.data.sources import Arrays, Chain, Images, Joined, Source
from quantkit.errors import DataError, suggestion
from quantkit.options.data import DataOptions

LABEL_KEYS = ("labels", "label")


def is_single(given: object) -> bool:
    """Whether this is one path, array, image or dict, and not a collection of those."""
    return isinstance(given, Mapping) or _is_path_or_image(given) or hasattr(given, "__array__")


def _is_path_or_image(given: object) -> bool:
    return isinstance(given, str | os.PathLike) or type(given).__module__.startswith("PIL.")


@dataclass(frozen=True)
class Opener:
    """Opens data for the inputs of one model."""

    inputs: tuple[InputSpec, ...]
    options: DataOptions

    def open(self, given: Any, origin: str) -> Source:
        """A path, an image, an array, a dict by input name, or a tuple of the inputs and perhaps their labels."""
        if isinstance(given, str | os.PathLike):
            return self._path(Path(given).expanduser())
        if _is_path_or_image(given):
            return Images([given], [origin], self._only_input(), self.options)
        if isinstance(given, list | tuple) and len(given) - len(self.inputs) in (0, 1):
            given = dict(zip([*(spec.name for spec in self.inputs), LABEL_KEYS[0]], given, strict=False))
        return self._entries(given if isinstance(given, Mapping) else {"": given}, origin)

    def open_list(self, items: Sequence[Any]) -> Source:
        """Items of any form that `open` takes, one after another."""
        if items and all(isinstance(item, str | os.PathLike) and is_image(str(item)) for item in items):
            paths = [Path(item).expanduser().absolute() for item in items]
            return Images(paths, [path.name for path in paths], self._only_input(), self.options)
        return Chain(items, [f"data[{position}]" for position in range(len(items))], self.open)

    def _path(self, path: Path) -> Source:
        if not path.exists():
            near = [entry.name for entry in path.parent.glob("*")][:1000]
            hint = " Give the folder, not a pattern." if "*" in str(path) else suggestion(path.name, near)
            raise DataError(f"The data {path} does not exist.{hint}")
        if path.is_dir():
            return self._folder(path)
        if is_image(path.name):
            return Images([path.absolute()], [path.name], self._only_input(), self.options)
        if is_array(path.name):
            return self._array_file(path.absolute().parent, path.name, path.name)
        hint = " A table goes with `quantize --calibration`." if path.suffix.lower() == ".json" else ""
        raise DataError(f"{path} is not an image or a .npy/.npz file. Give one of those, or a folder of them.{hint}")

    def _folder(self, folder: Path) -> Source:
        if len(self.inputs) > 1 and all((folder / spec.name).is_dir() for spec in self.inputs):
            return self._entries({spec.name: folder / spec.name for spec in self.inputs}, str(folder))
        files = sample_files(folder, self.options.labels)
        source: Source
        if is_image(files[0]):
            source = Images(files, files, self._only_input(), self.options, folder.absolute())
        else:
            source = Chain(files, files, partial(self._array_file, folder.absolute()))
        source.files = files
        return source

    def _array_file(self, folder: Path, file: str, origin: str) -> Source:
        return self._entries(open_arrays(folder / file), origin)

    def _entries(self, given: Mapping[str, Any], origin: str) -> Source:
        entries = self._by_input(given, origin)
        labels = next((given[key] for key in LABEL_KEYS if key in given and key not in entries), None)
        source: Source
        if any(map(_is_path_or_image, entries.values())):
            source = Joined({spec.name: self._alone(spec, entries[spec.name], origin) for spec in self._lead_first()})
        else:
            source = Arrays(entries, self.inputs, self.options, origin)
        source.stored_labels = labels
        return source

    def _lead_first(self) -> list[InputSpec]:
        return sorted(self.inputs, key=lambda spec: spec is not leading_input(self.inputs))

    def _alone(self, spec: InputSpec, given: Any, origin: str) -> Source:
        """One input's own data. Beside images, the arrays of further inputs are not preprocessed."""
        images = _is_path_or_image(given) and not (isinstance(given, str | os.PathLike) and _holds_arrays(Path(given)))
        options = self.options if images or spec is leading_input(self.inputs) else DataOptions()
        return Opener((spec,), options).open(given, origin)

    def _by_input(self, given: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """The entries under the names of the inputs. A model with one input takes a lone entry of any name."""
        names = [spec.name for spec in self.inputs]
        keys = [key for key in given if key not in LABEL_KEYS or key in names]
        if len(names) == len(keys) == 1:
            return {names[0]: given[keys[0]]}
        if not all(name in given for name in names):
            held = "is a single array" if "" in given else f"holds {', '.join(map(repr, given)) or 'nothing'}"
            raise DataError(
                f"{origin} {held}, but the model needs {', '.join(map(repr, names))}. "
                "Give an array for each input under its name, in a .npz file or a dict."
            )
        return {name: given[name] for name in names}

    def _only_input(self) -> InputSpec:
        if len(self.inputs) > 1:
            raise DataError(
                f"The model has several inputs ({', '.join(repr(spec.name) for spec in self.inputs)}). "
                "Give a folder with a sub-folder named for each input, or .npz files with an array for each."
            )
        return self.inputs[0]


def _holds_arrays(path: Path) -> bool:
    return is_array(sample_files(path)[0] if path.is_dir() else path.name)
