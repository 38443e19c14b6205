"""The one way in which JSON, which has neither, spells an infinity or a NaN."""

import json
from typing import Any

# A number, so that scripts can still compare a figure in dB with a threshold.
_SPELLINGS = {"Infinity": 999.0, "-Infinity": -999.0, "NaN": None}


def strict(value: Any) -> Any:
    """A copy of plain data that every JSON parser accepts."""
    return json.loads(json.dumps(value), parse_constant=_SPELLINGS.get)
