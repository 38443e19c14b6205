"""Arm Compute Library."""
