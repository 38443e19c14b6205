"""What the quantizer decides and every writer takes: placement, scales, factors and integer weights."""
