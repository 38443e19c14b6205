"""Int8 post-training quantization of ONNX CNNs."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, on import, and otherwise sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from quantkit.analysis.comparison import compare as compare
    from quantkit.calibration.calibrate import calibrate as calibrate
    from quantkit.calibration.feeds import read_samples as read_samples
    from quantkit.calibration.table import CalibrationTable as CalibrationTable
    from quantkit.engine.compiler.compile import compile as compile
    from quantkit.engine.engine import Engine as Engine
    from quantkit.engine.gemm_conv2d import DepthwiseConv2d as DepthwiseConv2d
    from quantkit.engine.gemm_conv2d import FullyConnected as FullyConnected
    from quantkit.engine.gemm_conv2d import GemmConv2d as GemmConv2d
    from quantkit.errors import BudgetError as BudgetError
    from quantkit.errors import DataError as DataError
    from quantkit.errors import DeviceError as DeviceError
    from quantkit.errors import ModelError as ModelError
    from quantkit.errors import OptionError as OptionError
    from quantkit.errors import QuantkitError as QuantkitError
    from quantkit.graph.registry import Refusal as Refusal
    from quantkit.graph.registry import rewrite_rule as rewrite_rule
    from quantkit.numerics.affine import Affine as Affine
    from quantkit.quantization.quantize import quantize as quantize

# Public names load on first use, so that `quantkit --help` does not wait for numpy or ONNX.
_HOMES = {
    "Affine": "numerics.affine",
    "BudgetError": "errors",
    "CalibrationTable": "calibration.table",
    "DataError": "errors",
    "DepthwiseConv2d": "engine.gemm_conv2d",
    "DeviceError": "errors",
    "Engine": "engine.engine",
    "FullyConnected": "engine.gemm_conv2d",
    "GemmConv2d": "engine.gemm_conv2d",
    "ModelError": "errors",
    "OptionError": "errors",
    "QuantkitError": "errors",
    "Refusal": "graph.registry",
    "calibrate": "calibration.calibrate",
    "compare": "analysis.comparison",
    "compile": "engine.compiler.compile",
    "quantize": "quantization.quantize",
    "read_samples": "calibration.feeds",
    "rewrite_rule": "graph.registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
