"""Loads the libraries that every command needs, once its arguments are known to be right."""

import atexit
import gc
import sys
from importlib import import_module

_LIBRARIES = ("onnx", "onnx_ir")
# A graph is many small objects that all stay alive, and by default Python looks them over after every 700.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def load_libraries() -> None:
    """Imports make objects that live to the end, so the collector is kept off them, now and later."""
    if all(name in sys.modules for name in _LIBRARIES):
        return
    gc.disable()
    try:
        for name in _LIBRARIES:
            import_module(name)
        gc.freeze()
        atexit.register(gc.freeze)  # Python would search all objects for cycles once more as it ends.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    finally:
        gc.enable()
