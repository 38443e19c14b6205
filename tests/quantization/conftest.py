from dataclasses import replace

import pytest

from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.planning import Planner


@pytest.fixture
def change_effort(monkeypatch):
    """Changes steps of the default effort for the rest of a test."""
    default = EFFORTS["default"]
    return lambda **steps: monkeypatch.setitem(EFFORTS, "default", replace(default, **steps))


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made beyond the plain one, in turn."""
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: made.append(plan(*given)) or made[-1])
    return made
