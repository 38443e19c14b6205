"""Writes a QDQ model as a .tflite file, and runs such a file in LiteRT."""
