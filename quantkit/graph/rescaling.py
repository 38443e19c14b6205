"""The record of equalization that a quantized file carries in its metadata.

A tensor keeps its name from the float model, but channel c (axis 1) holds the float value times a factor. Factors are
whole powers of 2^(1/16), so the record stores one signed byte a channel.
"""

import base64
import json
from collections.abc import Mapping

import numpy as np

from quantkit.numerics.affine import Array

METADATA_KEY = "quantkit.channel_factors.v1"
STEPS_PER_OCTAVE = 16


def _steps(factors: Array) -> Array:
    return np.asarray(np.clip(np.rint(np.log2(factors) * STEPS_PER_OCTAVE), -127, 127), np.int8)


def _factors(steps: Array) -> Array:
    return np.asarray(np.exp2(steps / STEPS_PER_OCTAVE), np.float32)


def recordable(factors: Array) -> Array:
    """The nearest factors that the record holds exactly."""
    return _factors(_steps(factors))


def encode_factors(factors: Mapping[str, Array]) -> str:
    """The metadata value for these tensors' factors."""
    return json.dumps({name: base64.b64encode(_steps(f).tobytes()).decode() for name, f in factors.items()})


def read_factors(metadata: Mapping[str, str]) -> dict[str, Array]:
    """Factors by tensor name; a tensor that is absent was not rescaled."""
    record = json.loads(metadata.get(METADATA_KEY, "{}"))
    return {name: _factors(np.frombuffer(base64.b64decode(text), np.int8)) for name, text in record.items()}
