"""Integer operators as immutable values, each with a plain numpy reference. Tensors are NHWC."""
