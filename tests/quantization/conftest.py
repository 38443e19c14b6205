from dataclasses import replace

import pytest

from quantkit.quantization.effort import EFFORTS


@pytest.fixture
def change_effort(monkeypatch):
    """Changes steps of the default effort for the rest of a test."""
    default = EFFORTS["default"]
    return lambda **steps: monkeypatch.setitem(EFFORTS, "default", replace(default, **steps))
