"""The litert target: a .tflite file for XNNPACK, on the CPUs of phones and boards."""
