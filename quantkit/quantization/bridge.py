"""Only until the .tflite targets have moved to the new interface."""

from dataclasses import replace
from typing import Any

from quantkit.graph.edit import is_op
from quantkit.graph.fixing import with_fixed_shapes
from quantkit.plan.placement import Role
from quantkit.targets import registry
from quantkit.targets.tflite.facts import file_of
from quantkit.targets.tflite.write import to_network


def choose_target(options: Any, output: Any, stated: bool) -> Any:
    old: Any = registry.AclTflite
    if hasattr(old, "folds_weights"):
        options = replace(options, io_type=options.io_type or "float32")
        old.runtime, old.fixes_shapes, old.stored_bits, old.costs = "litert", True, (), {}
        old.ends_in_float = lambda *_: False
        old.role = lambda self, node: Role.ARITHMETIC if is_op(node, *old.further_ops) else registry.Acl().role(node)
        old.file = lambda self, m, s: file_of(m, to_network(with_fixed_shapes(m, s), self.io_type), self.io_type)
    return registry.choose_target(options, output, stated)
