"""The metadata entries in which a file says which target it was made for."""

from typing import Literal

import onnx_ir as ir

TARGET_KEY = "quantkit.target"
ROUNDING_KEY = "quantkit.rounding"

Rounding = Literal["acl", "onnx"]


def recorded_target(model: ir.Model) -> str | None:
    """The target's name. Other tools' files have none."""
    return model.metadata_props.get(TARGET_KEY)


def recorded_rounding(model: ir.Model) -> Rounding:
    """Whose Mul, pools and tables the file's scales were chosen for. In a file of 0.2.0, the target says that."""
    return "acl" if model.metadata_props.get(ROUNDING_KEY, recorded_target(model)) == "acl" else "onnx"
