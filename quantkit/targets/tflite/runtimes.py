"""The runtimes that read .tflite files. A detour that only some of them need says which."""

from enum import Enum


class DeviceRuntime(Enum):
    LITERT = "LiteRT"
    ARM_NN = "Arm NN"
    MICRO = "LiteRT Micro"
    ETHOS_U = "Ethos-U"


LITERT, ARM_NN, MICRO, ETHOS_U = DeviceRuntime
