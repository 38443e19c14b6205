"""Reads a CSV or text list of labels, by file name or in order."""

import csv
import io
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.classes import ClassIndex, read_list, whole_number
from quantkit.data.folders import is_array, is_image
from quantkit.errors import DataError

LABEL_HEADERS = ("label", "labels", "class", "classid", "classindex", "classidx", "target", "category", "y")
NAME_COLUMNS = 16  # File names are looked for in this many columns.
HEADER_ROWS = 20


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class LabelList:
    """The rows of a list, without its header, blank lines and comments."""

    def __init__(self, path: Path, classes: ClassIndex) -> None:
        self._path, self._classes = path, classes
        try:
            self._rows = _split(read_list(path), classes)
        except csv.Error as error:
            raise DataError(f"{path} is not a list of labels: {error}.") from None
        header = next((at for at, row in enumerate(self._rows[:HEADER_ROWS]) if self._is_header(row)), None)
        self._headed_column = None if header is None else _headed_column(self._rows[header])
        self._has_header = header is not None
        self._rows = self._rows if header is None else self._rows[header + 1 :]
        if not self._rows:
            raise DataError(f"{path} holds no labels.")
        self._columns = sorted({column for row in self._rows for column, cell in enumerate(row.cells) if cell})

    def by_name(self, files: Sequence[str]) -> list[int] | None:
        """The label of each file, or None if the list does not name files. Rows for other files are passed over."""
        finder = _FileFinder(files)
        candidates = [column for column in self._columns[:NAME_COLUMNS] if column != self._headed_column]
        found = {column: [finder.find(row.cell(column)) for row in self._rows] for column in candidates}
        name_column = max(found, key=lambda column: len(set(found[column]) - {()}), default=None)
        if len(self._columns) < 2 or name_column is None or not any(found[name_column]):
            return None
        rows = [(row, matches) for row, matches in zip(self._rows, found[name_column], strict=True) if matches]
        column = self._label_column([row for row, _ in rows], besides=name_column)
        labels: dict[int, int] = {}
        for row, matches in rows:
            if len(matches) > 1:
                raise DataError(
                    f"{self._where(row)}: {row.cell(name_column)!r} could be {files[matches[0]]} or "
                    f"{files[matches[1]]}. Give the path from the data folder."
                )
            label = self._label(row, column)
            if labels.setdefault(matches[0], label) != label:
                raise DataError(f"{self._where(row)}: {files[matches[0]]} already has another label. Keep one.")
        if missing := [file for index, file in enumerate(files) if index not in labels]:
            raise DataError(f"{self._path} has no label for {missing[0]} ({len(missing)} in all). Add or remove them.")
        return [labels[index] for index in range(len(files))]

    def in_order(self, files: Sequence[str]) -> list[int]:
        """The labels from top to bottom, for the samples of these files, or of an array if there are none."""
        if len(self._rows) == 1 and not self._has_header and all(map(self._classes.knows, self._rows[0].cells)):
            return [self._label(self._rows[0], column) for column in self._columns]
        # A header of other words, or a title, is whatever stands above the first label.
        start = next((at for at, row in enumerate(self._rows) if any(map(self._classes.knows, row.cells))), -1)
        rows = self._rows if self._has_header else self._rows[start:]
        column = self._label_column(rows, besides=None)
        self._check_is_order(rows, column, files)
        return [self._label(row, column) for row in rows]

    def _check_is_order(self, rows: list[_Row], column: int, files: Sequence[str]) -> None:
        """Names that match no file, or row numbers out of order, show that the order of the rows means nothing."""
        for other in set(self._columns) - {column}:
            cells = [row.cell(other) for row in rows]
            numbers = [number for number in map(whole_number, cells) if number is not None]
            if len(numbers) == len(set(numbers)) == len(rows) and numbers != sorted(numbers) and other < column:
                raise DataError(f"{self._path}: the rows are numbered out of order. Sort them as the samples are.")
            if files and not numbers and any(cells) and (other < column or is_image(cells[0]) or is_array(cells[0])):
                raise DataError(f"{self._path} names files such as {cells[0]!r}, but the data has {files[0]!r}.")

    def _is_header(self, row: _Row) -> bool:
        return any(map(_is_label_header, row.cells)) and not any(map(self._classes.knows, row.cells))

    def _label_column(self, rows: list[_Row], besides: int | None) -> int:
        filled = [column for column in self._columns if column != besides and any(row.cell(column) for row in rows)]
        if self._headed_column is not None and self._headed_column in filled:
            return self._headed_column
        likely = [column for column in filled if any(self._classes.knows(row.cell(column)) for row in rows)] or filled
        if len(likely) != 1:
            problem = "several columns could hold the labels" if likely else "no column holds labels"
            raise DataError(f"{self._where(rows[0])}: {problem}. Give the right one the header 'label'.")
        return likely[0]

    def _label(self, row: _Row, column: int) -> int:
        if not row.cell(column):
            raise DataError(f"{self._where(row)}: the label is missing.")
        return self._classes.position(row.cell(column), self._where(row))

    def _where(self, row: _Row) -> str:
        return f"{self._path}, line {row.line}"


