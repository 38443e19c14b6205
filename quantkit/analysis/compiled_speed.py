"""How fast a compiled model is on this machine, against float."""

import onnx_ir as ir

from quantkit.analysis.models import NamedModel, aligned, check_comparable
from quantkit.engine.compiler.check_values import check_input
from quantkit.engine.compiler.compile import Compiled
from quantkit.engine.compiler.platforms import PLATFORMS, this_platform
from quantkit.engine.kernels.code.cpus import available_cpus
from quantkit.engine.lowering.qoperators import spell_as_qdq
from quantkit.evaluation.latency import Speed, measure_speed
from quantkit.evaluation.runtimes import EngineRuntime
from quantkit.graph.fixing import with_fixed_shapes
from quantkit.graph.load import input_specs
from quantkit.graph.unquantize import float_stand_in
from quantkit.options.engine import EngineOptions

_SECONDS = 0.5


def runs_here(compiled: Compiled) -> bool:
    """Whether this machine has the object's architecture and instruction set, whatever its system."""
    here = PLATFORMS.get(this_platform())
    alike = here is not None and here.family == PLATFORMS[compiled.platform].family
    return alike and compiled.cpu in (cpu.name for cpu in available_cpus())


def paired(reference: NamedModel, quantized: NamedModel) -> tuple[ir.Model, ir.Model]:
    """Two models that take the same feed. A .tflite file gains conversions for that, which count in its time."""
    reference, (quantized,) = aligned(reference, [quantized])
    check_comparable(reference, quantized)
    return reference.model, quantized.model


def with_stand_in(model: ir.Model, compiled: Compiled) -> tuple[ir.Model, ir.Model]:
    """Like `paired`, without the float model."""
    fixed = with_fixed_shapes(model, {port.name: port.shape for port in compiled.inputs})
    spell_as_qdq(fixed)
    return float_stand_in(fixed), model


def compiled_speed(compiled: Compiled, in_float: ir.Model, model: ir.Model) -> Speed:
    """The engine is timed, as it runs the object's own program."""
    compiled_shapes, feed = {port.name: port.shape for port in compiled.inputs}, {}
    for value, spec in zip(model.graph.inputs, input_specs(model), strict=True):
        shape = value.shape.numpy() if value.shape and value.shape.is_static() else compiled_shapes[spec.name]
        feed[spec.name] = check_input(shape, spec.dtype.name)
    runtime = EngineRuntime(EngineOptions(rounding=compiled.rounding, cpu=compiled.cpu))
    return measure_speed(in_float, model, runtime, feed, _SECONDS)
