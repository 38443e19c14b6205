"""Float execution. This is the only module that imports ONNX Runtime."""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantkit.errors import ModelError, suggestion
from quantkit.graph.edit import all_nodes, constant, name_of, nodes_needed, values_by_name, values_read
from quantkit.graph.pieces import cut
from quantkit.graph.serialize import add_initializer, bare_model, is_large
from quantkit.graph.shapes import schema_of
from quantkit.numerics.affine import Array

# Without this, 8-bit weights beside 8-bit activations saturate on x86 CPUs that lack VNNI.
EXACT_KERNELS = {"session.x64quantprecision": "1"}
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_WHOLE_NODES, _PIECE_NODES = 4000, 1000
_NUMPY_TYPES = (np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64)
_UNFUSED = {"session.disable_quant_qdq": "1"}
_SIDES = ("input", "output")
_Levels = ort.GraphOptimizationLevel


@contextmanager
def _as_model_error(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base.
        reason = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
        raise ModelError(f"ONNX Runtime cannot {action}: {reason}") from error


def runnable_ops() -> set[tuple[str, str]]:
    """The domain and type of every op that ONNX Runtime knows."""
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(schema.domain, schema.name) for schema in schemas}


@cache
def _op_versions() -> set[tuple[str, int]]:
    registry = ort.capi.onnxruntime_pybind11_state
    kernels = [(k.op_name, *k.version_range) for k in registry.get_all_opkernel_def() if not k.domain]
    known = [(schema.name, schema.since_version) for schema in registry.get_all_operator_schema() if not schema.domain]
    # A kernel whose range is open serves only the version that it starts at.
    served = {(op, v) for op, first, last in kernels for v in range(first, (first if last > 2**30 else last) + 1)}
    return {(op, version) for op, version in known if (op, version) in served or _needs_no_kernel(op, version)}


def _needs_no_kernel(op_type: str, version: int) -> bool:
    schema: Any = schema_of("", op_type, version)  # Its stub lacks these attributes.
    return op_type == "Constant" or bool(schema and (schema.has_function or schema.has_context_dependent_function))


def can_run(op_type: str, version: int) -> bool:
    """Whether ONNX Runtime has this version of a standard op, as a kernel or as a function of other ops."""
    return (op_type, version) in _op_versions()


@dataclass(frozen=True)
class Plugin:
    """An execution provider in a library of its own, with its options. The CPU takes the nodes that it leaves."""

    name: str
    library: str
    options: Mapping[str, str]

    @property
    def has_npu(self) -> bool:
        """Whether the provider has found an NPU."""
        return bool(self._device().device.type == ort.OrtHardwareDeviceType.NPU)

    def add_to(self, options: Any) -> Any:
        """Make a session's options use it."""
        options.add_provider_for_devices([self._device()], dict(self.options))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def _device(self) -> Any:
        with _as_model_error(f"start {self.name}"):
            if all(device.ep_name != self.name for device in ort.get_ep_devices()):
                ort.register_execution_provider_library(self.name, self.library)
            own = (device for device in ort.get_ep_devices() if device.ep_name == self.name)
            return max(own, key=lambda device: device.device.type == ort.OrtHardwareDeviceType.NPU)


