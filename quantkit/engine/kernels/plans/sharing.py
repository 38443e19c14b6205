"""What all programs of an operator share, whatever their shapes: packed weights and tables."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_made: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


def once(make: Callable[..., T], operator: object, *settings: Hashable) -> T:
    """make(operator, *settings), which is kept as long as the operator lasts."""
    known, key = _made.setdefault(operator, {}), (make, *settings)
    if key not in known:
        known[key] = make(operator, *settings)
    made: T = known[key]
    return made
