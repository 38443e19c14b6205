"""Kernel generators. A change to any file here starts a new disk cache."""
