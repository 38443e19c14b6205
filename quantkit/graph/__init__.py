"""Loading, rewriting, running and saving ONNX graphs."""
