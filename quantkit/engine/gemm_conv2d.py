"""One quantized layer, run directly on numpy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from os import cpu_count
from queue import Empty, SimpleQueue
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from quantkit.engine.kernels.program import Program
from quantkit.engine.kernels.steps import Step, Tensor, allocate
from quantkit.engine.ops.acl_support import acl_refusal
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.convolution import Convolution, Kind, Output
from quantkit.engine.ops.movement import Transpose
from quantkit.engine.ops.operator import Operator, Shape, image_shape, require
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.errors import ModelError
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import Rounding

Layout = Literal["NCHW", "NHWC"]
Activation = Literal["relu", "relu6"] | tuple[float, float] | None

_NAMED_ACTIVATIONS = {None: Clamp(), "relu": Clamp(0), "relu6": Clamp(0, 6)}
_PLANS_KEPT = 8


@dataclass(frozen=True, eq=False)
class GemmConv2d:
    """A convolution with the integer arithmetic of Arm Compute Library's operator of this name.

    >>> conv = GemmConv2d.configure(weights, bias, input=Affine(0.02, 128, "uint8"), weight_scale=0.01,
    ...                             output=Affine(0.1, 0, "uint8"), pads=1, activation="relu")
    >>> y = conv.run(x)

    `layer` is the configuration: an immutable value with the offsets and the output stage.
    """

    layer: Convolution
    kind: ClassVar[Kind | None] = None

    @classmethod
    def configure(
        cls,
        weights: Array | Shape,
        bias: ArrayLike | None = None,
        *,
        input: Affine,
        output: Output,
        weight_scale: ArrayLike,
        weight_zero_point: ArrayLike = 0,
        weight_type: Literal["int8", "uint8"] = "int8",
        strides: int | Shape = 1,
        pads: int | Shape = 0,
        dilations: int | Shape = 1,
        groups: int = 1,
        activation: Activation = None,
        rounding: Rounding = "acl",
    ) -> Self:
        """Check a layer and work out its offsets and output stage. Raises ModelError if it is not valid.

        weights: 8-bit levels [out, in / groups, height, width]. For weights that come with each run, give that
            shape as a tuple, and their type as `weight_type`.
        bias: int32 in units of input scale * weight scale, or float32 for a float32 output.
        output: an Affine to requantize, "float32" to dequantize, or "int32" for the sums.
        weight_scale, weight_zero_point: one value, or one for each output channel.
        strides, dilations: one number, or (height, width). pads: one number, or (top, left, bottom, right).
        activation: "relu", "relu6", or real bounds (low, high).
        """
        require(
            isinstance(weights, np.ndarray | tuple),
            "The layer has no weights. Give an array, or their shape as a tuple if they come with each run.",
        )
        if isinstance(weights, tuple):
            packed = Weights.deferred(cls._weight_shape(weights), weight_type, weight_scale, weight_zero_point)
        else:
            packed = Weights.of(weights.reshape(cls._weight_shape(weights.shape)), weight_scale, weight_zero_point)
        window = Window(packed.shape[2:], _repeated(strides, 2), _repeated(pads, 4), _repeated(dilations, 2))
        clamp = _clamp(activation)
        return cls(Convolution(input, packed, _narrowed(bias), output, window, groups, clamp, rounding, cls.kind))

    @classmethod
    def validate(cls, *arguments: Any, **options: Any) -> str | None:
        """With the arguments of `configure`: why they make no layer, or None if they make one."""
        try:
            cls.configure(*arguments, **options)
        except ModelError as error:
            return str(error)
        return None

    @property
    def acl_refusal(self) -> str | None:
        """Why ACL itself would refuse this layer, or None if it would accept it."""
        return acl_refusal(self.layer)

    def run(
        self,
        x: Array,
        weights: Array | None = None,
        *,
        layout: Layout = "NCHW",
        threads: int | None = None,
        cpu: str | None = None,
    ) -> Array:
        """The result, in the layout of `x`. `cpu` forces an instruction set, such as "avx2" or "portable"."""
        images, threads = self._images(x, layout), (cpu_count() or 1) if threads is None else threads
        # A matrix is its own channels-last form.
        key = images.shape, layout == "NCHW" and x.ndim == 4, threads, cpu
        job = self._job(*key) if weights is None else _Job(self._with(weights), *key)
        return self._result(job.run(images))

    def reference(self, x: Array, weights: Array | None = None, *, layout: Layout = "NCHW") -> Array:
        """The same result from plain numpy."""
        layer, images = self._with(weights), self._images(x, layout)
        if layout == "NCHW" and x.ndim == 4:
            return np.ascontiguousarray(layer.reference(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
        return self._result(layer.reference(images))

    @cached_property
    def _job(self) -> Callable[..., "_Job"]:
        return lru_cache(_PLANS_KEPT)(partial(_Job, self.layer))

    def __reduce__(self) -> tuple[type[Self], tuple[Convolution]]:
        """Plans hold addresses in this process, so a copy starts without them."""
        return type(self), (self.layer,)

    def _with(self, weights: Array | None) -> Convolution:
        if weights is None:
            return self.layer
        return self.layer.with_weights(weights.reshape(self._weight_shape(weights.shape)))

    @staticmethod
    def _weight_shape(shape: Shape) -> Shape:
        return shape

    def _images(self, x: Array, layout: Layout) -> Array:
        require(layout in ("NCHW", "NHWC"), f"The layout is 'NCHW' or 'NHWC', not {layout!r}.")
        dtype = self.layer.input.dtype
        require(getattr(x, "dtype", None) == dtype, f"The input must be a {dtype} array. Use Affine.quantize.")
        image_shape(x.shape)
        return x

    def _result(self, y: Array) -> Array:
        return y


class DepthwiseConv2d(GemmConv2d):
    """Weights [channels * multiplier, 1, height, width] and `groups` = channels. ACL rounds this layer twice."""

    kind = "depthwise"


class FullyConnected(GemmConv2d):
    """Weights [out, depth], for an input [rows, depth]."""

    kind = "fully connected"

    @staticmethod
    def _weight_shape(shape: Shape) -> Shape:
        require(len(shape) == 2, f"Fully connected weights have the shape [out, depth], not {list(shape)}.")
        return *shape, 1, 1

    def _images(self, x: Array, layout: Layout) -> Array:
        require(np.ndim(x) == 2, f"A fully connected input has the shape [rows, depth], not {list(np.shape(x))}.")
        return super()._images(np.asarray(x)[:, None, None], layout)

    def _result(self, y: Array) -> Array:
        return y[:, 0, 0]


class _Job:
    """A layer planned for one input shape, with a memory for each tensor."""

    def __init__(self, layer: Convolution, shape: Shape, channels_first: bool, threads: int, cpu: str | None) -> None:
        operators: list[Operator] = [layer]
        if channels_first:
            operators.insert(0, Transpose(layer.input.dtype, to_channels_last=True))
            if isinstance(layer.output, Affine):
                operators.append(Transpose(layer.output.dtype, to_channels_last=False))
        self._numpy_transposes = channels_first and operators[-1] is layer
        self._source = self._target = Tensor(shape, layer.input.dtype)
        steps = []
        for memory, operator in enumerate(operators, 1):
            x = self._target
            self._target = Tensor(operator.output_shape(x.shape), operator.types[-1], memory=memory)
            steps.append(Step(operator, (x,), self._target))
        self._program = Program(steps, threads, cpu)
        # Fresh pages cost more than a small layer does, so all memories but the result's are used again.
        self._spare: SimpleQueue[list[Array]] = SimpleQueue()

    def run(self, x: Array) -> Array:
        *inner_sizes, result_size = self._program.sizes
        try:
            inner = self._spare.get_nowait()
        except Empty:
            inner = [allocate(size) for size in inner_sizes]
        memories = [*inner, allocate(result_size)]
        self._source.write(memories, x)
        self._program.run(memories)
        self._spare.put(inner)
        y = self._target.take(memories)
        return np.ascontiguousarray(y.transpose(0, 3, 1, 2)) if self._numpy_transposes else y


def _repeated(value: int | Shape, count: int) -> Shape:
    return tuple(np.full(count, value) if np.ndim(value) == 0 else np.asarray(value))


def _narrowed(bias: ArrayLike | None) -> Array | None:
    """numpy's default types as float32 and, where no value is lost, int32."""
    if bias is None:
        return None
    values = np.asarray(bias)
    if values.dtype.kind in "iu" and np.array_equal(values, values.astype(np.int32)):
        return values.astype(np.int32)
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def _clamp(activation: Activation) -> Clamp:
    if isinstance(activation, tuple | list) and len(activation) == 2:
        return Clamp(*activation)
    if isinstance(activation, str | None) and activation in _NAMED_ACTIVATIONS:
        return _NAMED_ACTIVATIONS[activation]
    raise ModelError(f"The activation is 'relu', 'relu6' or bounds (low, high), not {activation!r}.")
