"""The one registry of rewrite rules, keyed by domain and op type."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.errors import OptionError
from quantkit.graph.builder import Builder

Replacement = ir.Value | Sequence[ir.Value] | None
Rewrite = Callable[[ir.Node, Builder], Replacement]

ANY_OP = "*"


class Refusal(Exception):
    """Raised by a rule whose pattern matches but which cannot apply. The message is the reason."""


@dataclass(frozen=True)
class Rule:
    """A rewrite, and whether it waits until the others have settled."""

    rewrite: Rewrite
    late: bool

    @property
    def name(self) -> str:
        return getattr(self.rewrite, "__name__", repr(self.rewrite))

    @property
    def built_in(self) -> bool:
        return str(self.rewrite.__module__).startswith("quantkit.graph.")


_RULES: defaultdict[tuple[str, str], list[Rule]] = defaultdict(list)


def rewrite_rule(*op_types: str, domain: str = "", late: bool = False) -> Callable[[Rewrite], Rewrite]:
    """Register a function that rewrites nodes of these types whenever a model is normalized.

    The function takes the node and a `Builder`. It returns the values that replace the node's outputs, returns None
    if the node is not its business, or raises `Refusal` with the reason why it cannot apply. It changes nothing itself.

        @quantkit.rewrite_rule("Mish", domain="com.example")
        def mish(node, build):
            (x,) = node.inputs
            return build.op("Mul", x, build.op("Tanh", build.op("Softplus", x)))

    A `late` rule waits until no other fires, so that it does not take apart a pattern that they would recognise.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise OptionError('A rule needs the op types that it rewrites, as in @rewrite_rule("Mish", domain="...").')

    def register(rewrite: Rewrite) -> Rewrite:
        for op_type in op_types:
            rules = _RULES["" if domain == "ai.onnx" else domain, op_type]
            # The newest of the user's rules goes first, so that running a notebook cell again takes effect.
            rules.insert(0, Rule(rewrite, late))
            rules.sort(key=lambda rule: rule.name if rule.built_in else "")
        return rewrite

    return register


def rules_for(node: ir.Node) -> list[Rule]:
    """The rules to try on a node, in order."""
    rules = [*_RULES.get((node.domain, ANY_OP), ()), *_RULES.get((node.domain, node.op_type), ())]
    return sorted(rules, key=lambda rule: rule.built_in)
