"""Rounding of weights: layer reconstruction (GPTQ) on samples, or data-free."""