@dataclass(frozen=True)
class _Program:
    """A message for ONNX Runtime, and the large weights that it refers to by name."""

    proto: onnx.ModelProto
    weights: dict[str, Array]

    @classmethod
    def of(cls, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], opsets: Mapping[str, int]) -> "_Program":
        proto, weights = bare_model(nodes, opsets), {}
        proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in dict.fromkeys(outputs))
        for value in _outside_values(nodes, outputs):
            array = constant(value)
            if array is None:
                continue
            apart = is_large(value) and array.dtype.type in _NUMPY_TYPES
            add_initializer(proto.graph, value, {"location": "memory"} if apart else None)
            if apart:
                weights[name_of(value)] = np.ascontiguousarray(array)
        return cls(proto, weights)

    @classmethod
    def of_model(cls, model: ir.Model, outputs: Sequence[ir.Value]) -> "_Program":
        program = cls.of(nodes_needed(model.graph, outputs), outputs, model.opset_imports)
        program.proto.graph.input.extend(map(ir.serde.serialize_value, model.graph.inputs))
        return program

    @classmethod
    def of_nodes(cls, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], opsets: Mapping[str, int]) -> "_Program":
        program = cls.of(nodes, outputs, opsets)
        for value in _outside_values(nodes, outputs):
            if value.const_value is None:
                declared = program.proto.graph.input.add(name=value.name)
                if value.type is not None:
                    ir.serde.serialize_type_into(declared.type, value.type)
        return program

    def start(self, options: Any) -> Any:
        options.log_severity_level = _FATAL_ONLY
        with _as_model_error("load the model"):
            tensors = [ort.OrtValue.ortvalue_from_numpy(array) for array in self.weights.values()]
            if tensors:
                options.add_external_initializers(list(self.weights), tensors)
            providers = None if options.has_providers() else [_CPU]
            # Otherwise a session whose provider fails would start again on the CPU, as if nothing had happened.
            return ort.InferenceSession(self.proto.SerializeToString(), options, providers, enable_fallback=False)


def _outside_values(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Value]:
    computed = {value for node in nodes for value in node.outputs}
    wanted = [*(value for node in nodes for value in values_read(node)), *outputs]
    return [value for value in dict.fromkeys(wanted) if value not in computed]


def _find(values: Mapping[str, ir.Value], names: Sequence[str]) -> list[ir.Value]:
    for name in names:
        if name not in values:
            raise ModelError(f"The model has no tensor {name!r}.{suggestion(name, values)}")
    return [values[name] for name in names]


def _options(threads: int, optimize: bool, config: Mapping[str, str] | None, arena: bool = True) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = threads, arena
    # A memory pattern is a second copy of what the arena holds, from the second run on.
    options.enable_mem_pattern = False
    options.graph_optimization_level = _Levels.ORT_ENABLE_ALL if optimize else _Levels.ORT_DISABLE_ALL
    # Threads that spin after a run would take the cores from the numpy or engine work that follows it.
    for key, entry in {"session.force_spinning_stop": "1", **(config or {})}.items():
        options.add_session_config_entry(key, entry)
    return options


class _Part:
    """One session of ONNX Runtime's own."""

    def __init__(self, program: _Program, options: Any) -> None:
        self.inputs = [value.name for value in program.proto.graph.input]
        self.outputs = [value.name for value in program.proto.graph.output]
        self._program, self._options, self._starting = program, options, Lock()
        typed = all(value.HasField("type") for value in program.proto.graph.input)
        self._runtime = program.start(options) if typed and self.outputs else None

    def _started_for(self, feed: Mapping[str, Array]) -> Any:
        """ONNX cannot infer what a vendor's op returns, so such an input takes its type from the first feed."""
        with self._starting:
            if self._runtime is None:
                for value in self._program.proto.graph.input:
                    if not value.HasField("type"):
                        value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(feed[value.name].dtype)
                self._runtime = self._program.start(self._options)
        return self._runtime

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        if not self.outputs:
            return {}
        runtime = self._runtime or self._started_for(feed)
        with _as_model_error("run the model"):
            results = runtime.run(None, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))

    def assignments(self) -> Any:
        return self._runtime.get_provider_graph_assignment_info() if self._runtime else ()


