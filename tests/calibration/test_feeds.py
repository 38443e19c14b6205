import numpy as np
import pytest
from PIL import Image

import quantkit


def test_feeds_are_the_preprocessed_images_in_order(sample, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    feeds = list(quantkit.read_samples(sample.model, tmp_path, mean=100, std=50))
    assert [feed["image"].shape for feed in feeds] == [(1, 1, 8, 8)] * 3
    np.testing.assert_allclose([feed["image"][0, 0] for feed in feeds], (pixels - 100.0) / 50, atol=1e-6)


def test_a_wrong_path_is_an_error_before_the_first_feed_is_asked_for(sample, tmp_path):
    with pytest.raises(quantkit.DataError, match="missing"):
        quantkit.read_samples(sample.model, tmp_path / "missing")
