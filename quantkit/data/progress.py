"""How long jobs tell their caller where they are."""

from collections.abc import Callable

# Called with the stage, the steps done, and the steps in all if that is known.
Progress = Callable[[str, int, int | None], None]
