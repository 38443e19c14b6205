"""Restates a model that was quantized elsewhere, with its scales and weights, as the .tflite writer takes it."""
