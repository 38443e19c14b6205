"""Builds ResNet-18 as a float ONNX model from its published weights, without PyTorch.

The weights are timm's `resnet18.a1_in1k`, by Ross Wightman, under Apache-2.0.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

_STAGES, _BLOCKS_PER_STAGE = 4, 2
_NORM_PARAMETERS = "weight", "bias", "running_mean", "running_var"


def download_weights() -> dict[str, np.ndarray]:
    """47 MB from Hugging Face on the first call, and from its cache after that."""
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def build(weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """From `image` [batch, 3, 224, 224] to `logits` [batch, 1000]. Nodes have the names of PyTorch's modules."""
    network = _Network(weights)
    x = network.add("Relu", "act1", network.convolve("conv1", "bn1", "image", stride=2))
    x = network.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, _STAGES + 1):
        for block in range(_BLOCKS_PER_STAGE):
            x = network.block(f"layer{stage}.{block}", x, stride=2 if stage > 1 and block == 0 else 1)
    x = network.add("Flatten", "flatten", network.add("GlobalAveragePool", "global_pool", x))
    network.nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], "fc", transB=1))

    used = {name for node in network.nodes for name in node.input}
    graph = helper.make_graph(
        network.nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(weights[name], name) for name in sorted(weights.keys() & used)],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


class _Network:
    """Collects nodes. Each method returns the name of its result."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}.output"], name, **attributes))
        return f"{name}.output"

    def convolve(self, name: str, norm: str, x: str, stride: int) -> str:
        padding = self._weights[f"{name}.weight"].shape[-1] // 2
        x = self.add("Conv", name, x, f"{name}.weight", strides=[stride] * 2, pads=[padding] * 4)
        return self.add("BatchNormalization", norm, x, *(f"{norm}.{part}" for part in _NORM_PARAMETERS))

    def block(self, name: str, x: str, stride: int) -> str:
        y = self.add("Relu", f"{name}.act1", self.convolve(f"{name}.conv1", f"{name}.bn1", x, stride))
        y = self.convolve(f"{name}.conv2", f"{name}.bn2", y, stride=1)
        if stride > 1:
            x = self.convolve(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        return self.add("Relu", f"{name}.act2", self.add("Add", f"{name}.add", y, x))
