import pytest


@pytest.fixture
def without_trial(monkeypatch):
    """`quantize` does not try its file on the simulator."""
    monkeypatch.setattr("quantkit.evaluation.npu.is_installed", lambda: False)
