"""Exact integer execution of quantized models."""
