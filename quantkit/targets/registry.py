"""The targets by name."""

from pathlib import Path

from quantkit.errors import OptionError
from quantkit.files import PathLike
from quantkit.options.quantization import QuantizationOptions
from quantkit.targets.acl.target import Acl
from quantkit.targets.acl.tflite import AclTflite
from quantkit.targets.portable import Portable
from quantkit.targets.qnn.target import Qnn
from quantkit.targets.target import Target
from quantkit.targets.weights_only import WeightsOnly

TARGETS = {target.name: target for target in (Portable(), Acl(), Qnn(), WeightsOnly())}


def choose_target(options: QuantizationOptions, output: PathLike | None, stated: bool) -> Target:
    """The target that the options and the output's ending ask for. `stated` is whether the user named one."""
    if options.activations == "uint16" and not TARGETS[options.target].wide_activations:
        raise OptionError("Only --target qnn has 16-bit activations. Leave out --activations uint16, or give that.")
    if output is not None and Path(output).suffix.lower() == AclTflite.suffix:
        if stated and options.target != AclTflite.name:
            raise OptionError(f"A .tflite file is for the acl target. Leave out --target {options.target}.")
        (target := AclTflite(options.io_type)).check(options)
        return target
    if options.io_type != "float32":
        raise OptionError("--io-type is for .tflite files. End the output in .tflite, or leave the option out.")
    TARGETS[options.target].check(options)
    return TARGETS[WeightsOnly.name if options.weights_only else options.target]
