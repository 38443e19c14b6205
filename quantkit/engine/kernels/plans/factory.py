"""The choice of algorithm for a convolution, from its shape, its weights and the CPU."""

from collections.abc import Sequence
from math import hypot, prod

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine
from quantkit.engine.kernels.plans.depthwise import pack_strips, strip_tasks
from quantkit.engine.kernels.plans.direct import pointwise_tasks, windowed_tasks
from quantkit.engine.kernels.plans.floats import float_scheme
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.regions import RegionPlan
from quantkit.engine.kernels.plans.saturation import fastest_dot
from quantkit.engine.kernels.plans.schemes import Scheme, depthwise_scheme, gemm_scheme, sparsity, transposed_scheme
from quantkit.engine.kernels.plans.sharing import once
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up
from quantkit.engine.kernels.plans.unstructured import Quads, pack_quads, quad_tasks
from quantkit.engine.kernels.plans.winograd import is_exact, pack_winograd, winograd_tasks
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution

Layer = Convolution | FloatConvolution

# Winograd weights take more memory and longer to pack, so a near tie goes to the direct product.
_WORTHWHILE_GAIN = 1.08


def plan_convolution(layer: Layer, step: Step, machine: Machine, epilogue: Sequence[RegionPlan] = ()) -> KernelPlan:
    """The tasks of a convolution, each of which ends with the epilogue's calls for the part that it computed."""
    (x,), y, cpu = step.inputs, step.output, machine.cpu
    if isinstance(layer, Convolution) and (side := winograd_side(layer, y.shape, cpu)):
        packed = once(pack_winograd, layer, cpu, side)
        label = f"Winograd F({side}x{side}, 3x3), {packed.panels.tile.dot.name}"
        return KernelPlan(label, [list(winograd_tasks(packed, layer, x, y, machine, epilogue))])
    if isinstance(layer, Convolution) and _is_depthwise(layer) and (strips := once(pack_strips, layer, cpu)):
        label = f"depthwise, {strips[0].strip.dot.name}"
        return KernelPlan(label, [list(strip_tasks(strips, layer, x, y, machine, epilogue))])
    if isinstance(layer, Convolution) and (quads := _faster_quads(layer, y.shape, cpu)):
        label = f"sparse 1x1 GEMM ({quads.share:.0%} of the weights), {quads.dot.name}"
        return KernelPlan(label, [list(quad_tasks(quads, x, y, machine, epilogue))])
    scheme = once(_scheme, layer, cpu)
    if layer.window.is_pointwise and not isinstance(layer, ConvTranspose) and scheme.name != "depthwise":
        tasks = pointwise_tasks(scheme, x, y, machine, epilogue)
    else:
        blank = stored(layer.input.zero_point, layer.input.dtype) if isinstance(layer, Convolution) else 0
        tasks = windowed_tasks(scheme, x, y, blank, machine, epilogue)
    return KernelPlan(f"{scheme.name}, {scheme.dot.name}", [list(tasks)])


def _scheme(layer: Layer, cpu: Cpu) -> Scheme:
    if isinstance(layer, FloatConvolution):
        return float_scheme(layer, cpu)
    if isinstance(layer, ConvTranspose):
        return transposed_scheme(layer, cpu)
    return depthwise_scheme(layer, cpu) if _is_depthwise(layer) else gemm_scheme(layer, cpu)


def _is_depthwise(layer: Convolution) -> bool:
    return not isinstance(layer, ConvTranspose) and 1 < layer.groups == layer.input_channels == layer.output_channels


def _faster_quads(layer: Convolution, output_shape: tuple[int, ...], cpu: Cpu) -> Quads | None:
    """The layer's weights one by one, if that should beat both the dense and the block-sparse kernel."""
    plain = layer.window.is_pointwise and layer.groups == 1 and not isinstance(layer, ConvTranspose)
    if not plain or (quads := once(pack_quads, layer, cpu)) is None:
        return None
    pixels, (outputs, inputs, *_) = prod(output_shape[:3]), layer.weights.shape
    steps = pixels * ceil_div(outputs, cpu.lanes) * (ceil_div(inputs, 4) * once(_direct, layer, cpu)[1] + 1)
    return quads if ceil_div(pixels, cpu.width) * quads.cost < steps else None


def winograd_side(layer: Convolution, output_shape: tuple[int, ...], cpu: Cpu) -> int | None:
    """The side of the Winograd tile that is exact and should beat the direct product, if there is one."""
    window, (outputs, inputs, *_) = layer.window, layer.weights.shape
    plain = (window.kernel, window.strides, window.dilations, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not plain or isinstance(layer, ConvTranspose) or inputs < 8:
        return None
    vectors, (_, height, width, _) = ceil_div(outputs, cpu.lanes), output_shape
    (direct, work), wide = once(_direct, layer, cpu), cpu.dots[-1]
    inward, outward = cpu.tuning.transform_cycles
    multiplies = height * width * 9 * vectors * inputs / direct.depth * direct.cycles
    fetched = prod(layer.weights.shape) * direct.item_size
    cycles: dict[int | None, float] = {None: _overlapped(cpu, multiplies, fetched) * work}
    for side in (side for side in (2, 4) if once(is_exact, layer, side)):
        positions, tiles = (side + 2) ** 2, round_up(height, side) * round_up(width, side) // side**2
        transforms = ceil_div(inputs, 2 * cpu.lanes) * inward + vectors * outward
        computing = tiles * positions * (vectors * inputs / 2 * wide.cycles + transforms)
        cycles[side] = _overlapped(cpu, computing, positions * inputs * outputs * 2) * _WORTHWHILE_GAIN
    return min(cycles, key=cycles.__getitem__)


def _direct(layer: Convolution, cpu: Cpu) -> tuple[Dot, float]:
    """The direct product's instruction, and the share of its time that blocks of zeros leave."""
    weights = layer.weights.centred()
    *_, cost = sparsity(cpu, weights.transpose(0, 2, 3, 1)[None])
    return fastest_dot(cpu.dots, weights.reshape(-1, 1)), min(cost, 1)


def _overlapped(cpu: Cpu, computing: float, weight_bytes: int) -> float:
    """Weights are fetched during the multiplies, which hides most, but not all, of the shorter of the two."""
    return hypot(computing, weight_bytes * cpu.tuning.fetch_cycles)
