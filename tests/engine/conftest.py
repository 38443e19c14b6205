import os

import pytest

from quantkit.errors import DeviceError


@pytest.fixture(scope="session")
def gpu():
    """The best adapter, which may be Mesa's software one. CI must have one."""
    try:
        from quantkit.engine.kernels.gpu.device import open_device

        return open_device()
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def threads_for_any_work(monkeypatch):
    """The test models are too small to be given a second thread otherwise."""
    monkeypatch.setattr("quantkit.engine.runtime.stages.CYCLES_A_THREAD", 1)
