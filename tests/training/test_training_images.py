"""Image files of every depth and colour space, and damaged ones."""

import json
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.deep_images import png, ppm, tiff

from archdsl import UsageError
from archdsl.analysis.runs import Decoding
from archdsl.training.data import Sample
from archdsl.training.images import Images, measured_white

WRITERS = {
    "png": png,
    "ppm": ppm,
    **{
        f"tiff {dtype} {deflate=}": partial(tiff, dtype=dtype, deflate=deflate)
        for dtype in ("<u2", ">u2")
        for deflate in (False, True)
    },
}


def values(white, *channels):
    return np.random.default_rng(0).integers(white + 1, size=(4, 6, *channels))


def read(*paths, shape=(1, 4, 6)):
    """The images from 0 to 1, with the channels last."""
    samples = [Sample(path, "a") for path in paths]
    images = Images(samples, ["a"], shape, Decoding(white=measured_white(samples)))
    return images.pixels.permute(0, 2, 3, 1).numpy().squeeze() / 255


def same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_deep_images_keep_every_bit(tmp_path, form, channels, white):
    stored = values(white, channels)
    WRITERS[form](tmp_path / "a", stored)
    same(read(tmp_path / "a", shape=(channels, 4, 6)), stored.squeeze() / white)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<i4", ">i4", "<f4", ">f4"])
def test_signed_and_float_values_keep_their_sign(tmp_path, dtype, deflate):
    stored = values(4095) - 1024
    tiff(tmp_path / "a", stored, dtype, deflate)
    same(read(tmp_path / "a"), stored / 4095)


@pytest.mark.parametrize(("dtype", "unit"), [("<u4", 4e6), ("<f4", 1e-9)])
def test_values_of_no_usual_depth_are_scaled_by_the_largest(tmp_path, dtype, unit):
    tiff(tmp_path / "a", values(1000) * unit, dtype)
    same(read(tmp_path / "a"), values(1000) / values(1000).max())


def test_a_dark_image_stays_darker_than_the_others(tmp_path):
    png(tmp_path / "dark", values(200))
    png(tmp_path / "light", values(4095))
    same(read(tmp_path / "dark", tmp_path / "light")[0], values(200) / 4095)


def test_mixed_depths_agree(tmp_path):
    Image.fromarray(values(255).astype(np.uint8)).save(tmp_path / "8.png")
    png(tmp_path / "16.png", values(255) * 257)
    png(tmp_path / "colour.png", np.dstack([values(255) * 257] * 3))
    tiff(tmp_path / "float.tif", values(255) / 255, "<f4")
    tiff(tmp_path / "negative.tif", (255 - values(255)) * 257, tags={262: 0})
    tiff(
        tmp_path / "turned.tif",
        np.dstack([np.rot90(values(255)) * 257] * 3),
        tags={274: 6},
    )
    same(read(*tmp_path.iterdir()), [values(255) / 255] * 6)


@pytest.mark.parametrize("channels", [1, 3])
def test_deep_images_are_put_on_white(tmp_path, channels):
    colour, opacity = values(4095, channels), values(1, 1)
    png(tmp_path / "a", np.dstack([colour, 65535 * opacity]))
    expected = np.where(opacity, colour / 4095, 1).squeeze()
    same(read(tmp_path / "a", shape=(channels, 4, 6)), expected)


@pytest.mark.parametrize("missing", [np.nan, np.inf, -3.4e38])
def test_a_missing_value_is_named(tmp_path, missing):
    tiff(tmp_path / "map.tif", np.full((4, 6), missing), "<f4")
    with pytest.raises(UsageError, match=r"map\.tif.*no-data"):
        read(tmp_path / "map.tif")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["CMYK", "LAB", "YCbCr", "P"])
def test_other_colour_spaces_are_converted(tmp_path, mode, channels):
    image = Image.new("RGB", (6, 4), (204, 102, 51))
    image.save(tmp_path / "plain.png")
    image.convert(mode).save(tmp_path / "odd.tif", compression="tiff_lzw")
    plain, odd = read(
        tmp_path / "plain.png", tmp_path / "odd.tif", shape=(channels, 4, 6)
    )
    np.testing.assert_allclose(odd, plain, atol=0.02)


def test_a_palettes_transparent_entry_is_white(tmp_path):
    image = Image.fromarray(values(1).astype(np.uint8))
    image.putpalette([0, 0, 0] * 2)
    image.save(tmp_path / "a.png", transparency=1)
    same(read(tmp_path / "a.png"), values(1))


def exif(*entries):
    fields = b"".join(struct.pack("<2HI4s", *each) for each in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


TURNED = (274, 3, 1, b"\6")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tags", "turns"),
    [
        (b"Exif\0\0nonsense", 0),
        (exif(TURNED)[:-9], 0),
        (exif((274, 2, 2, b"x")), 0),
        (exif(TURNED, (282, 2, 3, b"no")), 1),
        (exif(TURNED, (34665, 4, 1, b"\xff\xff\xff\x7f")), 1),
    ],
)
def test_damaged_exif_does_not_hide_an_image(tmp_path, tags, turns):
    stored = np.rot90(values(255), turns).astype(np.uint8)
    Image.fromarray(stored).save(tmp_path / "a.png", exif=tags)
    same(read(tmp_path / "a.png"), values(255) / 255)


@pytest.mark.parametrize("form", WRITERS)
def test_a_cut_off_file_is_named(tmp_path, form):
    path = tmp_path / "cut"
    WRITERS[form](path, values(4095, 3))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match="cannot read the image .*cut"):
        read(path)


def test_eval_uses_the_scale_that_was_trained_on(run):
    random = np.random.default_rng(0)
    for folder, name, level in [
        ("data", "dim", 900),
        ("data", "lit", 3000),
        ("new", "dim", 900),
    ]:
        Path(folder, name).mkdir(parents=True)
        for number in range(10):
            png(
                f"{folder}/{name}/{number}.png",
                random.integers(level, level + 50, (4, 4)),
            )
    options = ["--data", "data", "-o", "run", "--lr", 0.2, "--batch", 4, "--epochs", 5]
    assert run("train", "-e", "1x4x4 → GAP → Linear(2)", *options).exit_code == 0
    stored = json.loads(Path("run/run.json").read_text())["preprocessing"]
    assert stored["white"] == {"integer": 4095}
    # By themselves these would pass for bright images of 10 bits.
    assert (
        json.loads(run("eval", "run", "--data", "new", "--json").stdout)["accuracy"]
        == 1
    )
