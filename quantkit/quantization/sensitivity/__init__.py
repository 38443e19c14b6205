"""How much each tensor's noise does to the outputs."""
