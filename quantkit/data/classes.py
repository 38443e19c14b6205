"""Maps labels, as numbers or as names, to the positions of a model's scores."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.errors import DataError, suggestion
from quantkit.options.data import DataOptions

MAX_LIST_BYTES = 256 * 2**20

# A comma or a point before three digits may group thousands, so 1.000 is not read as 1.
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}([.,](0{1,2}|0{4,}))?|\d([.,]\d+)?e\+\d\d", re.ASCII | re.IGNORECASE)
_SYNSET = re.compile(r"(n\d{8})\s+(.*)")


def whole_number(label: object) -> int | None:
    """The integer that a label spells, as 7, 7.0, 7,0 or 7.0e+00."""
    text = str(label).strip()
    if not _WHOLE_NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_list(path: Path) -> str:
    """The text of a list of labels or names."""
    try:
        if path.stat().st_size > MAX_LIST_BYTES:
            raise DataError(f"{path} is past the limit of {MAX_LIST_BYTES >> 20} MiB for a list. Is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class ClassIndex:
    """The classes of one model."""

    count: int
    first_label: int | None
    names: dict[str, set[int]]  # ImageNet has two classes each named crane and maillot.

    @classmethod
    def of(cls, count: int, options: DataOptions) -> "ClassIndex":
        names: dict[str, set[int]] = {}
        for position, line in enumerate(_class_names(options.class_names, count)):
            for name in _spellings(line):
                names.setdefault(_folded(name), set()).add(position)
        return cls(count, options.first_label, names)

    def knows(self, label: object) -> bool:
        """Whether this has the form of a label, which a header or a title has not."""
        return whole_number(label) is not None or _folded(label) in self.names

    def position(self, label: object, where: str) -> int:
        if positions := self.names.get(_folded(label)):
            if len(positions) > 1:
                raise DataError(f"{where}: the classes {sorted(positions)} are all named {label!r}. Use its number.")
            return min(positions)
        number, first = whole_number(label), self.first_label or 0
        if number is None and self.names:
            raise DataError(f"{where}: {label!r} is not among the class names.{suggestion(_folded(label), self.names)}")
        if number is None:
            raise DataError(f"{where}: {label!r} is not a class number. If it is a name, give --class-names FILE.")
        if not first <= number < first + self.count:
            from_one = number == self.count and self.first_label is None
            way_out = "If labels count from one, give --first-label 1." if from_one else "Are these the right labels?"
            raise DataError(
                f"{where}: the model has the classes {first} to {first + self.count - 1}, not {number}. {way_out}"
            )
        return number - first


def _class_names(given: Path | Iterable[Any] | None, count: int) -> list[str]:
    if given is None:
        return []
    lines = read_list(given).splitlines() if isinstance(given, Path) else map(str, given)
    names = [line.strip() for line in lines if line.strip()]
    if len(names) != count:
        raise DataError(f"There are {len(names)} class names for {count} scores. Give one name a line, and no header.")
    return names


def _spellings(line: str) -> set[str]:
    """'n01440764 tench, Tinca tinca' answers to the whole line, the synset, all its words and the first of them."""
    synset = _SYNSET.fullmatch(line)
    words = synset[2] if synset else line.strip('"')
    return {line, words, words.split(",")[0], synset[1] if synset else line}


def _folded(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold().replace("_", " ")
