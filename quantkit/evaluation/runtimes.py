"""The things that can run a quantized model, behind one interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from quantkit.data.dataset import Batch, Feed
from quantkit.errors import OptionError
from quantkit.evaluation import npu
from quantkit.evaluation.npu import Npu
from quantkit.graph.edit import name_of
from quantkit.graph.session import EXACT_KERNELS, Session
from quantkit.graph.tflite.ends import with_ends_of
from quantkit.graph.tflite.interpreter import Interpreter
from quantkit.graph.tflite.read import TfliteFile, tflite_file
from quantkit.graph.work import integer_share
from quantkit.numerics.affine import Array
from quantkit.options.comparison import ComparisonOptions
from quantkit.options.engine import EngineOptions
from quantkit.targets.file import File

Run = Callable[[Feed], dict[str, Array]]


@dataclass(frozen=True)
class Runner:
    """An opened model. `run` is thread-safe. Where a batch pays, `run_together` takes several samples at once."""

    run: Run
    integer_share: Callable[[Feed], float]
    run_together: Callable[[Sequence[Batch]], list[dict[str, Array]]] | None = None


class Settings(NamedTuple):
    """The options that some runtime reads."""

    engine: EngineOptions = EngineOptions()
    comparison: ComparisonOptions = ComparisonOptions()


@dataclass(frozen=True)
class Runtime:
    """ONNX Runtime with its default options. A subclass states where another runtime differs.

    With `exact`, it uses kernels that cannot saturate, and so computes the same on every CPU.
    """

    # As --runtime takes it, and as a sentence says it.
    name: ClassVar[str] = "onnxruntime"
    title: ClassVar[str] = "ONNX Runtime"
    # Whether it stands for a device, which is used only when it is asked for. ONNX Runtime otherwise stands in.
    is_device: ClassVar[bool] = False

    exact: bool = field(default=False, kw_only=True)

    @classmethod
    def of(cls, model: ir.Model, settings: Settings) -> "Runtime":
        """For a model that was loaded from a file."""
        return cls()

    @classmethod
    def for_file(cls, file: File, reference: ir.Model) -> "Runtime":
        """For a file that has just been made from the float `reference`."""
        return cls.of(file.model, Settings())

    @classmethod
    def why_missing(cls) -> str | None:
        """Why a device cannot be used here, if it cannot."""
        return None

    @property
    def for_pieces(self) -> "Runtime":
        """What runs parts of the model."""
        return self

    @property
    def leaves_thread(self) -> bool:
        """Whether the work leaves the calling thread, for a GPU or an NPU."""
        return False

    @property
    def may_saturate(self) -> bool:
        """Whether its sums overflow on some CPUs."""
        return type(self) is Runtime and not self.exact

    @property
    def is_simulated(self) -> bool:
        """Whether a simulator runs the model, so that its time says nothing."""
        return False

    @property
    def on_cpu(self) -> Mapping[str, str]:
        """By name, the op type of each node that a device left to the CPU."""
        return {}

    def open(self, model: ir.Model, arena: bool = True, threads: int = 1) -> Runner:
        """Get a loaded model ready to run. Without `arena`, ONNX Runtime is slower, but frees its memory."""
        session = Session(model, None, threads, config=EXACT_KERNELS if self.exact else None, whole=True, arena=arena)
        return Runner(session.run, partial(integer_share, model))


@dataclass(frozen=True)
class EngineRuntime(Runtime):
    """quantkit's engine."""

    name, title = "engine", "the engine"
    options: EngineOptions

    @classmethod
    def of(cls, model: ir.Model, settings: Settings) -> Runtime:
        return cls(settings.engine)

    @property
    def leaves_thread(self) -> bool:
        return self.options.device == "gpu"

    def open(self, model: ir.Model, arena: bool = True, threads: int = 1) -> Runner:
        from quantkit.engine.engine import Engine  # It loads LLVM, which is slow to start.
        from quantkit.engine.stacking import Stacker

        engine = Engine(model, **asdict(replace(self.options, threads=threads)))
        inputs, names = ([name_of(value) for value in side] for side in (model.graph.inputs, model.graph.outputs))
        stacker = Stacker(engine, names)

        def run(feed: Feed) -> dict[str, Array]:
            return dict(zip(names, engine.run(names, {name: feed[name] for name in inputs}), strict=True))

        def run_together(batches: Sequence[Batch]) -> list[dict[str, Array]]:
            own = [replace(batch, feed={name: batch.feed[name] for name in inputs}) for batch in batches]
            return [dict(zip(names, outputs, strict=True)) for outputs in stacker.together(own)]

        return Runner(run, engine.integer_share, run_together if engine.adapter else None)


@dataclass(frozen=True)
class LiteRt(Runtime):
    """LiteRT, which runs the bytes of a .tflite file in the place of the model."""

    name, title = "litert", "LiteRT"
    file: TfliteFile

    @classmethod
    def of(cls, model: ir.Model, settings: Settings) -> Runtime:
        if (file := tflite_file(model)) is None:
            raise OptionError("LiteRT runs only .tflite files. Give the .tflite file, or another --runtime.")
        return cls(file)

    @classmethod
    def for_file(cls, file: File, reference: ir.Model) -> Runtime:
        assert file.contents is not None
        return cls(with_ends_of(TfliteFile.of(file.contents, "the new file"), reference))

    @property
    def for_pieces(self) -> Runtime:
        """LiteRT cannot run them, but rounds about as ONNX does."""
        return EngineRuntime(EngineOptions(rounding="onnx"))

    def open(self, model: ir.Model, arena: bool = True, threads: int = 1) -> Runner:
        interpreter = Interpreter(self.file, threads)
        return Runner(interpreter.run, interpreter.integer_share)


@dataclass(frozen=True)
class QnnRuntime(Runtime):
    """Qualcomm's NPU or its simulator, which runs the model that it was made with."""

    name, title, is_device = "qnn", "Qualcomm's NPU", True
    npu: Npu

    @classmethod
    def of(cls, model: ir.Model, settings: Settings) -> Runtime:
        return cls(Npu(model, settings.comparison.soc_model))

    @classmethod
    def why_missing(cls) -> str | None:
        return None if npu.is_installed() else "its simulator is not installed (`pip install onnxruntime-qnn`)"

    @property
    def for_pieces(self) -> Runtime:
        return Runtime(exact=True)

    @property
    def leaves_thread(self) -> bool:
        return True

    @property
    def is_simulated(self) -> bool:
        return self.npu.is_simulated

    @property
    def on_cpu(self) -> Mapping[str, str]:
        return self.npu.on_cpu

    def open(self, model: ir.Model, arena: bool = True, threads: int = 1) -> Runner:
        return Runner(self.npu.run, self.npu.integer_share)


RUNTIMES = {runtime.name: runtime for runtime in (Runtime, EngineRuntime, LiteRt, QnnRuntime)}


def runtime_named(name: str | None, own: str, model: ir.Model, settings: Settings) -> Runtime:
    """The runtime of that name, or else the file's `own`.

    A file for a device is judged by the device's arithmetic, and not by this CPU's.
    """
    if RUNTIMES[own].is_device and name in (None, Runtime.name):
        return Runtime(exact=True)
    return RUNTIMES[name or own].of(model, settings)
