import numpy as np
import pytest

from quantkit.data.dataset import InputSpec, open_dataset
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve


@pytest.fixture
def dataset():
    """Opens data for one input `x` of this shape, or for a dict of input name to (shape, type)."""

    def open_for(source, shape, dtype="float32", classes=None, **options):
        inputs = shape if isinstance(shape, dict) else {"x": (shape, dtype)}
        specs = [InputSpec(name, np.dtype(dtype), shape) for name, (shape, dtype) in inputs.items()]
        return open_dataset(source, specs, *resolve(options, DataOptions), classes=classes)

    return open_for


@pytest.fixture
def stacked(dataset):
    """All real samples of input `x` in one array."""

    def read(*arguments, **options):
        return np.concatenate([batch.real(batch.feed["x"]) for batch in dataset(*arguments, **options)])

    return read
