"""Scales, zero points, fixed-point multipliers and error measures, on numpy alone."""
