"""A table's entries as JSON. People edit these files, so every value is checked and each fault is named."""

import json
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from quantkit.calibration.tensor_range import TensorRange
from quantkit.errors import suggestion
from quantkit.numerics.affine import Array

_REQUIRED_KEYS = ("low", "high", "shape")
_CHANNEL_KEYS = ("channel_low", "channel_high", "channel_mean", "channel_variance")


def entry_text(name: str, entry: TensorRange) -> str:
    """One line a figure, each number in the fewest digits that give the same float32 back."""
    fields = {"low": str(np.float32(entry.low)), "high": str(np.float32(entry.high)), "shape": str(list(entry.shape))}
    if entry.channel_low is not None:
        fields |= {key: f"[{', '.join(getattr(entry, key).astype(str))}]" for key in _CHANNEL_KEYS}
    lines = ",\n".join(f'      "{key}": {text}' for key, text in fields.items())
    return f"    {json.dumps(name, ensure_ascii=False)}: {{\n{lines}\n    }}"


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, json would silently keep the last of two equal keys."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times.")
    return dict(pairs)


def check_keys(record: Any, required: Collection[str], optional: Collection[str], where: str) -> None:
    """Raise ValueError unless `record` is an object with just such keys."""
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object.")
    for key in record:
        if key not in required and key not in optional:
            raise ValueError(f"{where} has the unknown key {key!r}.{suggestion(key, [*required, *optional])}")
    for key in required:
        if key not in record:
            raise ValueError(f"{where} lacks the key {key!r}.")


def parse_entry(name: str, record: Any) -> TensorRange:
    """The entry, or a ValueError that says what is wrong with it."""
    where = f"tensor {name!r}"
    check_keys(record, _REQUIRED_KEYS, _CHANNEL_KEYS, where)
    low, high = (float(_numbers([record[key]], f"{key!r} of {where}")[0]) for key in ("low", "high"))
    if low > high:
        raise ValueError(f"{where} has 'low' {low:g} above 'high' {high:g}.")
    sizes = _numbers(record["shape"], f"'shape' of {where}")
    if (sizes < 0).any() or (sizes % 1).any():
        raise ValueError(f"'shape' of {where} is not a list of sizes.")
    return TensorRange(low, high, tuple(map(int, record["shape"])), *_channel_figures(record, where))


def _channel_figures(record: dict[str, Any], where: str) -> list[Array]:
    if record.keys().isdisjoint(_CHANNEL_KEYS):
        return []
    check_keys(record, _CHANNEL_KEYS, _REQUIRED_KEYS, where)
    figures = [_numbers(record[key], f"{key!r} of {where}") for key in _CHANNEL_KEYS]
    for key, figure in zip(_CHANNEL_KEYS, figures, strict=True):
        if record["shape"][1:2] != [figure.size]:
            raise ValueError(f"{key!r} of {where} has {figure.size} values, not one a channel of {record['shape']}.")
    low, high, _, variance = figures
    if (low > high).any():
        raise ValueError(f"{where} has 'channel_low' above 'channel_high' in channel {np.argmax(low > high)}.")
    if (variance < 0).any():
        raise ValueError(f"{where} has a negative 'channel_variance' in channel {np.argmax(variance < 0)}.")
    return figures


def _numbers(values: Any, where: str) -> Array:
    if not isinstance(values, list):
        raise ValueError(f"{where} is not a list of numbers.")
    largest = float(np.finfo(np.float32).max) * (1 + 2**-25)
    for value in values:
        if type(value) not in (int, float) or not abs(value) < largest:
            raise ValueError(f"{where} holds {json.dumps(value)[:40]} where a finite number belongs.")
    return np.array(values, np.float32)
