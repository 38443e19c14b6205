"""Brings a model to the normal form that calibration and quantization work on."""

from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir

from quantkit.data.inputs import naming_samples
from quantkit.errors import ModelError
from quantkit.graph.edit import all_nodes, describe, remove_unused
from quantkit.graph.equivalence import check_equivalent
from quantkit.graph.fusion.fuse import fuse
from quantkit.graph.precision import uses_float16, widen_float16
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.session import Session, runnable_ops
from quantkit.graph.shapes import declared_outputs_set_aside, schema_of
from quantkit.graph.upgrade import upgrade
from quantkit.numerics.affine import Array

NORMAL_OPSET = 14


def normalize(model: ir.Model, sample: Mapping[str, Array] | None = None) -> ir.Model:
    """A copy of a loaded model in normal form. Given a sample, it is checked to compute what the original does."""
    normal, references = model.clone(), [model]
    remove_unused(normal.graph)
    if uses_float16(normal):
        widen_float16(normal)
    rewriter = Rewriter(normal)
    with declared_outputs_set_aside(normal.graph):
        upgrade(normal, NORMAL_OPSET, rewriter)
        upgrades = rewriter.rewrites
        rewriter.settle(lambda node, rule: _is_custom(node, normal))
        if rewriter.rewrites > upgrades:
            # If the original cannot run for its custom ops, the other rules are checked against this.
            references.append(normal.clone())
        rewriter.settle(lambda node, rule: not rule.late)
        rewriter.settle(lambda node, rule: True)
        fuse(normal)
    _check_runnable(normal, rewriter)
    if sample is not None:
        _check(normal, references, sample)
    return normal


def _is_custom(node: ir.Node, model: ir.Model) -> bool:
    return bool(node.domain) or schema_of("", node.op_type, model.opset_imports[""]) is None


def _check_runnable(model: ir.Model, rewriter: Rewriter) -> None:
    custom = [node for node in all_nodes(model.graph) if _is_custom(node, model)]
    runnable = runnable_ops() if custom else set()
    for node in custom:
        if (node.domain, node.op_type) not in runnable:
            way_out = "Export the model without it, or rewrite it into standard ops with quantkit.rewrite_rule."
            raise ModelError(" ".join([f"Nothing can run {describe(node)}.", *rewriter.refusals(node), way_out]))


def _check(normal: ir.Model, references: list[ir.Model], sample: Mapping[str, Array]) -> None:
    for reference in references:
        expected = None
        with suppress(ModelError):
            expected = Session(reference, optimize=False, arena=False).run(sample)
        if expected is not None:
            check_equivalent(reference, expected, normal, sample)
            return
    # ONNX Runtime lacks some old or odd spellings. With nothing to compare with, the result must at least run.
    session = Session(normal, optimize=False)
    with naming_samples(sample):
        session.run(sample)
