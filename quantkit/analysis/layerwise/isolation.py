"""Runs every layer of both models on its own.

Both graphs are cut at the checkpoints. Each layer of the quantized one is then given the float model's tensors, stored
as the file would store them, and the float layer is given just the values that those stand for. What differs in their
results is the layer's own doing: its weights, its arithmetic and the range of its result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Counterpart
from quantkit.data.dataset import Feed
from quantkit.evaluation.runtimes import Run, Runtime
from quantkit.graph.cutting import with_outputs
from quantkit.graph.edit import name_of, required_input, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array


class _Cut:
    """A copy of a model in which the readers of chosen tensors read new inputs instead."""

    def __init__(self, model: ir.Model, outputs: Sequence[str]) -> None:
        self.model = with_outputs(model, outputs)
        self.values = values_by_name(self.model.graph)
        self._names = Names.of_tensors(self.model.graph)

    def feed_readers(self, value: ir.Value, dtype: str, rank: int, but: ir.Node | None = None) -> str | None:
        """The name of the new input, or None if nothing would read it."""
        uses = [use for use in value.uses() if use.node is not but]
        if not uses:
            return None
        name, kind = self._names.fresh(f"{value.name}/given"), ir.DataType.from_numpy(np.dtype(dtype))
        given = ir.Value(name=name, type=ir.TensorType(kind), shape=ir.Shape([None] * rank))
        self.model.graph.inputs.append(given)
        for node, index in uses:
            node.replace_input_with(index, given)
        return name


class _Inputs(NamedTuple):
    """The inputs that stand for one checkpoint: in the float model, and in the file after and before its quantizer."""

    exact: str | None
    stored: str | None
    unrounded: str | None


@dataclass(frozen=True)
class IsolatedLayers:
    """Some layers of both cut models, opened. They compute `results` from the checkpoints in `sources`."""

    exact: Run
    rounded: Run
    results: Sequence[Counterpart]
    sources: Mapping[str, tuple[Counterpart, _Inputs]]

    def run(self, feed: Feed, truth: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
        """The float layer's result and the quantized layer's, by checkpoint. `truth` holds the float tensors."""
        exact_feed, rounded_feed = dict(feed), dict(feed)
        for source, inputs in self.sources.values():
            levels = source.encode(truth[source.name])
            if inputs.exact:
                exact_feed[inputs.exact] = source.decode(levels)
            if inputs.stored:
                rounded_feed[inputs.stored] = levels
            if inputs.unrounded:
                rounded_feed[inputs.unrounded] = source.rescaled(source.decode(levels))
        expected, actual = self.exact(exact_feed), self.rounded(rounded_feed)
        del exact_feed, rounded_feed  # Each is as large as all these layers' activations.
        return {result.name: (expected[result.name], result.decode(actual[result.stored])) for result in self.results}


class Isolation:
    """The two cut models. `shapes` are those of the checkpoints' float tensors."""

    def __init__(
        self,
        normalized: ir.Model,
        quantized: ir.Model,
        results: Sequence[Counterpart],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        exact = _Cut(normalized, [result.name for result in results])
        rounded = _Cut(quantized, [result.stored for result in results])
        self._exact, self._rounded, self._inputs = exact.model, rounded.model, dict[str, _Inputs]()
        for result in results:
            rank, stored = len(shapes[result.name]), rounded.values[result.stored]
            source, unrounded = stored.producer(), None
            if result.affine and source and source.op_type == "QuantizeLinear":
                # Float nodes, such as a residual Add, may read the tensor ahead of its quantizer.
                unrounded = rounded.feed_readers(required_input(source), "float32", rank, but=source)
            self._inputs[result.name] = _Inputs(
                exact.feed_readers(exact.values[result.name], "float32", rank),
                rounded.feed_readers(stored, result.affine.dtype if result.affine else "float32", rank),
                unrounded,
            )

    def open(self, names: Sequence[str], results: Mapping[str, Counterpart], runtime: Runtime) -> IsolatedLayers:
        """The layers that end at the checkpoints `names`, of all the `results`."""
        exact = with_outputs(self._exact, names)
        rounded = with_outputs(self._rounded, [results[name].stored for name in names])
        read = {name_of(value) for model in (exact, rounded) for value in model.graph.inputs}
        sources = {name: (results[name], inputs) for name, inputs in self._inputs.items() if read.intersection(inputs)}
        chosen = [results[name] for name in names]
        return IsolatedLayers(Session(exact, arena=False).run, runtime.open(rounded, arena=False).run, chosen, sources)
