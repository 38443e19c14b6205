"""Applies rules to a model until none fires."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph import rules as built_in_rules
from quantkit.graph.builder import Builder
from quantkit.graph.edit import all_nodes, bodies, describe, dims, is_op, is_used, name_of, remove_if_unused
from quantkit.graph.names import Names
from quantkit.graph.registry import Refusal, Rule, rules_for
from quantkit.graph.shapes import infer_node

# The built-in rules need a handful; more means that rules undo each other.
_REWRITES_PER_NODE = 100


@cache
def _register_built_in_rules() -> None:
    for module in pkgutil.iter_modules(built_in_rules.__path__):
        import_module(f"{built_in_rules.__name__}.{module.name}")


class Rewriter:
    """Edits one model in place. It keeps names, shapes and the order of nodes right, so that rules need not."""

    def __init__(self, model: ir.Model) -> None:
        _register_built_in_rules()
        self.model = model
        self.rewrites = 0
        self._refusals: dict[ir.Node, dict[str, str]] = {}
        self._node_names, self._tensor_names = Names.of_nodes(model.graph), Names.of_tensors(model.graph)
        self._invented: set[ir.Value] = set()
        self._stale = {value.producer() for value in model.graph.outputs}
        self._budget = _REWRITES_PER_NODE * (len(all_nodes(model.graph)) + 1)

    def refusals(self, node: ir.Node) -> list[str]:
        """Why the rules that match a node left it as it is."""
        reasons = self._refusals.get(node, {})
        return [f"Rule {rule!r} cannot apply to {describe(node)}: {reason}." for rule, reason in reasons.items()]

    def settle(self, wanted: Callable[[ir.Node, Rule], bool]) -> None:
        """Apply the wanted rules until none fires."""
        before = None
        while before != self.rewrites:
            before = self.rewrites
            self._sweep(self.model.graph, wanted)

    def _sweep(self, graph: ir.Graph, wanted: Callable[[ir.Node, Rule], bool]) -> None:
        # New nodes go in after the one they replace, so one sweep carries a change through the whole graph.
        for node in graph:
            for body in bodies(node):
                # Bodies stay as they are, but their custom ops have to run too.
                self._sweep(body, lambda inner, rule: bool(inner.domain) and wanted(inner, rule))
            if node in self._stale:
                self._infer(node)
            for rule in rules_for(node):
                if wanted(node, rule) and self.apply(rule, node):
                    break

    def _infer(self, node: ir.Node) -> None:
        self._stale.discard(node)
        before = [(value.type, dims(value)) for value in node.outputs]
        infer_node(node, self.model.opset_imports)
        for value, known in zip(node.outputs, before, strict=True):
            if (value.type, dims(value)) != known:
                self._stale.update(value.consumers())

    def apply(self, rule: Rule, node: ir.Node) -> bool:
        """Try one rule on one node, and say whether it fired."""
        build = Builder(node, self.model.opset_imports, self._node_names, self._tensor_names)
        replacements = self._propose(rule, node, build)
        self._invented.update(value for built in build.nodes for value in built.outputs)
        fired = bool(replacements) and not (is_op(node, "Identity") and self._needs_copy(*node.outputs, *replacements))
        if fired:
            self._replace(node, replacements, build)
            self.rewrites += 1
        for built in reversed(build.nodes):
            remove_if_unused(built)
        for value in build.constants:
            if value.graph is not None and not is_used(value):
                del value.graph.initializers[name_of(value)]
        if self.rewrites > self._budget:
            raise ModelError(f"Rule {rule.name!r} keeps firing. Make it return None for a node that it has rewritten.")
        return fired

    def _propose(self, rule: Rule, node: ir.Node, build: Builder) -> Sequence[ir.Value]:
        try:
            result = rule.rewrite(node, build)
            values = [] if result is None else [result] if isinstance(result, ir.Value) else list(result)
            if not all(isinstance(value, ir.Value) for value in values):
                raise TypeError("a rule returns values made by its builder, or None")
        except Refusal as refusal:
            self._refusals.setdefault(node, {})[rule.name] = str(refusal).rstrip(".")
            return []
        except (MemoryError, ModelError):
            raise
        except Exception as error:
            # Either a user's rule has a fault, or the node's operands do not fit each other.
            raise ModelError(f"Rule {rule.name!r} failed on {describe(node)}: {error!r}. Check both.") from error
        if values and (len(values) > len(node.outputs) or any(map(is_used, node.outputs[len(values) :]))):
            reason = f"it gives {len(values)} values for {len(node.outputs)} outputs"
            self._refusals.setdefault(node, {})[rule.name] = reason
            return []
        return [] if any(value.producer() is node for value in values) else values

    @staticmethod
    def _needs_copy(old: ir.Value, new: ir.Value) -> bool:
        """An output keeps its name, so what stands for it must be free to take that name."""
        return old.is_graph_output() and (new.producer() is None or new.is_graph_output() or new.graph is not old.graph)

    def _replace(self, node: ir.Node, replacements: Sequence[ir.Value], build: Builder) -> None:
        for old, new in zip(node.outputs, replacements, strict=False):
            if self._needs_copy(old, new):
                new = build.op("Identity", new)
            if new.const_value is not None or (new.type, dims(new)) != (old.type, dims(old)):
                self._stale.update(old.consumers())
            new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
            takes_name = old.is_graph_output() or new in self._invented or new in build.constants
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            if takes_name and old.name and old not in self._invented:
                new.name, new.doc_string = old.name, old.doc_string
                new.metadata_props.update(old.metadata_props)
                self._invented.discard(new)
        last = replacements[0].producer()
        if last is not None and last in build.nodes and not build.has_successor:
            last.name = node.name
        remove_if_unused(node)
