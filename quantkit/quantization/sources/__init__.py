"""What `quantize` can start from."""
