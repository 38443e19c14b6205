"""The ways in which a file can buy precision, and what they cost."""

from dataclasses import dataclass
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
    WIDE_WEIGHTS = "wider stored weights"


# Of two at one layer, the later one counts.
RUN_TIME_SCALES = (Kind.CALL_SCALE, Kind.TOKEN_SCALE)


@dataclass(frozen=True)
class Upgrade:
    """More precision at the node of this name. Copies come in blocks: the `block`-th is of these `channels`."""

    kind: Kind
    node: str
    block: int = 0
    channels: tuple[int, ...] = ()


Upgrades = frozenset[Upgrade]


def nodes_with(upgrades: Upgrades, kind: Kind) -> set[str]:
    """The names of the nodes that have an upgrade of this kind."""
    return {upgrade.node for upgrade in upgrades if upgrade.kind is kind}


class Cost(NamedTuple):
    """The time that an upgrade adds for each multiply-add of a node, and for each value that it reads or writes.

    The unit is the time of one int8 multiply-add.
    """

    per_mac: float
    per_value: float


# An upgrade that adds no time is always taken.
FREE = Cost(0, 0)
