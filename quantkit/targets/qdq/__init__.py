"""Writes a plan as QuantizeLinear and DequantizeLinear nodes."""
