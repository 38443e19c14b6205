"""The targets by name, and the choice among them."""

from collections.abc import Callable
from pathlib import Path

from quantkit.errors import OptionError
from quantkit.files import PathLike
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.targets.acl.target import Acl
from quantkit.targets.acl.tflite import AclTflite
from quantkit.targets.ethos_u.target import EthosU
from quantkit.targets.litert.target import Litert, is_past_the_cliff
from quantkit.targets.portable import Portable
from quantkit.targets.qnn.target import Qnn
from quantkit.targets.target import Target
from quantkit.targets.tflite.target import Tflite
from quantkit.targets.weights_only import WeightsOnly

TARGETS = {target.name: target for target in (Portable(), Acl(), Qnn(), WeightsOnly())}
_TFLITE_TARGETS = {target.name: target for target in (Litert, AclTflite, EthosU)}


class _AclOrLitert(AclTflite):
    """With no target named: the file that every runtime takes if it is all int8 and fast, and else LiteRT's own."""

    def for_model(self, place: Callable[[Target], Placement]) -> Target:
        placement = place(self)
        # Integer inputs and outputs are asked for an NPU, which has no such cliff.
        is_slow = self.io_type == "float32" and any(map(is_past_the_cliff, placement.roles))
        return Litert(self.io_type) if placement.formless or is_slow else self

    def if_broken(self) -> Target:
        return Litert(self.io_type)


def choose_target(options: QuantizationOptions, output: PathLike | None, stated: bool) -> Target:
    """The target that the options and the output's ending ask for. `stated` is whether the user named one."""
    is_tflite = options.target not in TARGETS or (output is not None and Path(output).suffix.lower() == Tflite.suffix)
    target = _tflite_target(options, stated) if is_tflite else TARGETS[options.target]
    if options.io_type not in (None, "float32") and not is_tflite:
        raise OptionError("--io-type is for .tflite files. End the output in .tflite, or leave the option out.")
    if options.has_wide_activations and not target.wide_activations:
        raise OptionError(
            f"Only the targets qnn and ethos-u have 16-bit activations. Leave out --activations {options.activations}, "
            "or give one of those."
        )
    target.check(options)
    return TARGETS[WeightsOnly.name] if options.weights_only else target


def _tflite_target(options: QuantizationOptions, stated: bool) -> Tflite:
    if not stated:
        return EthosU(options.io_type or "float32") if options.has_wide_activations else _AclOrLitert(options.io_type)
    if options.target not in _TFLITE_TARGETS:
        raise OptionError(
            f"--target {options.target} writes an .onnx file. For a .tflite file, leave it out or give one of "
            f"{', '.join(_TFLITE_TARGETS)}."
        )
    return _TFLITE_TARGETS[options.target](options.io_type)
