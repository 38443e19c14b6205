"""Photos for calibration and for evaluation. No photo, and no part of one, is in both."""

import hashlib
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

# The files that come with scikit-image. README.md has their credits.
FOLDER = Path(str(files("skimage"))) / "data"
PUBLIC_CALIBRATION = "astronaut.png", "brick.png", "camera.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png"
PUBLIC_EVALUATION = "chelsea.png", "clock_motion.png", "coins.png", "gravel.png", "retina.jpg", "rocket.jpg"

_SUFFIXES = ".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"


def public_photos(count: int) -> tuple[list[Image.Image], list[Image.Image]]:
    """`count` crops on each side, since there are only a few photos."""
    return _crops(PUBLIC_CALIBRATION, count), _crops(PUBLIC_EVALUATION, count)


def own_photos(folder: str | Path, count: int) -> tuple[list[Path], list[Path]]:
    """Up to `count` files on each side, from all over the folder. Copies of a file count as one."""
    root = Path(folder).expanduser()
    paths = sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES)
    shuffled = (paths[index] for index in np.random.default_rng(0).permutation(len(paths)))
    by_content: dict[bytes, Path] = {}
    while len(by_content) < 2 * count and (path := next(shuffled, None)):
        by_content.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)
    if len(by_content) < 2:
        raise ValueError(f"{root} needs at least two different photos: one to calibrate with, and one to evaluate on.")
    chosen = list(by_content.values())
    return chosen[::2], chosen[1::2]


def _crops(names: tuple[str, ...], count: int) -> list[Image.Image]:
    photos = [Image.open(FOLDER / name) for name in names]
    rng = np.random.default_rng(0)
    return [_square_from(photos[index * len(photos) // count], rng) for index in range(count)]


def _square_from(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    side = int(min(photo.size) * rng.uniform(0.5, 1))
    left, top = (int(rng.integers(size - side + 1)) for size in photo.size)
    return photo.crop((left, top, left + side, top + side))
