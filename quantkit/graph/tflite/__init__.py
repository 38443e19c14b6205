"""The .tflite format, and the reader that turns such a file into a QDQ model."""
