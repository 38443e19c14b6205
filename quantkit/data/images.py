"""Decodes images and turns them into model inputs."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantkit.data.inputs import check_size
from quantkit.data.preprocessing import Preprocessing
from quantkit.errors import DataError
from quantkit.numerics.affine import Array

MAX_IMAGE_PIXELS = 160_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
}


def preprocess(source: Path | Image.Image | Array, steps: Preprocessing, name: str) -> Array:
    """A float32 batch of one, from a file, a Pillow image or uint8 pixels of shape [H, W] or [H, W, C]."""
    image = _fitted(_decoded(source, "L" if steps.color == "gray" else "RGB", name), steps, name)
    check_size((len(image.getbands()), image.height, image.width), name)
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    values = np.array(planes[::-1] if steps.color == "bgr" else planes, np.float32, order="C")
    values -= np.array(steps.mean, np.float32)[:, None, None]
    values /= np.array(steps.std, np.float32)[:, None, None]
    if steps.layout is None:
        return values
    return (values if steps.layout == "nchw" else values.transpose(1, 2, 0))[None]


def _decoded(source: Path | Image.Image | Array, mode: str, name: str) -> Image.Image:
    if isinstance(source, np.ndarray):
        return _in_mode(Image.fromarray(source), mode, name)
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        upright.format = source.format
        return _in_mode(upright, mode, name)
    try:
        with Image.open(source, formats=_FORMATS) as image:
            _check_pixels(image.size, str(source))
            ImageOps.exif_transpose(image, in_place=True)
            return _in_mode(image, mode, str(source))
    except (DataError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise DataError(f"Image {source} is past the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        reason = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"Cannot read the image {source}: {reason}. Remove it, or save it as JPEG or PNG.") from None


def _in_mode(image: Image.Image, mode: str, name: str) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray(((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise DataError(f"Image {name} has 32-bit values, whose range is not known. Give it as a .npy array.")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert(mode)


def _fitted(image: Image.Image, steps: Preprocessing, name: str) -> Image.Image:
    if steps.resize:
        shorter = min(image.size)
        scaled = (image.width * steps.resize // shorter, image.height * steps.resize // shorter)
        _check_pixels(scaled, f"{name}, once resized,")
        image = _resized(image, scaled, steps)
    if steps.size is None or image.size == steps.size[::-1]:
        return image
    height, width = steps.size
    if steps.fit == "stretch":
        return _resized(image, (width, height), steps)
    if steps.fit == "pad":
        return _letterboxed(image, width, height, steps)
    mismatch = f"Image {name} is {image.height} x {image.width} (height x width) and the input {height} x {width}"
    if steps.fit is None:
        raise DataError(f"{mismatch}. Give --fit stretch, --fit crop (after --resize N, if wanted) or --fit pad.")
    if image.width < width or image.height < height:
        raise DataError(f"{mismatch}, so it cannot be cropped. Give --resize {max(width, height)} or more.")
    # Halves round to even, as in torchvision.
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _letterboxed(image: Image.Image, width: int, height: int, steps: Preprocessing) -> Image.Image:
    scale, centred = min(width / image.width, height / image.height), steps.align == "center"
    # Ultralytics, which centres, rounds the scaled size. YOLOX, which does not, rounds it down.
    across, down = (max(1, round(side * scale) if centred else int(side * scale)) for side in image.size)
    canvas = Image.new(image.mode, (width, height), (steps.fill,) * len(image.getbands()))
    corner = ((width - across) // 2, (height - down) // 2) if centred else (0, 0)
    canvas.paste(_resized(image, (across, down), steps), corner)
    return canvas


def _resized(image: Image.Image, size: tuple[int, int], steps: Preprocessing) -> Image.Image:
    if steps.interpolation == "opencv":
        # Unlike `resize`, this reads only the four nearest pixels however much it shrinks.
        return image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    return image.resize(size, _FILTERS[steps.interpolation])


def _check_pixels(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise DataError(
            f"Image {name} has {size[0]} x {size[1]} pixels, past the limit of {MAX_IMAGE_PIXELS:,}. Scale it down."
        )