class Session:
    """A loaded model in ONNX Runtime. Several threads may call `run` at once.

    `outputs` may name any tensors, and only the nodes that they need are run. Without `optimize` the session starts
    sooner and runs each node as written. `config` holds ONNX Runtime's own session entries. With `arena` runs are
    faster, but any array that one returns keeps the memory of the whole run alive. Unless it must be `whole`, a
    graph of thousands of nodes runs in pieces, and nothing is fused across a cut.
    """

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[str] | None = None,
        threads: int = 1,
        *,
        optimize: bool = True,
        config: Mapping[str, str] | None = None,
        arena: bool = True,
        whole: bool = False,
        plugin: Plugin | None = None,
    ) -> None:
        values = list(model.graph.outputs) if outputs is None else _find(values_by_name(model.graph), list(outputs))
        nodes = nodes_needed(model.graph, values)
        if whole or len(nodes) <= _WHOLE_NODES:
            programs = [_Program.of_model(model, values)]
        else:
            programs = [_Program.of_nodes(*piece, model.opset_imports) for piece in cut(nodes, values, _PIECE_NODES)]
        settings = [_options(threads, optimize, config, arena) for _ in programs]
        self._parts = list(map(_Part, programs, map(plugin.add_to, settings) if plugin else settings))
        self.inputs = [name_of(value) for value in model.graph.inputs]
        self.outputs = [name_of(value) for value in dict.fromkeys(values)]

    @classmethod
    def of_nodes(
        cls,
        nodes: Sequence[ir.Node],
        outputs: Sequence[str],
        threads: int = 1,
        *,
        optimize: bool = True,
        config: Mapping[str, str] = _UNFUSED,
        arena: bool = True,
    ) -> "Session":
        """A few nodes of one graph on their own. What they read from other nodes becomes an input of free shape.

        By default QDQ nodes run as written: the integer kernels that they would fuse into saturate on some CPUs.
        """
        graph = nodes[0].graph
        assert graph is not None
        values = _find({name_of(value): value for node in nodes for value in node.outputs}, list(outputs))
        program = _Program.of_nodes(nodes, values, graph.opset_imports)
        try:
            part = _Part(program, _options(threads, optimize, config, arena))
        except ModelError:
            # From opset 21 on, its optimizers can leave a graph invalid once they move a Transpose past an int8 pair.
            part = _Part(program, _options(threads, False, config, arena))
        session = cls.__new__(cls)
        session._parts, session.inputs, session.outputs = [part], part.inputs, part.outputs
        return session

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name. Entries of the feed that are not inputs are ignored."""
        if missing := [name for name in self.inputs if name not in feed]:
            raise ModelError(f"The model needs the input {missing[0]!r}, but was given {list(feed)}.")
        if len(self._parts) == 1:
            return self._parts[0].run(feed)
        known = dict(feed)
        for part in self._parts:
            known |= part.run(known)
        return {name: known[name] for name in self.outputs}

    def nodes_on_cpu(self) -> list[tuple[str, str]]:
        """With a `plugin`: the name and op type of each node that it did not take."""
        on_cpu = (piece for part in self._parts for piece in part.assignments() if piece.ep_name == _CPU)
        return [(node.name, node.op_type) for piece in on_cpu for node in piece.get_nodes()]

    @property
    def uses_plugin(self) -> bool:
        """With a `plugin`: whether it took any node."""
        return any(piece.ep_name != _CPU for part in self._parts for piece in part.assignments())


def trace_kernels(
    model: ir.Model, feed: Mapping[str, Array], op_types: Container[str], optimize: bool
) -> list[tuple[ir.Node, list[list[int]], list[int]]]:
    """Each call of these ops in one run, after any fusions: its node, its inputs' shapes and its output's."""
    # The profile leaves out the shapes of packed weights.
    config = {"session.disable_prepacking": "1", "session.optimized_model_external_initializers_file_name": "weights"}
    options = _options(1, optimize, config)
    if optimize:
        # The level above this one only changes layouts, in ways that are particular to the CPU.
        options.graph_optimization_level = _Levels.ORT_ENABLE_EXTENDED
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.optimized_model_filepath = str(Path(folder, "as_run.onnx"))
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        runtime = _Program.of_model(model, list(model.graph.outputs)).start(options)
        with _as_model_error("run the model"):
            runtime.run(None, {name_of(value): feed[name_of(value)] for value in model.graph.inputs})
        profile = Path(runtime.end_profiling()).read_text(encoding="utf-8")
        nodes = all_nodes(ir.load(options.optimized_model_filepath).graph)
    by_event = {(f"{node.name}_kernel_time", node.op_type): node for node in nodes}
    calls = []
    for event in json.loads(profile):
        if (details := event["args"]).get("op_name") in op_types:
            inputs, outputs = ([s for t in details[f"{side}_type_shape"] for s in t.values()] for side in _SIDES)
            # The nodes that ONNX Runtime expands a function into may have no names.
            node = by_event.get((event["name"], details["op_name"])) or ir.node(details["op_name"], [])
            calls.append((node, inputs, outputs[0] if outputs else []))
    return calls
