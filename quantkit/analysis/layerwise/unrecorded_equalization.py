"""Equalization that another tool has applied without leaving a record.

A gain fitted to a tensor would also explain away a wrong scale. The two differ in what comes next: the readers of an
equalized tensor undo its factors, and those of a wrong one do not. So factors count only if, with them, the layers on
both sides of the tensor come right.
"""

from collections.abc import Collection, Mapping

from quantkit.analysis.layerwise.statistics import LayerStatistics
from quantkit.numerics.affine import Array

_EXPLAINED_SHARE = 0.5
_SUSPECT_DB, _RIGHT_DB, _BETTER_BY_DB = 25.0, 15.0, 3.0

Readers = Mapping[str, Collection[str]]


def suspected_factors(
    statistics: Mapping[str, LayerStatistics], readers: Readers, outputs: Collection[str]
) -> dict[str, Array]:
    """Factors worth a trial, by checkpoint. `readers` gives the layers that read each one."""
    factors = {}
    for name, stats in statistics.items():
        if name in outputs or stats.result.factors is not None or not readers[name]:
            continue
        fit = stats.channel_gains()
        around = (statistics[layer].own_sqnr_db for layer in (name, *readers[name]))
        if fit and fit[1] > _EXPLAINED_SHARE and max(around) < _SUSPECT_DB:
            factors[name] = fit[0]
    return factors


def confirmed(
    suspects: Collection[str],
    plain: Mapping[str, LayerStatistics],
    trial: Mapping[str, LayerStatistics],
    readers: Readers,
) -> set[str]:
    """The suspects that pass. Those that share a layer stand or fall together."""
    needed = {name: max(_RIGHT_DB, stats.own_sqnr_db + _BETTER_BY_DB) for name, stats in plain.items()}
    wrong = {name for name, stats in trial.items() if stats.own_sqnr_db < needed[name]}
    passing = set(suspects)
    while failing := {name for name in passing if not wrong.isdisjoint((name, *readers[name]))}:
        passing -= failing
        wrong.update(layer for name in failing for layer in (name, *readers[name]))
    return passing
