"""Joins what exporters spell out into one op: Gelu and LayerNormalization."""
