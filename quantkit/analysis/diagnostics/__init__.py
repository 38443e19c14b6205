"""Checks that explain a bad result by its circumstances, rather than by a layer."""
