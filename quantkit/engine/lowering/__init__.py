"""From ONNX nodes to the steps of a plan, for one set of input shapes."""
