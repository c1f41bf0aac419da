"""A folder of images beside one of their masks. A mask's values are labels, so none is ever blended."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from archdsl import files
from archdsl.analysis.runs import Decoding
from archdsl.diagnostics import UsageError
from archdsl.training import decoding, folders
from archdsl.training.examples import Arrays
from archdsl.training.images import ImageShape, pixels, stored

COLOURED = 1 << 24
"""Added to the 24 bits of a colour, to tell it from an index."""
_SUFFIXES = ("mask", "label", "seg", "segmentation", "gt")


class LabelledImage(NamedTuple):
    image: Path
    mask: Path


class Masked(NamedTuple):
    name: str
    training: list[LabelledImage]
    validation: list[LabelledImage]


def in_folder(folder: folders.Folder) -> Masked | None:
    """A folder's images with their masks. None unless it has masks, and its images are in no classes."""
    found = [
        (folders.role_within(pair.image, folder.path), pair)
        for images, masks in folders.masked(folder)
        for pair in _pairs(images, masks)
    ]
    roles = {role for role, _ in found} - {None, "training"}
    held = next((role for role in folders.ROLES if role in roles), "")
    training = [pair for role, pair in found if role in (None, "training")]
    validation = [pair for role, pair in found if role == held]
    return Masked(str(folder.path), training, validation) if found else None


def _pairs(images: folders.Folder, masks: folders.Folder) -> Iterator[LabelledImage]:
    def key(path: Path, top: Path) -> str:
        return folders.composed(str(path.relative_to(top).with_suffix(""))).lower()

    by_name: dict[str, Path] = {}
    for mask in masks.all_images():
        if by_name.setdefault(key(mask, masks.path), mask) != mask:
            raise UsageError(
                f"{mask} and {by_name[key(mask, masks.path)]} are masks of one image"
            )
    for image in images.all_images():
        name = key(image, images.path)
        names = name, *(f"{name}{joint}{word}" for word in _SUFFIXES for joint in "_-.")
        if (own := next((by_name[x] for x in names if x in by_name), None)) is None:
            raise UsageError(f"{image} has no mask of its name in {masks.path}")
        yield LabelledImage(image, own)


def read(path: Path) -> tuple[NDArray[np.int32], list[int] | None]:
    """A mask's labels, upright, and its palette if it has one."""
    with decoding.opened(path) as file:
        if file.format == "JPEG":
            raise ValueError("JPEG blurs a mask's labels; save the masks as PNG")
        mask, palette = (
            decoding.upright(file),
            file.getpalette() if file.mode == "P" else None,
        )
    values = np.atleast_3d(np.asarray(mask.convert("L") if mask.mode == "1" else mask))
    if (values != values.round()).any():
        raise UsageError(f"{path} has fractions, which are no labels")
    first, *others = np.moveaxis(values.astype(np.int32), 2, 0)
    if others[1:] and ((first != others[0]) | (first != others[1])).any():
        colours = COLOURED + (first << 16 | others[0] << 8 | others[1])
        # Greys are the same labels as in a mask that happens to have no colour.
        return np.where(
            (first == others[0]) & (first == others[1]), first, colours
        ), None
    return first, palette


def decoded(pairs: list[LabelledImage], shape: ImageShape, how: Decoding) -> Arrays:
    def labels(number: int) -> NDArray[Any]:
        image, mask = pairs[number]
        values, (height, width) = read(mask)[0], decoding.size(image)
        if values.shape != (height, width):
            rows, columns = values.shape
            raise UsageError(
                f"{mask} is {rows}×{columns}, but its image is {height}×{width}"
            )
        return np.asarray(
            Image.fromarray(values).resize(shape[:0:-1], Image.Resampling.NEAREST)
        )

    dtype = np.float32 if how.white else np.uint8
    images = stored(
        lambda number: pixels(pairs[number].image, shape, how), len(pairs), shape, dtype
    )
    return Arrays([images], stored(labels, len(pairs), shape[1:], np.int32))


def name_of(value: int) -> str:
    return f"#{value - COLOURED:06x}" if value >= COLOURED else str(value)


def value_of(name: str) -> int:
    return COLOURED + int(name[1:], 16) if name.startswith("#") else int(name)


def write(path: Path, values: NDArray[Any], palette: list[int] | None) -> None:
    """Writes a mask as a PNG of the kind that the training masks were."""
    if values.max() >= COLOURED:
        channels = [
            np.where(values < COLOURED, values, values >> shift & 255)
            for shift in (16, 8, 0)
        ]
        image = Image.fromarray(np.dstack(channels).astype(np.uint8))
    else:
        image = Image.fromarray(
            values.astype(np.uint8 if values.max() < 256 else np.uint16)
        )
        if palette:
            image.putpalette(palette)
    with files.replacing(path) as scratch:
        image.save(scratch, "PNG")
