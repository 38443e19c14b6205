"""How activation ranges are chosen."""

from dataclasses import dataclass
from typing import Literal

from quantkit.errors import OptionError
from quantkit.options.declare import option

Method = Literal["auto", "minmax", "percentile", "entropy", "mse"]
DEFAULT_PERCENTILE = 99.999


@dataclass(frozen=True)
class CalibrationOptions:
    """The range method and its parameter."""

    method: Method | None = option(None, "How activation ranges are chosen (auto, or minmax with --effort fast).")
    percentile: float | None = option(
        None,
        f"Percent of values that the percentile method keeps within each end of a range ({DEFAULT_PERCENTILE}).",
        minimum=50,
        maximum=100,
    )
    check_units: bool = option(
        True, "Stop if a few pictures are in 0..255 units among normalized ones, or the reverse."
    )

    def __post_init__(self) -> None:
        if self.percentile is not None and self.method is None:
            object.__setattr__(self, "method", "percentile")
        if self.percentile is not None and self.method != "percentile":
            raise OptionError(f"--percentile belongs to --method percentile, not to {self.method}. Leave one out.")
