"""Which nodes run in integers."""
