"""The runtimes that files are made for."""
