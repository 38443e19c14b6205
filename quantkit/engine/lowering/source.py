"""A model as the engine holds it, with all that is the same for every input shape."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from typing import Any, TypeVar

import onnx_ir as ir

from quantkit.engine.lowering.constants import Constants, is_foldable
from quantkit.engine.lowering.output_quantizers import affine_of, find_output_quantizers
from quantkit.graph.edit import dims, is_op, name_of, nodes_behind, nodes_needed, required_input, values_read
from quantkit.graph.qdq import is_qdq
from quantkit.graph.record import recorded_rounding
from quantkit.graph.row_scales import IMAGE_AXES, TOKEN_AXES, before_row_rounding
from quantkit.graph.session import Session
from quantkit.graph.traits import INTEGER_LAYER_OPS
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import Rounding
from quantkit.options.engine import EngineOptions

T = TypeVar("T")

# ONNX Runtime would otherwise fuse QDQ nodes into integer kernels of its own, which saturate on some CPUs.
# It would also merge quantizers that follow each other, which changes the result.
_AS_FLOAT = {"session.disable_quant_qdq": "1", "session.disable_double_qdq_remover": "1"}
# A constant with more values than this is data, and no list of sizes or axes.
LONGEST_SHAPE = 64


class Source:
    """The nodes that the outputs need, their constants, and the operators and sessions made of them so far."""

    def __init__(
        self, model: ir.Model, outputs: Sequence[ir.Value], options: EngineOptions, parameters: Mapping[ir.Value, Array]
    ) -> None:
        self.model, self.outputs, self.options = model, outputs, options
        self.rounding: Rounding = options.rounding or "acl"
        # ACL's Mul and rescaling pool are biased. Only the scales of a file that was made for ACL make up for that.
        self.rounding_where_biased: Rounding = options.rounding or recorded_rounding(model)
        needed = nodes_needed(model.graph, outputs)
        self.constants = Constants(needed, outputs, parameters)
        self.nodes = [node for node in needed if node not in self.constants.nodes]
        self.output_quantizers = find_output_quantizers(self.nodes, outputs, self.constants)
        self.reads = {node: values_read(node) for node in self.nodes}
        self.row_scaled = {node: x for node in self.nodes if (x := _before_rounding(node)) is not None}
        # Nodes whose results reach the outputs only through such layers, whose rounding hides an error of 1e-4.
        self.before_8_bits: set[ir.Node] = set()
        if self.rounding != "onnx":
            self.before_8_bits = set(self.nodes) - nodes_behind(outputs, self.row_scaled)
        has_levels = any(
            is_qdq(node) or is_op(node, *INTEGER_LAYER_OPS) or node in self.row_scaled for node in self.nodes
        )
        self.runs_natively = has_levels or (options.memory == "normal" and self._has_stored_weights_and_one_plan())
        # Quantized tensors that plans also return, and whether they return nothing else. Neither changes any value.
        self.taps: Sequence[ir.Value] = ()
        self.taps_only = False
        self._made: dict[Hashable, Any] = {}

    def _has_stored_weights_and_one_plan(self) -> bool:
        """A weights-only model is left to ONNX Runtime if its sizes are free, since that needs no plan for each."""
        fixed = all(
            (sizes := dims(x)) is not None and all(isinstance(n, int) for n in sizes[1:])
            for x in self.model.graph.inputs
        )
        stored = (required_input(node).dtype for node in self.constants.nodes if is_op(node, "Cast") or is_qdq(node))
        return fixed and any(dtype is not None and dtype.is_integer() and dtype.bitwidth <= 16 for dtype in stored)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Plans for different shapes share packed weights, tables and sessions."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def affine(self, node: ir.Node, dtype: str | None = None) -> Affine | None:
        """`affine_of`, worked out once."""
        return self.remember((node, dtype, Affine), lambda: affine_of(node, self.constants, dtype))

    def twin(self, node: ir.Node) -> ir.Node:
        """The first node that makes the same of the same inputs, as those of a network's repeated blocks do."""

        def first() -> ir.Node:
            if node.domain or not is_foldable(node):
                return node
            settings = (ir.serde.serialize_attribute(own).SerializeToString() for own in node.attributes.values())
            outputs = tuple(bool(value.name) for value in node.outputs)
            return self.remember((node.op_type, *settings, *map(self._contents, node.inputs), outputs), lambda: node)

        return self.remember((node, ir.Node), first)

    def _contents(self, value: ir.Value | None) -> Hashable:
        if value is None or value not in self.constants:
            return value is None
        array = self.constants.array(value) if prod(self.constants.shape(value)) <= LONGEST_SHAPE else None
        return value if array is None else (array.dtype, array.shape, array.tobytes())

    def session(self, nodes: Sequence[ir.Node], outputs: Sequence[str], threads: int = 1) -> Session:
        """The nodes with those that compute their constants. The feed must include `constants.feed`."""

        def start() -> Session:
            behind = self.constants.nodes_behind(value for node in nodes for value in values_read(node))
            # Optimizing expands the weights to float, once.
            optimize = self.options.memory == "normal" and not _misleads_optimizer(nodes)
            if optimize and not self.runs_natively and len(nodes) == len(self.nodes):
                return Session(self.model, outputs, threads, config=_AS_FLOAT)
            return Session.of_nodes(
                [*behind, *nodes],
                outputs,
                threads,
                optimize=optimize,
                config=_AS_FLOAT,
                arena=self.options.memory == "normal",
            )

        return self.remember((tuple(nodes), tuple(outputs), threads), start)

    def evaluate(self, node: ir.Node, feed: Mapping[str, Array]) -> dict[str, Array]:
        """One node's outputs by name, from ONNX Runtime."""
        names = [name_of(value) for value in node.outputs if value.name]
        return self.session([node], names).run({**self.constants.feed, **feed})


def _before_rounding(node: ir.Node) -> ir.Value | None:
    """The float input of a layer that reads it with a scale for each token or image."""
    if not is_op(node, "Conv", "Gemm", "MatMul"):
        return None
    return before_row_rounding(node.inputs[0], IMAGE_AXES if is_op(node, "Conv") else TOKEN_AXES)


def _misleads_optimizer(nodes: Sequence[ir.Node]) -> bool:
    """ONNX Runtime 1.32 may copy the quantizer behind a Transpose to its input, and so round an output."""
    return {"Transpose", "QuantizeLinear"} <= {node.op_type for node in nodes}
