"""Mergeable statistics, range methods and the calibration table."""
