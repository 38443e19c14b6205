"""Qualcomm's NPU, the HTP, behind ONNX Runtime's QNN provider."""
