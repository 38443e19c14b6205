"""The errors that users can cause. Each message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class QuantkitError(Exception):
    """Base of every error that the command line shows without a traceback."""


class OptionError(QuantkitError, ValueError):
    """An option, or a combination of options, that cannot be honoured."""


class DataError(QuantkitError, ValueError):
    """Samples, labels or a calibration table that cannot be used."""


class ModelError(QuantkitError, ValueError):
    """A model or layer that cannot be read, rewritten or run."""


class BudgetError(QuantkitError):
    """No model meets the accuracy that was asked for."""


class DeviceError(QuantkitError):
    """A GPU or cluster that is missing or cannot be reached."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing when none is near."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
