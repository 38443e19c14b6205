"""The acl target as a .tflite file. All in int8, it suits LiteRT, Arm NN, LiteRT Micro and Ethos-U alike."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

import onnx_ir as ir

from quantkit.graph.edit import is_op
from quantkit.numerics.affine import Affine
from quantkit.options.quantization import IoType
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.targets.acl.scales import for_softmax
from quantkit.targets.acl.target import Acl
from quantkit.targets.acl.writer import AclWriter
from quantkit.targets.qdq.storage import store_dequantized
from quantkit.targets.target import ChannelGroup
from quantkit.targets.tflite.runtimes import DeviceRuntime
from quantkit.targets.tflite.target import SCARCE_MEMORY, Tflite, attends_to_many, softmax_length

_ACL = Acl()
_MANY_CLASSES = 1000


class _SharedWriter(AclWriter):
    """XNNPACK and Ethos-U multiply without ACL's bias, so a third of it is what errs least over the three."""

    cancelled_share = 1 / 3

    def _store(self, node: ir.Node, bits: int) -> None:
        store_dequantized(self._editor, node, bits)


class AclTflite(Tflite):
    name = Acl.name
    rounding = Acl.rounding
    writer = _SharedWriter
    runtimes = tuple(DeviceRuntime)
    further_ops = (*Tflite.further_ops, "MatMul", "Softmax")
    # Copies go to narrow layers, whose time grows more slowly than their channels.
    costs = MappingProxyType({Kind.COPIES: Cost(0.5, 12), Kind.FLOAT: Cost(3, 50)})
    last_resorts = (Kind.FLOAT,)
    stored_bits = (8,)

    def __init__(self, io_type: IoType | None) -> None:
        super().__init__(io_type)
        # Integer inputs and outputs are asked for small devices, whose memory is scarce.
        self.memory_cost = SCARCE_MEMORY * (self.io_type != "float32")

    def role(self, node: ir.Node) -> Role | None:
        return None if attends_to_many(node) else super().role(node)

    def affine(
        self, rounded: Sequence[ir.Value], covering: Affine, placement: Placement, earlier: Mapping[ir.Value, Affine]
    ) -> Affine:
        for node in (node for value in rounded for node in value.consumers()):
            if is_op(node, "Softmax") and node in placement.roles:
                covering = for_softmax(covering, softmax_length(node) or _MANY_CLASSES)
        return _ACL.affine(rounded, covering, placement, earlier)

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        return _ACL.prepare(model, excluded)
