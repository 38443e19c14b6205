"""Runs a model on Qualcomm's NPU through ONNX Runtime's QNN provider, or on the simulator that comes with it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

import onnx_ir as ir

from quantkit.errors import ModelError, OptionError
from quantkit.graph.edit import producer
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.session import Plugin, Session
from quantkit.graph.work import macs, measure_shapes
from quantkit.numerics.affine import Array

_STDOUT = 1
_ONE_AT_A_TIME = Lock()


def _provider() -> Plugin:
    try:
        package = import_module("onnxruntime_qnn")
    except ImportError as error:
        raise OptionError('--runtime qnn needs an extra. Install it with `pip install "quantkit[qnn]"`.') from error
    return Plugin(package.EP_NAME, package.get_library_path(), {"backend_path": package.get_qnn_htp_path()})


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Qualcomm's compiler prints there, past Python, which would spoil --json."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
        yield
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)


class Npu:
    """One model, which is compiled when it is first needed and then kept, since that is slow."""

    def __init__(self, model: ir.Model) -> None:
        for value in model.graph.inputs:
            if value.shape is None or not value.shape.is_static():
                raise ModelError(
                    f"The NPU needs fixed shapes, and input {value.name!r} has {value.shape}. "
                    "Quantize with --target qnn, or leave out --runtime."
                )
        self._model = model
        self._session: Session | None = None
        with _ONE_AT_A_TIME, _without_stdout():
            self.is_simulated = not _provider().has_npu

    def __reduce__(self) -> tuple[Any, ...]:
        return Npu, (self._model,)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name."""
        session = self._compiled()
        with _ONE_AT_A_TIME:
            return session.run(feed)

    @cached_property
    def on_cpu(self) -> dict[str, str]:
        """By name, the op type of each node that the NPU did not take, other than quantizers."""
        return {name: op_type for name, op_type in self._compiled().nodes_on_cpu() if op_type not in QDQ_OPS}

    def integer_share(self, feed: Mapping[str, Array]) -> float:
        """The share of the multiply-adds, from 0 to 1, that the NPU took with integer operands."""
        shapes = measure_shapes(self._model, feed)
        work = {node: macs(node, shapes) for node in self._model.graph}
        taken = (node for node in work if node.name not in self.on_cpu)
        integer = (node for node in taken if all(producer(x, "DequantizeLinear") for x in node.inputs[:2]))
        return sum(work[node] for node in integer) / max(sum(work.values()), 1)

    def _compiled(self) -> Session:
        with _ONE_AT_A_TIME:
            if self._session is None:
                with _without_stdout():
                    self._session = Session(self._model, whole=True, plugin=_provider())
            return self._session
