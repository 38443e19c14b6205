"""What quantization did: metrics, per-layer error and the report."""
