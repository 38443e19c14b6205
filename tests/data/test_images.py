import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from quantkit.errors import DataError, OptionError

FREE = (1, 3, None, None)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = PIXELS[..., 0]


def nchw(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)[None].astype(np.float32)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def palette_image():
    image = Image.frombytes("P", (10, 6), bytes(range(60)))
    image.putpalette(PIXELS.tobytes())
    image.info["transparency"] = bytes(range(60))
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("bits.png", Image.fromarray(GREY > 99), np.dstack([GREY > 99] * 3) * 255),
        ("palette.png", palette_image(), PIXELS),
        ("alpha.png", Image.fromarray(np.dstack([PIXELS, GREY])), PIXELS),
        ("cmyk.tif", Image.frombytes("CMYK", (10, 6), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), PIXELS),
        *(
            (f"deep.{kind}", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3))
            for kind in ("png", "tif", "pgm")
        ),
    ],
)
def test_pixel_formats(stacked, tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(stacked(tmp_path, FREE, preset="raw"), nchw(expected))
    with Image.open(tmp_path / name) as opened:
        np.testing.assert_array_equal(stacked([opened], FREE, preset="raw"), nchw(expected))


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_exif_rotation_is_applied(stacked, tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / f"a.{kind}", exif=exif)
    np.testing.assert_array_equal(stacked(tmp_path, FREE, preset="raw"), nchw(PIXELS))


def test_nested_folders_without_stray_files(dataset, tmp_path):
    images = ["B.JPG", "a/b/été 写真.Png", "a.jpeg"]
    strays = [".DS_Store", "._B.JPG", "Thumbs.db", "a/notes.txt", "__MACOSX/B.JPG", ".cache/c.png", "labels.npy"]
    for name in images + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stray")
    for name in images:
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [batch.names[0] for batch in dataset(tmp_path, FREE, preset="raw")] == images


@pytest.mark.parametrize("kept", [0, 20, 100])
def test_a_corrupt_image_is_named(stacked, photo, kept):
    photo.with_name("bad.png").write_bytes(photo.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"Cannot read the image .*bad\.png"):
        stacked(photo.parent, FREE, preset="raw")


def test_folders_that_cannot_be_used(dataset, photo):
    (photo.parent / "empty").mkdir()
    with pytest.raises(DataError, match="No samples in"):
        dataset(photo.parent / "empty", FREE)
    with pytest.raises(DataError, match=r"does not exist\. Did you mean 'empty'"):
        dataset(photo.parent / "emtpy", FREE)
    np.save(photo.parent / "b.npy", PIXELS)
    with pytest.raises(DataError, match="both images"):
        dataset(photo.parent, FREE)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_an_oversized_image_is_refused_by_its_header(stacked, photo, side):
    data = bytearray(photo.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    photo.write_bytes(data)
    with pytest.raises(DataError, match="past the limit of 160,000,000"):
        stacked(photo, FREE, preset="raw")


def test_a_resize_cannot_pass_the_limit(stacked, photo):
    with pytest.raises(DataError, match="past the limit"):
        stacked(photo, FREE, preset="raw", resize=100_000)


def test_mean_and_std_in_either_unit(stacked, photo):
    expected = nchw((PIXELS[..., ::-1] / 255 - [0.2, 0.4, 0.6]) / 0.5)
    in_255 = stacked(photo, FREE, color="bgr", mean="51,102,153", std=127.5)
    in_1 = stacked(photo, FREE, color="bgr", mean=[0.2, 0.4, 0.6], std=0.5, pixel_max=1)
    np.testing.assert_allclose([in_255, in_1], [expected] * 2, atol=1e-6)
    np.testing.assert_allclose(stacked(photo, FREE, pixel_max=1), nchw(PIXELS / 255), atol=1e-6)


@pytest.mark.parametrize(
    ("preset", "color", "expected"),
    [
        ("unit", None, PIXELS / 255),
        ("signed", None, PIXELS / 127.5 - 1),
        ("caffe", None, PIXELS[..., ::-1] - [103.939, 116.779, 123.68]),
        ("imagenet", "bgr", ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[..., ::-1]),
    ],
)
def test_presets(stacked, photo, preset, color, expected):
    actual = stacked(photo, (1, 3, 6, 10), preset=preset, color=color, resize=0)
    np.testing.assert_allclose(actual, nchw(expected), atol=1e-5)


def test_the_imagenet_preset_and_recipe_scale_to_256_and_crop_224(stacked, sample):
    image = Image.fromarray(PIXELS).resize((500, 375))
    crop = np.asarray(image.resize((341, 256), Image.BILINEAR))[16:240, 58:282]
    expected = nchw((crop / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    recipe = sample.recipe.with_name("imagenet.toml")
    np.testing.assert_allclose(stacked(image, (1, 3, 224, 224), recipe=recipe), expected, atol=1e-5)
    np.testing.assert_allclose(stacked(image, FREE, preset="imagenet"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": "4,5", "fit": "crop"}, PIXELS[1:5, 2:7]),
        ({"size": "3,7", "fit": "crop"}, PIXELS[2:5, 2:9]),
        ({"size": "8,10", "fit": "pad", "fill": 9}, np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)), constant_values=9)),
        ({"size": "6,13", "fit": "pad", "align": "top-left"}, np.pad(PIXELS, ((0, 0), (0, 3), (0, 0)))),
        ({"size": "12x30", "fit": "stretch"}, PIXELS.repeat(2, 0).repeat(3, 1)),
        ({"size": 12, "resize": 12}, PIXELS.repeat(2, 0).repeat(2, 1)[:, 4:16]),
        ({"resize": 12}, PIXELS.repeat(2, 0).repeat(2, 1)),
        ({"size": 20, "fit": "pad"}, np.pad(PIXELS.repeat(2, 0).repeat(2, 1), ((4, 4), (0, 0), (0, 0)))),
    ],
)
def test_fitting(stacked, photo, options, expected):
    actual = stacked(photo, FREE, preset="raw", interpolation="nearest", **options)
    np.testing.assert_array_equal(actual, nchw(expected))


def test_the_yolo_presets_letterbox_on_grey_and_shrink_without_smoothing(stacked):
    # At a third of the size, OpenCV's bilinear filter reads the middle pixel of each nine.
    pixels = np.random.default_rng(0).integers(0, 256, (9, 18, 3), np.uint8)
    centred, cornered = (
        np.pad(pixels[1::3, 1::3], (rows, (0, 0), (0, 0)), constant_values=114) for rows in ((1, 2), (0, 3))
    )
    np.testing.assert_allclose(stacked(pixels, (1, 3, 6, 6), preset="yolo"), nchw(centred) / 255)
    np.testing.assert_array_equal(stacked(pixels, (1, 3, 6, 6), preset="yolox"), nchw(cornered[..., ::-1]))
    assert stacked(pixels, FREE, preset="yolo").shape == (1, 3, 640, 640)


def test_size_layout_and_type_come_from_the_model(stacked, photo):
    np.testing.assert_array_equal(
        stacked(photo, (1, 4, 6, 3), "uint8", fit="crop"), PIXELS[None, 1:5, 2:8], strict=True
    )
    luma = PIXELS @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(stacked(photo, (1, 1, 6, 10), preset="raw"), nchw(luma), atol=0.51)
    np.testing.assert_allclose(stacked(photo, (None, 6, 10), preset="raw"), luma[None], atol=0.51)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[None], PIXELS.transpose(2, 0, 1)[None]])
