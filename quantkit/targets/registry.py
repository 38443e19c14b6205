"""The targets by name."""

from quantkit.options.quantization import QuantizationOptions
from quantkit.targets.acl.target import Acl
from quantkit.targets.portable import Portable
from quantkit.targets.target import Target
from quantkit.targets.weights_only import WeightsOnly

TARGETS = {target.name: target for target in (Portable(), Acl(), WeightsOnly())}


def choose_target(options: QuantizationOptions) -> Target:
    """The target that the options ask for, once it has accepted them."""
    TARGETS[options.target].check(options)
    return TARGETS[WeightsOnly.name if options.weights_only else options.target]
