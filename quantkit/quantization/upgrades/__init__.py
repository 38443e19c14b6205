"""Which nodes get more precision than 8 bits."""
