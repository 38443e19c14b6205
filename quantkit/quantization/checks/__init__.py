"""How good a quantized model is, by samples that played no part in making it."""
