"""Rewrites of a lowered plan: its order, layouts, fusion and memory."""
