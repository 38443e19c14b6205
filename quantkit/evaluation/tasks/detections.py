"""Detectors: how many of the float model's confident boxes the quantized one still finds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from quantkit.data.dataset import Feed
from quantkit.evaluation.intervals import share_interval
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Metric
from quantkit.evaluation.tasks.base import Counts, Outputs, Sample, Task, counted, unmeasured
from quantkit.evaluation.tasks.boxes import NO_BOXES, SCORE, best_first, matches, suppressed
from quantkit.numerics.affine import Array

# A confident box must stay above the second score, and is new if float has none above the third. With one threshold
# for all, any box close to it would count as an error.
CONFIDENT, STILL_FOUND, FAINT = 0.5, 0.45, 0.3
_STRIDES = (8, 16, 32, 64)
# Where rows of each width may hold their first corner, their score and their class.
_COLUMNS: dict[int, list[tuple[int, int, int | None]]] = {
    5: [(0, 4, None)],
    6: [(0, 4, 5), (2, 1, 0), (0, 5, 4)],
    7: [(1, 6, 5), (3, 2, 1), (1, 5, 6)],
}
LIST_WIDTHS = tuple(_COLUMNS)


class Detector(Task, ABC):
    """The metric is kept / (confident + new), over all samples' boxes."""

    @abstractmethod
    def boxes(self, sample: Sample) -> tuple[Array, Array]:
        """The float model's boxes and the quantized one's, best first."""

    def count(self, sample: Sample) -> Counts:
        expected, actual = self.boxes(sample)
        wanted, claimed = best_first(expected, CONFIDENT), best_first(actual, CONFIDENT)
        kept = matches(wanted, best_first(actual, STILL_FOUND))
        return Counts(confident=len(wanted), kept=kept, new=len(claimed) - matches(claimed, expected))

    def metric(self, counts: Counts) -> Metric:
        confident, kept, new = counts["confident"], counts["kept"], counts["new"]
        if not (boxes := confident + new):
            text = f"Neither model finds a box that scores over {CONFIDENT}, so the SQNR decides."
            return unmeasured("detection", "matched boxes", text)
        value = 100 * kept / boxes
        text = (
            f"{value:.1f}% of the boxes match: it keeps {kept:,} of the float model's "
            f"{counted(confident, 'box', 'boxes')} over {CONFIDENT}, and adds {new:,}."
        )
        interval = share_interval(1 - kept / boxes, boxes)
        return Metric("detection", "matched boxes", value, 100 - value, *interval, boxes, text)


@dataclass(frozen=True)
class YoloHead(Detector):
    """Along `axis`, each anchor has a centre and a size, perhaps an objectness, and class scores up to `stop`.

    If `on_grid`, centres are offsets from a cell and sizes are logarithms, both in strides, as YOLOX exports them.
    """

    output: str
    axis: int
    stop: int
    objectness: bool
    on_grid: bool

    def boxes(self, sample: Sample) -> tuple[Array, Array]:
        expected, actual = sample.expected[self.output], sample.actual[self.output]
        found = self._decoded(actual, sample.feed) if actual.shape == expected.shape else NO_BOXES
        return self._decoded(expected, sample.feed), found

    def covers(self, part: Part) -> bool:
        return part.output == self.output and part.start < self.stop

    @np.errstate(all="ignore")
    def _decoded(self, head: Array, feed: Feed) -> Array:
        rows = np.moveaxis(head, self.axis, -1).reshape(-1, head.shape[self.axis])
        scores = rows[:, 5 : self.stop] * rows[:, 4:5] if self.objectness else rows[:, 4 : self.stop]
        chosen = scores.max(axis=1) > FAINT
        centres, sizes, scores = rows[chosen, :2].astype(float), rows[chosen, 2:4].astype(float), scores[chosen]
        if self.on_grid:
            if (cells := _cells(feed, len(rows))) is None:
                return NO_BOXES
            centres, sizes = (centres + cells[chosen, :2]) * cells[chosen, 2:], np.exp(sizes) * cells[chosen, 2:]
        boxes = np.column_stack([centres - sizes / 2, centres + sizes / 2, scores.max(axis=1), scores.argmax(axis=1)])
        return suppressed(best_first(boxes, FAINT))


def _cells(feed: Feed, anchors: int) -> Array | None:
    """Each anchor's column, row and stride, if the usual strides give as many for this input."""
    shape = max(feed.values(), key=np.size).shape
    height, width = (1, 1, *(shape[:-1] if shape[-1] <= 4 else shape))[-2:]
    cells = np.zeros((0, 3))
    for stride in _STRIDES:
        rows, columns = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        cells = np.vstack([cells, np.column_stack([columns, rows, np.full(len(rows), stride)])])
        if len(cells) == anchors:
            return cells
    return None


@dataclass(frozen=True)
class BoxList(Detector):
    """Finished detections: one output of rows, or an output of corners and then those of scores and classes."""

    outputs: tuple[str, ...]

    def boxes(self, sample: Sample) -> tuple[Array, Array]:
        expected, actual = self._table(sample.expected), self._table(sample.actual)
        # Exporters order the columns as they like, and an example may be empty, so the values tell each time.
        known = expected if expected.any() else actual
        for corner, score, label in _COLUMNS[known.shape[1]]:
            whole = label is None or np.array_equal(known[:, label], known[:, label].round())
            if whole and np.all(np.abs(known[:, score]) <= 1):
                return _arranged(expected, corner, score, label), _arranged(actual, corner, score, label)
        return NO_BOXES, NO_BOXES

    def covers(self, part: Part) -> bool:
        return part.output in self.outputs

    def _table(self, outputs: Outputs) -> Array:
        first, *others = (outputs[name].astype(float) for name in self.outputs)
        rows = first.reshape(-1, 4 if others else first.shape[-1])
        return np.column_stack([rows, *(np.resize(column, len(rows)) for column in others)])


def _arranged(table: Array, corner: int, score: int, label: int | None) -> Array:
    labels = np.zeros(len(table)) if label is None else table[:, label]
    boxes = np.insert(np.column_stack([table[:, corner : corner + 4], labels]), SCORE, table[:, score], axis=1)
    return best_first(boxes, FAINT)
