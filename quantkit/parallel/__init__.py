"""Threads, executors and Dask clusters, which share out passes over the samples."""