def _headed_column(header: _Row) -> int | None:
    headed = [column for column, cell in enumerate(header.cells) if _is_label_header(cell)]
    return headed[0] if len(headed) == 1 else None


def _is_label_header(cell: str) -> bool:
    return "".join(filter(str.isalpha, cell.lower())) in LABEL_HEADERS and not any(map(str.isdigit, cell))


def _split(text: str, classes: ClassIndex) -> list[_Row]:
    """Split at the first separator that most lines have: tab, semicolon, comma, then the last space."""
    lines = [line.strip(" ") for line in text.split("\n")]
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    separators = Counter(mark for line in filled if not classes.knows(line) for mark in "\t;, " if mark in line)
    separator = next((mark for mark in "\t;, " if 2 * separators[mark] > len(filled)), "\t")
    if separator == " ":
        rows = [_Row(number, _at_spaces(line, classes)) for number, line in enumerate(lines, 1)]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [row for row in rows if any(row.cells) and not _is_comment(row.cells[0])]


def _at_spaces(line: str, classes: ClassIndex) -> list[str]:
    """File names and class names may hold spaces of their own."""
    words = line.split()
    if all(whole_number(word) is not None for word in words):
        return words
    for count in range(1, len(words)):
        name, label = line.rsplit(None, len(words) - count)[0], " ".join(words[count:])
        if is_image(name) or is_array(name) or classes.knows(label):
            return [name, label]
    return [word.strip('"') for word in line.split(None, 1)]


def _is_comment(cell: str) -> bool:
    return cell.startswith("#") and not (is_image(cell) or is_array(cell))


class _FileFinder:
    """Finds files by a path that is longer or shorter than their own, with or without the extension."""

    def __init__(self, files: Sequence[str]) -> None:
        self._exact: dict[str, tuple[int, ...]] = {}
        self._by_ending: dict[str, tuple[int, ...]] = {}
        for index, file in enumerate(files):
            path = unicodedata.normalize("NFC", file)
            for spelling in (path, posixpath.splitext(path)[0]):
                _remember(self._exact, spelling, index)
                for ending in _endings(spelling)[1:]:
                    _remember(self._by_ending, ending, index)

    def find(self, cell: str) -> tuple[int, ...]:
        """The index of the file, or two indices if the name is ambiguous."""
        path = cell.strip('"').replace("\\", "/").removeprefix("./")
        return next((self._exact[end] for end in _endings(path) if end in self._exact), self._by_ending.get(path, ()))


def _remember(indices: dict[str, tuple[int, ...]], key: str, index: int) -> None:
    indices[key] = (*indices.get(key, ()), index)[:2]


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
