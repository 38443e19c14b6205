"""The GPU adapter, and the compiled shaders on it. This is the only module that imports wgpu."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from math import prod
from typing import Any

from quantkit.engine.kernels.gpu.dispatch import INPUT_BUFFERS, Shader
from quantkit.errors import DeviceError

try:
    import wgpu
except ImportError as error:
    raise DeviceError("The GPU path needs wgpu. Install it with `pip install wgpu`.") from error

_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_INNERMOST_UNROLL = re.compile(r"#unroll (\w+) (\S+)\n((?:(?!#unroll).)*?)#end", re.DOTALL)


class Device:
    """`largest_buffer` and `widest_dispatch` are the adapter's limits."""

    def __init__(self, adapter: Any) -> None:
        self.native = adapter.request_device_sync()
        info, limits = adapter.info, self.native.limits
        self.is_software = info["adapter_type"] == "CPU"
        kind = "a software adapter that runs on the CPU" if self.is_software else "a GPU"
        self.description = f"{info['device']}, {kind}, through {info['backend_type']}"
        self.largest_buffer = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 2**20)
        self.widest_dispatch = limits["max-compute-workgroups-per-dimension"]
        kinds = ["uniform", *["read-only-storage"] * (len(INPUT_BUFFERS) + 2), "storage"]
        self.bindings = self.native.create_bind_group_layout(
            entries=[{"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(kinds)]
        )
        self._layout = self.native.create_pipeline_layout(bind_group_layouts=[self.bindings])
        self._pipelines: dict[str, Any] = {}

    def pipeline(self, shader: Shader, parameters: list[str]) -> Any:
        """Compiled once for each variant."""
        code = _source(shader, tuple(parameters))
        if code not in self._pipelines:
            stage = {"module": self.native.create_shader_module(code=code), "entry_point": "main"}
            self._pipelines[code] = self.native.create_compute_pipeline(layout=self._layout, compute=stage)
        return self._pipelines[code]

    def check_size(self, size: int) -> None:
        if size > self.largest_buffer:
            raise DeviceError(
                f"A tensor needs {size:,} bytes, and a buffer on {self.description} holds {self.largest_buffer:,}. "
                "Use a smaller input, or device='cpu'."
            )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn wgpu's errors, such as running out of device memory, into DeviceError."""
        try:
            yield
        except wgpu.GPUError as error:
            raise DeviceError(f"{self.description} failed: {error}. Use a smaller input, or device='cpu'.") from error


@cache
def open_device() -> Device:
    """The best adapter there is. OpenGL ones lack what the shaders need."""
    adapters = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] != "OpenGL"]
    if not adapters:
        raise DeviceError(
            "No GPU adapter was found. Install the GPU's Vulkan, Metal or DirectX 12 driver, or use device='cpu'."
        )
    return Device(min(adapters, key=lambda adapter: _BEST_FIRST.index(adapter.info["adapter_type"])))


@cache
def _source(shader: Shader, parameters: tuple[str, ...]) -> str:
    constants = dict(shader.constants)
    lines = [f"const {name} = {value};" for name, value in constants.items()]
    lines.append(f"struct Parameters {{ {', '.join(f'{name}: i32' for name in parameters)} }}")
    lines += [
        (files(__package__) / "shaders" / f"{name}.wgsl").read_text("utf-8") for name in ("common", *shader.files)
    ]
    return _unrolled("\n".join([*lines, shader.code]), constants)


def _unrolled(code: str, constants: Mapping[str, int]) -> str:
    """`#unroll i COUNT ... #end` repeats its lines with i constant, so that arrays stay in registers."""

    def repeated(match: re.Match[str]) -> str:
        name, count, body = match.groups()
        times = prod(constants[factor] if factor in constants else int(factor) for factor in count.split("*"))
        return "".join(f"{{ const {name} = {index};\n{body}}}\n" for index in range(times))

    while (expanded := _INNERMOST_UNROLL.sub(repeated, code)) != code:
        code = expanded
    return code
