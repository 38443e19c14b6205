"""The two things that can run a quantized model, behind one interface. Each call uses one thread."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import name_of
from quantkit.graph.session import Session
from quantkit.graph.work import integer_share
from quantkit.numerics.affine import Array
from quantkit.options.engine import EngineOptions

Run = Callable[[Feed], dict[str, Array]]


@dataclass(frozen=True)
class Runner:
    """An opened model. Both functions take a feed, and `run` is thread-safe."""

    run: Run
    integer_share: Callable[[Feed], float]


@dataclass(frozen=True)
class Runtime:
    """quantkit's engine with these options, or without any, ONNX Runtime with its default ones."""

    engine: EngineOptions | None

    @property
    def on_gpu(self) -> bool:
        """Whether the work leaves the calling thread."""
        return self.engine is not None and self.engine.device == "gpu"

    def open(self, model: ir.Model) -> Runner:
        """Get a loaded model ready to run."""
        if self.engine is None:
            return Runner(Session(model, whole=True).run, partial(integer_share, model))
        from quantkit.engine.engine import Engine  # It loads LLVM, which is slow to start.

        engine = Engine(model, **asdict(replace(self.engine, threads=1)))
        names = [name_of(value) for value in model.graph.outputs]
        return Runner(lambda feed: dict(zip(names, engine.run(names, feed), strict=True)), engine.integer_share)
