"""Runs every layer of both models on its own.

Both graphs are cut at the checkpoints. Each layer of the quantized one is then given the float model's tensors, stored
as the file would store them, and the float layer is given just the values that those stand for. What differs in their
results is the layer's own doing: its weights, its arithmetic and the range of its result.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Counterpart
from quantkit.data.dataset import Feed
from quantkit.evaluation.runtimes import Runtime
from quantkit.graph.edit import remove_unused, required_input, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy of the model whose outputs are these tensors."""
    model = model.clone()
    values = values_by_name(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    remove_unused(model.graph)
    return model


class _Cut:
    """A copy of a model in which the readers of chosen tensors read new inputs instead."""

    def __init__(self, model: ir.Model, outputs: Sequence[str]) -> None:
        self.model = with_outputs(model, outputs)
        self.values = values_by_name(self.model.graph)
        self._names = Names.of_tensors(self.model.graph)

    def feed_readers(self, value: ir.Value, like: Array, but: ir.Node | None = None) -> str | None:
        """The name of the new input, or None if nothing would read it."""
        uses = [use for use in value.uses() if use.node is not but]
        if not uses:
            return None
        name, dtype = self._names.fresh(f"{value.name}/given"), ir.DataType.from_numpy(like.dtype)
        given = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([None] * like.ndim))
        self.model.graph.inputs.append(given)
        for node, index in uses:
            node.replace_input_with(index, given)
        return name


class Isolation:
    """The two cut models. `example` holds a value of each checkpoint's float tensor."""

    def __init__(
        self,
        normalized: ir.Model,
        quantized: ir.Model,
        runtime: Runtime,
        results: Sequence[Counterpart],
        example: Mapping[str, Array],
    ) -> None:
        exact = _Cut(normalized, [result.name for result in results])
        rounded = _Cut(quantized, [result.stored for result in results])
        self._inputs: dict[str, tuple[str | None, str | None, str | None]] = {}
        for result in results:
            real, stored = example[result.name], rounded.values[result.stored]
            source, unrounded = stored.producer(), None
            if result.affine and source and source.op_type == "QuantizeLinear":
                # Float nodes, such as a residual Add, may read the tensor ahead of its quantizer.
                unrounded = rounded.feed_readers(required_input(source), real, but=source)
            self._inputs[result.name] = (
                exact.feed_readers(exact.values[result.name], real),
                rounded.feed_readers(stored, result.encode(real)),
                unrounded,
            )
        self._exact, self._rounded = Session(exact.model, arena=False).run, runtime.open(rounded.model).run

    def run(
        self, feed: Feed, truth: Mapping[str, Array], results: Sequence[Counterpart]
    ) -> dict[str, tuple[Array, Array]]:
        """The float layer's result and the quantized layer's, by checkpoint. `truth` holds the float tensors."""
        exact_feed, rounded_feed = dict(feed), dict(feed)
        for result in results:
            exact, stored, unrounded = self._inputs[result.name]
            levels = result.encode(truth[result.name])
            if exact:
                exact_feed[exact] = result.decode(levels)
            if stored:
                rounded_feed[stored] = levels
            if unrounded:
                rounded_feed[unrounded] = result.rescaled(result.decode(levels))
        expected, actual = self._exact(exact_feed), self._rounded(rounded_feed)
        del exact_feed, rounded_feed  # Each is as large as all the model's activations.
        return {result.name: (expected[result.name], result.decode(actual[result.stored])) for result in results}
