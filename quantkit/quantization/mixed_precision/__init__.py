"""Which layers get more precision than 8 bits."""
