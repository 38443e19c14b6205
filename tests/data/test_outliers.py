"""A sample in the wrong units is named, and data that only varies is let through."""

import numpy as np
import pytest

import quantkit
from tests.graph.support import parse

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (40, 3, 8, 8)).astype(np.float32)
NOISE = RNG.standard_normal(PIXELS.shape, np.float32)
SIGNED, UNIT = (PIXELS - 115) / 58, PIXELS / 255


def calibrate(samples, batch="N"):
    model = parse(f"(float[{batch},3,8,8] x) => (float[{batch},2,8,8] y) {{ y = Conv(x, w) }}", w=(2, 3, 1, 1))
    return quantkit.calibrate(model, samples)


def mixed(usual, odd, rows=(21,)):
    samples = usual.copy()
    samples[list(rows)] = odd[list(rows)]
    return samples


@pytest.mark.parametrize("batch", ["N", 3])
@pytest.mark.parametrize(
    ("usual", "odd"), [(SIGNED, PIXELS), (UNIT, PIXELS), (NOISE, 255 * NOISE), (PIXELS, SIGNED), (PIXELS, UNIT)]
)
def test_a_sample_in_other_units_is_named(usual, odd, batch):
    with pytest.raises(quantkit.DataError, match=r"Sample data\[21\] seems.*input 'x'"):
        calibrate(mixed(usual, odd), batch)


def test_several_are_counted_across_chunks():
    with pytest.raises(quantkit.DataError, match=r"Samples data\[2\], data\[17\], data\[30\] and 2 more seem"):
        calibrate(mixed(UNIT, PIXELS, (39, 30, 17, 2, 35)))


@pytest.mark.parametrize(
    "samples",
    [
        mixed(PIXELS, PIXELS // 128),
        mixed(PIXELS, PIXELS / 100),
        mixed(PIXELS // 128, PIXELS),
        mixed(PIXELS, 0 * PIXELS),
        mixed(SIGNED, 0 * SIGNED),
        mixed(UNIT, UNIT / 255),
        mixed(NOISE / 400, NOISE / 4),
        mixed(3000 * NOISE, NOISE),
        mixed(NOISE, np.where(NOISE > 2, 900, NOISE)),
        *(NOISE * np.geomspace(top / 100, top, 40, dtype="f")[:, None, None, None] for top in (1, 20, 100)),
    ],
)
def test_dark_photos_blank_frames_loud_sounds_and_bright_objects_pass(samples):
    assert calibrate(samples).samples == 40
