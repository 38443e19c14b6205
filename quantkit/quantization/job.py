"""What every step of one quantization is given."""

from concurrent.futures import Executor
from dataclasses import dataclass

from quantkit.data.progress import Progress
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.effort import Effort


@dataclass(frozen=True)
class Job:
    """The user's options, how hard to work, the threads to work on, and where to say how far the work is."""

    options: QuantizationOptions
    effort: Effort
    pool: Executor
    progress: Progress
