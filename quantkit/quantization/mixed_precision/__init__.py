"""Which layers or tensors get more precision than 8 bits."""
