"""The record of equalization that a quantized file carries in its metadata.

A tensor keeps its name from the float model, but channel c (axis 1) holds the float value times a factor. Factors are
whole powers of 2^(1/16), so the record stores one signed byte a channel. Files of release 0.2.0 may have a second
entry, with a bit for each channel of the tensors in which some factors are negative.
"""

import base64
import json
from collections.abc import Mapping

import numpy as np

from quantkit.errors import ModelError
from quantkit.numerics.affine import Array

METADATA_KEY = "quantkit.channel_factors.v1"
SIGNS_KEY = "quantkit.channel_signs.v1"
STEPS_PER_OCTAVE = 16


def _steps(factors: Array) -> Array:
    return np.asarray(np.clip(np.rint(np.log2(factors) * STEPS_PER_OCTAVE), -127, 127), np.int8)


def _factors(steps: Array) -> Array:
    return np.asarray(np.exp2(steps / STEPS_PER_OCTAVE), np.float32)


def recordable(factors: Array) -> Array:
    """The nearest factors that the record holds exactly."""
    return _factors(_steps(factors))


def encode_factors(factors: Mapping[str, Array]) -> dict[str, str]:
    """The metadata entries for these tensors' factors."""
    record = {name: base64.b64encode(_steps(own).tobytes()).decode() for name, own in factors.items()}
    return {METADATA_KEY: json.dumps(record)} if record else {}


def read_factors(metadata: Mapping[str, str]) -> dict[str, Array]:
    """Factors by tensor name; a tensor that is absent was not rescaled."""
    try:
        factors = {name: _factors(steps) for name, steps in _arrays(metadata, METADATA_KEY).items()}
        for name, bits in _arrays(metadata, SIGNS_KEY).items():
            factors[name][np.unpackbits(bits.view(np.uint8), count=len(factors[name])) > 0] *= -1
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError("The file's record of channel factors is damaged. Download or write it again.") from error
    return factors


def _arrays(metadata: Mapping[str, str], key: str) -> dict[str, Array]:
    record = json.loads(metadata.get(key, "{}"))
    return {name: np.frombuffer(base64.b64decode(text), np.int8) for name, text in record.items()}
