"""Bring images to a net's input."""

import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import isqrt, prod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from tqdm.auto import tqdm

from archdsl.analysis.runs import Normalisation
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import in_bytes
from archdsl.layers import Shape
from archdsl.training.data import Sample

ImageShape = tuple[int, int, int]

# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_MEASURED = 1024
_CHUNK = 256


def image_shape(shape: Shape) -> ImageShape | None:
    """The image that an input stands for. A vector is a square image, flattened."""
    match shape:
        case (1 | 3 as channels, height, width):
            return channels, height, width
        case (height, width):
            return 1, height, width
        case (size,):
            squares = ((channels, isqrt(size // channels)) for channels in (1, 3))
            return next(
                ((c, side, side) for c, side in squares if c * side**2 == size), None
            )
    return None


def pixels(source: Path | NDArray[np.uint8], shape: ImageShape) -> NDArray[np.uint8]:
    """The image upright, on white, scaled to cover `shape` and cropped at its centre."""
    channels, height, width = shape
    image = _opened(source) if isinstance(source, Path) else Image.fromarray(source)
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    image = image.convert("L" if channels == 1 else "RGB")
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _opened(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        raise UsageError(
            f"cannot read the image {path}: it is none of {', '.join(_FORMATS)}"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {path}: {error}") from None
    if image.mode in ("I", "F"):
        raise UsageError(
            f"the range of {path}'s 32-bit pixels is unknown; save it with 8 or 16 bits"
        )
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip at 255.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


class Images:
    """Samples, decoded once into a temporary file, which the system keeps in memory if it can."""

    def __init__(
        self, samples: Sequence[Sample], classes: Sequence[str], shape: ImageShape
    ) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self.labels = torch.tensor([numbers[sample.label] for sample in samples])
        needed, folder = len(samples) * prod(shape), tempfile.gettempdir()
        if needed > shutil.disk_usage(folder).free:
            raise UsageError(
                f"the decoded images need {in_bytes(needed)}, more than {folder} has free; "
                "set TMPDIR to a larger disk"
            )
        with tempfile.TemporaryFile() as file:
            store = np.memmap(file, np.uint8, "w+", shape=(len(samples), *shape))

        def decode(start: int) -> None:
            for number, sample in enumerate(samples[start : start + _CHUNK], start):
                store[number] = pixels(sample.image, shape)

        starts = range(0, len(samples), _CHUNK)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            done = pool.map(decode, starts)
            list(
                tqdm(
                    done,
                    "Reading",
                    len(starts),
                    unit_scale=_CHUNK,
                    delay=2,
                    leave=False,
                    disable=None,
                )
            )
        self.pixels = torch.from_numpy(store)

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.pixels.index_select(0, indices).to(device), self.labels[indices].to(
            device
        )

    def measured(self) -> Normalisation:
        """Each channel's mean and deviation, over images spread through the set."""
        spread = self.pixels[:: len(self) // _MEASURED + 1]
        moments = sum(
            torch.stack([x.mean((1, 2)), x.square().mean((1, 2))])
            for x in (each.double() / 255 for each in spread)
        )
        mean, square = torch.as_tensor(moments) / len(spread)
        return Normalisation(
            mean=mean.tolist(), std=(square - mean**2).clamp(min=1e-4).sqrt().tolist()
        )
