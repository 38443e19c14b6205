"""The clipping range of each channel."""
