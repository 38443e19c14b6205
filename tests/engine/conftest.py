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
