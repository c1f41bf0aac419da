"""Data as people really keep it."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.photos import TINY, photos

from archdsl import UsageError
from archdsl.training import data
from archdsl.training.images import image_shape, pixels

GREY = np.tile(np.arange(0, 256, 32, dtype=np.uint8), (8, 1))


def turned():
    image = Image.fromarray(np.rot90(GREY))
    image.getexif()[ExifTags.Base.Orientation] = 6
    return image


@pytest.mark.parametrize(
    "image",
    [
        *(
            Image.fromarray(GREY).convert(mode)
            for mode in ("L", "LA", "P", "RGB", "RGBA")
        ),
        Image.fromarray(GREY.astype(np.uint16) * 257),
        turned(),
    ],
    ids=lambda image: image.mode,
)
@pytest.mark.parametrize("channels", [1, 3])
def test_any_form_of_an_image_gives_the_same_pixels(tmp_path, image, channels):
    image.save(tmp_path / "a.png", exif=image.getexif())
    assert (
        pixels(tmp_path / "a.png", (channels, 8, 8)).tolist()
        == [GREY.tolist()] * channels
    )


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert pixels(tmp_path / "a.png", (3, 2, 2)).min() == 255


def test_the_image_behind_an_input():
    shapes = [(3, 4, 5), (28, 28), (784,), (3072,), (65,), (2, 4, 4)]
    assert list(map(image_shape, shapes)) == [
        (3, 4, 5),
        (1, 28, 28),
        (1, 28, 28),
        (3, 32, 32),
        None,
        None,
    ]


def test_clutter_is_ignored_and_upper_case_is_not(tmp_path):
    photos(tmp_path, count=2)
    Image.new("RGB", (4, 4)).save(tmp_path / "red/IMG.JPG")
    for name in (
        ".DS_Store",
        "red/.DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        "notes.txt",
        "__MACOSX/red/0.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"clutter")
    assert Counter(each.label for each in data.find(str(tmp_path)).samples) == {
        "red": 3,
        "green": 2,
        "blue": 2,
    }


@pytest.mark.parametrize(
    ("name", "length"), [("cut.png", 200), ("empty.jpg", 0), ("phone.HEIC", 0)]
)
def test_an_unreadable_image_is_named(run, name, length):
    photos("data")
    Path("data/red", name).write_bytes(Path("data/red/0.png").read_bytes()[:length])
    assert name in run("train", "-e", TINY, "--data", "data", "--out", "run").stderr
    assert not Path("run").exists()


def test_the_held_out_part_is_seeded_and_stratified(tmp_path):
    found = data.find(str(photos(tmp_path)))
    training, held = found.split(0)
    assert Counter(each.label for each in held) == {"red": 2, "green": 2, "blue": 2}
    assert sorted(training + held) == sorted(found.samples)
    assert found.split(0)[1] == held != found.split(1)[1]


def test_a_folders_own_parts_are_used(tmp_path):
    photos(tmp_path / "Train", count=3)
    photos(tmp_path / "val", ["red"], count=2)
    assert list(map(len, data.find(str(tmp_path)).split(0))) == [9, 2]
    photos(tmp_path / "val", ["pink"], count=1)
    with pytest.raises(UsageError, match="has no class pink"):
        data.find(str(tmp_path))


def test_a_torchvision_data_set_is_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(data.cache, "folder", lambda: tmp_path)
    raw = tmp_path / "data/MNIST/raw"
    raw.mkdir(parents=True)
    for part, count in [("train", 4), ("t10k", 2)]:
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 8, 8) + GREY.tobytes() * count
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(range(count))
        )
    training, validation = data.find("mnist").split(0)
    assert [each.label for each in training + validation] == list("012301")
    assert pixels(training[0].image, (1, 8, 8)).tolist() == [GREY.tolist()]
