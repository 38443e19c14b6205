"""The ethos-u target: a .tflite file without floats, for NPUs and microcontrollers."""
