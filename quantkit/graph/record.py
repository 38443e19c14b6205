"""The metadata entry in which a file says which target it was made for."""

import onnx_ir as ir

TARGET_KEY = "quantkit.target"


def recorded_target(model: ir.Model) -> str | None:
    """The target's name. Other tools' files have none."""
    return model.metadata_props.get(TARGET_KEY)
