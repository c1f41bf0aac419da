"""Read an image file upright and on white, with all the bits that it has."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from archdsl.analysis.runs import NumberKind
from archdsl.diagnostics import UsageError

# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_LUMA = np.array([0.299, 0.587, 0.114])
# Maps mark a missing value with the lowest float, or with NaN.
_LARGEST_VALUE = 1e30
_TAGS = ExifTags.Base


def peak(path: Path) -> tuple[NumberKind, float] | None:
    """The kind and the largest magnitude of an image's values, if they have over 8 bits."""
    with opened(path) as file:
        if kind := _kind(file):
            values, opacity = _values(file, path)
            return kind, float(np.abs(values * (opacity > 0)).max())
    return None


def size(path: Path) -> tuple[int, int]:
    """The height and width, once it is upright."""
    with opened(path) as file:
        return upright(file).size[::-1]


def planes(
    source: Path | Image.Image | NDArray[np.uint8],
    channels: int,
    white: Mapping[NumberKind, float] | None,
) -> list[Image.Image]:
    """The channels, from 0 to 255: one image of bytes, or else an image of floats for each."""
    if isinstance(source, Image.Image):
        if source.mode.startswith(("I", "F")):
            raise UsageError("give an image of over 8 bits by its path")
        return [_in_bytes(upright(source), channels)]
    if not isinstance(source, Path):
        return [_in_bytes(Image.fromarray(source), channels)]
    with opened(source) as file:
        kind = _kind(file)
        if kind is None or white is None:
            return [_in_bytes(upright(file), channels)]
        values, opacity = _values(file, source)
        values = values / white[kind]
        if _tag(file, _TAGS.PhotometricInterpretation) == 0:
            values = 1 - values
    values = 255 * (values * opacity + (1 - opacity))
    if channels < values.shape[2]:
        values = values @ _LUMA[:, None]
    found = [Image.fromarray(each) for each in np.moveaxis(values.astype("f"), 2, 0)]
    return found * (channels // len(found))


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            yield file
    except UnidentifiedImageError:
        raise UsageError(
            f"cannot read the image {path}: it is damaged, or no readable form of {', '.join(_FORMATS)}"
        ) from None
    # A damaged file can raise almost anything in Pillow's parsers.
    except Exception as error:
        raise UsageError(f"cannot read the image {path}: {error}") from error


def upright(file: Image.Image) -> Image.Image:
    image = file.copy()
    # The other tags are left behind, because Pillow fails on damaged ones as it turns an image.
    image.info = {key: file.info[key] for key in file.info.keys() & {"transparency"}}
    # Viewers, too, show an image as it is stored if its EXIF cannot be read.
    with suppress(Exception):
        image.getexif()[_TAGS.Orientation] = int(file.getexif()[_TAGS.Orientation])
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_bytes(image: Image.Image, channels: int) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("this run has no scale for its 32-bit values")
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "LAB":
        image = image.convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert("L" if channels == 1 else "RGB")


def _kind(file: ImageFile.ImageFile) -> NumberKind | None:
    if file.mode == "F":
        return "float"
    if file.mode.startswith("I"):
        return "integer"
    return "integer" if file.mode in ("RGB", "RGBA") and _is_16_bit(file) else None


def _is_16_bit(file: ImageFile.ImageFile) -> bool:
    if file.format == "TIFF":
        return 16 in (_tag(file, _TAGS.BitsPerSample) or ())
    if file.format == "PPM":
        (tile,) = file.tile
        return tile.codec_name == "ppm" and _arguments(tile)[1] > 255
    return file.format == "PNG" and ";16" in _layout(file)


def _values(
    file: ImageFile.ImageFile, path: Path
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The values as they are stored, and the opacity from 0 to 1, with the channels last."""
    premultiplied = _layout(file).startswith("RGBa")
    stored = _colour(file, path) if file.mode.startswith("RGB") else _grey(file)
    values = np.atleast_3d(stored).astype(np.float64)
    if not (np.abs(values) < _LARGEST_VALUE).all():
        raise ValueError("it has NaN, infinite or no-data values; fill them in")
    opacity = np.ones((1, 1, 1))
    if file.mode == "RGBA":
        values, opacity = values[..., :-1], values[..., -1:] / 65535
        if premultiplied:
            values /= np.where(opacity > 0, opacity, 1)
    elif "transparency" in file.info:
        opacity = 1.0 * (values != file.info["transparency"]).any(2, keepdims=True)
    return values, opacity


def _grey(file: ImageFile.ImageFile) -> NDArray[Any]:
    layout = _layout(file)
    if file.tile[0].codec_name == "libtiff":
        # libtiff has already swapped the bytes of a big-endian file, and Pillow would do so again.
        layout = re.sub("B(?=[SF])", "N", layout)
    values = _unpacked(file, layout)
    is_unsigned = re.fullmatch("I;32[NB]?", layout)
    return values.view(np.uint32) if is_unsigned else values


def _colour(file: ImageFile.ImageFile, path: Path) -> NDArray[Any]:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    if _tag(file, _TAGS.PlanarConfiguration) == 2:
        raise ValueError("its 16-bit channels are stored apart; save it interleaved")
    layout = "RGB;16B" if file.format == "PPM" else _layout(file)
    if layout == "LA;16B":
        return _unpacked(file, "RGBA").view(">u2")
    bands, order = (
        layout[:-1].upper(),
        layout[-1].replace("N", sys.byteorder[0].upper()),
    )
    high = _unpacked(file, bands + order)
    with Image.open(path, formats=_FORMATS) as again:
        low = _unpacked(again, bands + ("B" if order == "L" else "L"))
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _layout(file: ImageFile.ImageFile) -> str:
    """Pillow's "raw mode", which says how the file's bytes make up a pixel."""
    return str(_arguments(file.tile[0])[0])


def _unpacked(file: ImageFile.ImageFile, layout: str) -> NDArray[Any]:
    file.tile = [
        tile._replace(codec_name="raw", args=layout)
        if tile.codec_name == "ppm" and file.mode == "RGB"
        else tile._replace(args=(layout, *_arguments(tile)[1:]))
        for tile in file.tile
    ]
    return np.asarray(upright(file))


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _tag(file: ImageFile.ImageFile, tag: int) -> Any:
    return getattr(file, "tag_v2", {}).get(tag)