def test_uint8_arrays_are_pixels(stacked, pixels):
    np.testing.assert_array_equal(stacked(pixels, (1, 3, 4, 6), std=2, fit="crop"), nchw(PIXELS[1:5, 2:8] / 2))
    np.testing.assert_array_equal(stacked(pixels, (1, 3, 6, 10), preset="raw"), nchw(PIXELS))
    with pytest.raises(OptionError, match="--preset imagenet"):
        stacked(pixels, FREE)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (FREE, {}, r"(?s)--preset imagenet.*--mean.*--recipe"),
        (FREE, {"size": 4, "fit": "crop"}, "State how pixels"),
        (FREE, {"mean": [0.485, 0.456, 0.406], "std": 0.225}, "Give --pixel-max 1"),
        (FREE, {"preset": "imagenet", "mean": 0.5}, "Give --pixel-max 1"),
        (FREE, {"mean": 120, "std": 0.017}, "inverse"),
        (FREE, {"mean": 127.5, "pixel_max": 1}, "Give --pixel-max 255"),
        (FREE, {"preset": "imagenet", "fill": 114}, "Give --fit pad"),
        (FREE, {"std": 0}, "above zero"),
        (FREE, {"mean": [1, 2]}, "2 values"),
        (FREE, {"preset": "raw", "fit": "stretch"}, "needs --size"),
        (FREE, {"preset": "raw", "color": "gray"}, "3 channel"),
        ((1, 3, 8, 8), {"preset": "raw", "layout": "nhwc"}, "is not nhwc"),
        ((1, 3, 8, 8), {"preset": "raw", "size": 9}, "does not fit"),
        ((1, 3, 8, 8), {"preset": "raw"}, "a.png is 6 x 10.*--fit"),
        ((1, 3, 8, 8), {"preset": "raw", "fit": "crop"}, "--resize 8"),
        ((1, 1, 8, 8), {"preset": "imagenet"}, "gray"),
        ((1, 3, 8, None), {"preset": "raw"}, "--size"),
        ((None,) * 4, {"preset": "raw"}, "--layout"),
        ((1, 10), {"preset": "raw"}, "not a batch of images"),
    ],
)
def test_nothing_is_guessed(stacked, photo, shape, options, message):
    with pytest.raises((OptionError, DataError), match=message):
        stacked(photo, shape, **options)


def test_a_sub_folder_for_each_input(dataset, tmp_path):
    inputs = {"left": (FREE, "float32"), "right": (FREE, "float32"), "depth": ((1, 1), "float32")}
    for name in inputs:
        (tmp_path / name).mkdir()
    for index in range(2):
        Image.fromarray(PIXELS // (index + 1)).save(tmp_path / f"left/{index}.png")
        Image.fromarray(PIXELS // (index + 3)).save(tmp_path / f"right/{index}.png")
        np.save(tmp_path / f"depth/{index}.npy", [index + 7.0])
    feed = list(dataset(tmp_path, inputs, std=2))[1].feed
    np.testing.assert_array_equal([feed["left"], feed["right"]], [nchw(PIXELS // 2) / 2, nchw(PIXELS // 4) / 2])
    assert feed["depth"].tolist() == [[8]]
    (tmp_path / "right/1.png").rename(tmp_path / "right/2.png")
    with pytest.raises(DataError, match="sample 1 has a file for only some"):
        dataset(tmp_path, inputs, std=2)
