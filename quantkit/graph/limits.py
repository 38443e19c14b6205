"""The largest models that quantkit takes. Each limit is far above any real CNN."""

import math
from collections.abc import Iterable

from quantkit.errors import ModelError

MAX_NODES = 100_000
MAX_NESTING = 16
MAX_TENSOR_ELEMENTS = 2**31


def check_tensor_size(name: str | None, dims: Iterable[object]) -> None:
    """Refuse a tensor whose known sizes alone pass the limit."""
    sizes = [dim for dim in dims if isinstance(dim, int) and dim >= 0]
    if math.prod(sizes) > MAX_TENSOR_ELEMENTS:
        raise ModelError(
            f"Tensor {name!r} has {' x '.join(map(str, sizes))} elements, over the limit of {MAX_TENSOR_ELEMENTS:,}. "
            "Export the model with a smaller batch or input size."
        )


def check_graph_size(nodes: int, nesting: int) -> None:
    """Refuse a graph with too many nodes, or with bodies and functions nested too deeply."""
    if nodes > MAX_NODES:
        raise ModelError(f"The model has more than {MAX_NODES:,} nodes, which is the limit. Split it into parts.")
    if nesting > MAX_NESTING:
        raise ModelError(
            f"The model nests bodies or functions more than {MAX_NESTING} deep, which is the limit, or a function "
            "calls itself. Export it with flatter control flow."
        )
