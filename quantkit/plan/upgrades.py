"""The ways in which a file can buy precision, and what they cost."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """What an upgrade does to a node. The value is what the summary calls it."""

    FINER_WEIGHTS = "finer weights"
    CALL_SCALE = "a scale for each call"
    TOKEN_SCALE = "a scale for each token"
    COPIES = "copied channels"
    WIDE = "16 bits"
    FLOAT = "float"


class Cost(NamedTuple):
    """The time that an upgrade adds for each multiply-add of a node, and for each value that it reads or writes.

    The unit is the time of one int8 multiply-add.
    """

    per_mac: float
    per_value: float


# An upgrade that adds no time is always taken.
FREE = Cost(0, 0)
