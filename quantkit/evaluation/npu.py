"""Runs a model on Qualcomm's NPU through ONNX Runtime's QNN provider, or on the simulator that comes with it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnx_ir as ir

from quantkit.errors import DeviceError, ModelError, OptionError
from quantkit.graph.edit import producer
from quantkit.graph.printed import STDOUT, printed_to
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.session import Plugin, Session
from quantkit.graph.work import macs, measure_shapes
from quantkit.numerics.affine import Array
from quantkit.options.comparison import CURRENT_SOC_MODEL

_PACKAGE = "onnxruntime_qnn"


def is_installed() -> bool:
    """Whether the provider is here, with an NPU or its simulator."""
    return find_spec(_PACKAGE) is not None


def _provider() -> Plugin:
    # Qualcomm's libraries export an old libffi. If cffi loaded later it would bind to that, and wgpu would fail.
    with suppress(ImportError):
        import_module("_cffi_backend")
    try:
        package = import_module(_PACKAGE)
    except ImportError as error:
        raise OptionError("--runtime qnn needs the QNN provider: `pip install onnxruntime-qnn`.") from error
    return Plugin(package.EP_NAME, package.get_library_path(), {"backend_path": package.get_qnn_htp_path()})


@contextmanager
def _provider_at_work(failure: str) -> Iterator[None]:
    """Qualcomm's compiler prints past Python, which would spoil --json. If it fails, what it printed says why."""
    with printed_to(STDOUT) as printed:
        try:
            yield
        except ModelError as error:
            printed.seek(0)
            causes = re.findall(r"ERROR:\s*(.+)", printed.read().decode(errors="replace"))[:1]
            raise DeviceError(" ".join([failure, *(f"Its compiler says: {c}." for c in causes), str(error)])) from error


class Npu:
    """One model, which is compiled when it is first needed and then kept, since that is slow.

    Whatever the provider fails on is a `DeviceError`. `soc_model` is the chip that the simulator acts as.
    """

    def __init__(self, model: ir.Model, soc_model: int = CURRENT_SOC_MODEL) -> None:
        for value in model.graph.inputs:
            if value.shape is None or not value.shape.is_static():
                raise ModelError(
                    f"The NPU needs fixed shapes, and input {value.name!r} has {value.shape}. "
                    "Quantize with --target qnn, or leave out --runtime."
                )
        self._model, self._provider, self.soc_model = model, _provider(), soc_model
        self._session: Session | None = None
        with _provider_at_work("The QNN provider does not start."):
            self.is_simulated = not self._provider.has_npu
        if self.is_simulated:
            self._provider = replace(self._provider, options={**self._provider.options, "soc_model": str(soc_model)})
        self._name = f"The simulator of Qualcomm's NPU (--soc-model {soc_model})" if self.is_simulated else "The NPU"

    def __reduce__(self) -> tuple[Any, ...]:
        return Npu, (self._model, self.soc_model)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name."""
        session = self._compiled()
        with _provider_at_work(f"{self._name} fails on the model."):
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
        with _provider_at_work(f"{self._name} does not open the model."):
            if self._session is None:
                session = Session(self._model, whole=True, plugin=self._provider)
                # That is all that the provider shows of a chip that it does not know.
                if not session.uses_plugin:
                    raise DeviceError(f"{self._name} takes no node. Check the chip, and quantize with --target qnn.")
                self._session = session
            return self._session
