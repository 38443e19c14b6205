"""Samples and labels from images, arrays and iterables."""
