"""Loads the libraries that every command needs, once its arguments are known to be right."""

import gc
import sys
from importlib import import_module

_LIBRARIES = ("onnx", "onnx_ir")


def load_libraries() -> None:
    """Imports make objects that live to the end, so the collector is kept off them, now and later."""
    if all(name in sys.modules for name in _LIBRARIES):
        return
    gc.disable()
    try:
        for name in _LIBRARIES:
            import_module(name)
        gc.freeze()
    finally:
        gc.enable()
