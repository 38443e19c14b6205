"""What runs a plan: its stages, and the threads and arenas that they use."""
