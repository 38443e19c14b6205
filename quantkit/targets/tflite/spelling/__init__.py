"""Rewrites an ONNX graph into the ops, and the fixed sizes, that the rules of the writer take."""
