"""A sample in the wrong units is named, and data that only varies is let through."""

import numpy as np
import pytest

import quantkit
from tests.graph.support import parse

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (40, 3, 8, 8)).astype(np.float32)
NOISE = RNG.standard_normal(PIXELS.shape, np.float32)
SIGNED, UNIT = (PIXELS - 115) / 58, PIXELS / 255
RESIZED = 0.7 * PIXELS + 0.3 * PIXELS[..., ::-1]


def calibrate(samples, batch="N", **options):
    channels = samples.shape[1]
    signature = f"(float[{batch},{channels},8,8] x) => (float[{batch},2,8,8] y)"
    return quantkit.calibrate(parse(f"{signature} {{ y = Conv(x, w) }}", w=(2, channels, 1, 1)), samples, **options)


def mixed(usual, odd, rows=(21,)):
    samples = usual.copy()
    samples[list(rows)] = odd[list(rows)]
    return samples


@pytest.mark.parametrize("batch", ["N", 3])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (SIGNED, PIXELS),
        (UNIT, PIXELS),
        (PIXELS, SIGNED),
        (PIXELS, UNIT),
        (SIGNED, PIXELS - np.float32(116.78)),
        (UNIT[:, :1], PIXELS[:, :1]),
        (PIXELS[:, :1], SIGNED[:, :1]),
        (RESIZED / 255, RESIZED),
    ],
)
def test_a_sample_in_other_units_is_named(usual, odd, batch):
    with pytest.raises(quantkit.DataError, match=r"Sample data\[21\] seems.*input 'x'"):
        calibrate(mixed(usual, odd), batch)


def test_the_check_can_be_switched_off():
    with pytest.raises(quantkit.DataError, match="--no-check-units"):
        calibrate(mixed(UNIT, PIXELS))
    assert calibrate(mixed(UNIT, PIXELS), check_units=False).samples == 40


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


SCENE = RNG.uniform(0.3, 1, (40, 1, 8, 8)).astype(np.float32)
IN_ONE_UNIT = {
    "a frosty night among warm days, in degrees": mixed((35 * SCENE).round(2), SCENE.round(2)),
    "a fire on a cold plain, in degrees": mixed(SCENE.round(2), (250 * SCENE).round(2)),
    "a street among rooms, in metres": mixed(SCENE.round(3), (80 * SCENE).round(3)),
    "a wall among streets, in 256ths of a metre": mixed((80 * 256 * SCENE).round(), (256 * SCENE).round()) / 256,
    "a bang among whispers, as power": mixed(SCENE**2, 200 * SCENE**2),
    "a silence among songs, in decibels": mixed(80 * SCENE, SCENE),
    "a bang among whispers, as a wave": mixed(NOISE, 255 * NOISE),
}


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("name", IN_ONE_UNIT)
def test_measurements_in_one_unit_pass_however_far_apart(name, copies):
    assert calibrate(IN_ONE_UNIT[name][:, :1].repeat(copies, axis=1)).samples == 40
