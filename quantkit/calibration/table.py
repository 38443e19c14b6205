"""The calibration table: the activation ranges of one model, kept between `calibrate` and `quantize`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from quantkit.calibration.table_entries import check_keys, entry_text, parse_entry, without_repeats
from quantkit.calibration.tensor_range import TensorRange as TensorRange
from quantkit.errors import DataError, suggestion
from quantkit.files import PathLike, atomic_write
from quantkit.graph.load import ModelSource, fingerprint, load

FORMAT = "quantkit.calibration"
VERSION = 1
_HEADER_TYPES = {"version": Real, "model": str, "method": str, "samples": Real, "tensors": dict}


@dataclass(frozen=True, eq=False)
class CalibrationTable:
    """Ranges by tensor name. `fingerprint` is that of the model as the user gave it, before any rewriting."""

    fingerprint: str
    method: str
    samples: int
    tensors: dict[str, TensorRange] = field(repr=False)
    percentile: float | None = None

    def check(self, model: ModelSource) -> None:
        """Refuse a model other than the one that was calibrated."""
        if fingerprint(load(model)) != self.fingerprint:
            raise DataError(
                "The calibration table was made for another model, or for other weights of this one. "
                "Run `quantkit calibrate` on this model."
            )

    def require(self, names: Iterable[str]) -> None:
        """Refuse to go on without the ranges of these tensors."""
        wanted = dict.fromkeys(names)
        for name in wanted:
            if name not in self.tensors:
                misspelt = suggestion(name, self.tensors.keys() - wanted).replace("Did you mean", "Is it now called")
                raise DataError(
                    f"The calibration table has no range for tensor {name!r}.{misspelt} "
                    "Put the entry back, or run `quantkit calibrate` again."
                )

    def to_json(self) -> str:
        """The text of the table's file."""
        header = {"format": FORMAT, "version": VERSION, "model": self.fingerprint, "method": self.method}
        header |= {"percentile": self.percentile, "samples": self.samples}
        head = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in header.items() if value is not None)
        entries = ",\n".join(entry_text(name, entry) for name, entry in self.tensors.items())
        return f'{{\n{head}  "tensors": {{\n{entries}\n  }}\n}}\n'

    def save(self, path: PathLike, inputs: Iterable[object] = ()) -> None:
        """Write the table atomically, and never over one of `inputs`."""
        with atomic_write(path, inputs=inputs) as file:
            file.write(self.to_json().encode())

    @classmethod
    def load(cls, path: PathLike) -> "CalibrationTable":
        """Read a table, checking every value."""
        if Path(path).is_dir() or Path(path).suffix.lower() in (".npy", ".npz"):
            raise DataError(f"{path} is not a table from `quantkit calibrate`. Give samples with --data instead.")
        try:
            record = json.loads(Path(path).read_bytes(), object_pairs_hook=without_repeats)
            _check_header(record)
            tensors = {name: parse_entry(name, entry) for name, entry in record["tensors"].items()}
        except OSError as error:
            raise DataError(f"Cannot read the calibration table {path}: {error.strerror}.") from error
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DataError(
                f"The calibration table {path} is not valid JSON in UTF-8 ({error}). "
                "Correct it, or run `quantkit calibrate` again."
            ) from error
        except ValueError as error:
            raise DataError(
                f"Cannot use the calibration table {path}: {error} Correct it, or run `quantkit calibrate` again."
            ) from error
        return cls(record["model"], record["method"], int(record["samples"]), tensors, record.get("percentile"))


def _check_header(record: Any) -> None:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}", so it is not one of quantkit\'s.')
    version = record.get("version")
    if isinstance(version, int | float) and version > VERSION:
        raise ValueError(f"it has version {version}, which needs a later quantkit: this one reads version {VERSION}.")
    check_keys(record, ["format", *_HEADER_TYPES], ["percentile"], "the file")
    for key, expected in _HEADER_TYPES.items():
        if not isinstance(record[key], expected) or (expected is Real and record[key] % 1):
            raise ValueError(f"{key!r} cannot be {json.dumps(record[key])[:40]}.")
