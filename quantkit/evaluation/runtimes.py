"""The things that can run a quantized model, behind one interface."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import onnx_ir as ir

from quantkit.data.dataset import Batch, Feed
from quantkit.evaluation.npu import Npu
from quantkit.graph.edit import name_of
from quantkit.graph.session import EXACT_KERNELS, Session
from quantkit.graph.tflite.interpreter import Interpreter
from quantkit.graph.tflite.read import TfliteFile
from quantkit.graph.work import integer_share
from quantkit.numerics.affine import Array
from quantkit.options.engine import EngineOptions

Run = Callable[[Feed], dict[str, Array]]


@dataclass(frozen=True)
class Runner:
    """An opened model. `run` is thread-safe. Where a batch pays, `run_together` takes several samples at once."""

    run: Run
    integer_share: Callable[[Feed], float]
    run_together: Callable[[Sequence[Batch]], list[dict[str, Array]]] | None = None


@dataclass(frozen=True)
class Runtime:
    """quantkit's engine with these options, or without any, ONNX Runtime with its default ones.

    With `exact`, ONNX Runtime uses kernels that cannot saturate, and so computes the same on every CPU. With `tflite`,
    LiteRT runs that file in the place of the model that was read from it. With `npu`, that runs its own model.
    """

    engine: EngineOptions | None = None
    exact: bool = False
    tflite: TfliteFile | None = None
    npu: Npu | None = None

    @property
    def name(self) -> str:
        """As --runtime takes it."""
        return "qnn" if self.npu else "litert" if self.tflite else "engine" if self.engine else "onnxruntime"

    @property
    def for_pieces(self) -> "Runtime":
        """What runs parts of the model. LiteRT and the NPU cannot, but they round about as ONNX does."""
        if self.npu:
            return Runtime(exact=True)
        return Runtime(EngineOptions(rounding="onnx")) if self.tflite else self

    @property
    def leaves_thread(self) -> bool:
        """Whether the work leaves the calling thread, for a GPU or an NPU."""
        return self.npu is not None or (self.engine is not None and self.engine.device == "gpu")

    def open(self, model: ir.Model, arena: bool = True, threads: int = 1) -> Runner:
        """Get a loaded model ready to run. Without `arena`, ONNX Runtime is slower, but frees its memory."""
        if self.npu:
            return Runner(self.npu.run, self.npu.integer_share)
        if self.tflite:
            interpreter = Interpreter(self.tflite, threads)
            return Runner(interpreter.run, interpreter.integer_share)
        if self.engine is None:
            session = Session(
                model, None, threads, config=EXACT_KERNELS if self.exact else None, whole=True, arena=arena
            )
            return Runner(session.run, partial(integer_share, model))
        from quantkit.engine.engine import Engine  # It loads LLVM, which is slow to start.
        from quantkit.engine.stacking import Stacker

        engine = Engine(model, **asdict(replace(self.engine, threads=threads)))
        inputs, names = ([name_of(value) for value in side] for side in (model.graph.inputs, model.graph.outputs))
        stacker = Stacker(engine, names)

        def run(feed: Feed) -> dict[str, Array]:
            return dict(zip(names, engine.run(names, {name: feed[name] for name in inputs}), strict=True))

        def run_together(batches: Sequence[Batch]) -> list[dict[str, Array]]:
            own = [replace(batch, feed={name: batch.feed[name] for name in inputs}) for batch in batches]
            return [dict(zip(names, outputs, strict=True)) for outputs in stacker.together(own)]

        return Runner(run, engine.integer_share, run_together if engine.adapter else None)
