"""Bring images to a net's input."""

import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import isqrt, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from archdsl.analysis.runs import Decoding, Normalisation, NumberKind, Resizing
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import in_bytes
from archdsl.layers import Shape
from archdsl.runtime.progress import progress_bar
from archdsl.training.data import Sample, digest
from archdsl.training.decoding import peak, planes
from archdsl.training.examples import Minibatch

ImageShape = tuple[int, int, int]

_PLAIN = Decoding()
_USUAL_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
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


def measured_white(samples: Sequence[Sample]) -> dict[NumberKind, float]:
    """One scale for the images of over 8 bits, whose files do not say how many the sensor used."""
    paths = [each.image for each in samples if isinstance(each.image, Path)]
    peaks = _in_threads(lambda number: peak(paths[number]), len(paths), "Measuring")
    highest: dict[NumberKind, float] = {}
    for kind, value in filter(None, peaks):
        highest[kind] = max(value, highest.get(kind, 0))
    return {
        kind: next(
            (white for white in _USUAL_WHITES if white / 16 < value <= white),
            value or 1,
        )
        for kind, value in highest.items()
    }


def pixels(
    source: Path | Image.Image | NDArray[np.uint8],
    shape: ImageShape,
    decoding: Decoding = _PLAIN,
) -> NDArray[Any]:
    """The image from 0 to 255, scaled and cropped to `shape`: bytes, or floats if it has more bits."""
    channels, height, width = shape
    fitted = (
        _resized(each, decoding.resize, height, width)
        if decoding.resize
        else ImageOps.fit(each, (width, height), Image.Resampling.BILINEAR)
        for each in planes(source, channels, decoding.white)
    )
    return np.dstack([np.asarray(each) for each in fitted]).transpose(2, 0, 1)


def _resized(
    image: Image.Image, resize: Resizing, height: int, width: int
) -> Image.Image:
    """Sizes are rounded as torchvision, timm and transformers round them."""
    rows, columns = resize.size
    if not resize.squash:
        # timm's own transform for oblong inputs rounds to the nearest.
        whole = int if rows == columns else round
        if image.height * columns > image.width * rows:
            rows = whole(columns * image.height / image.width)
        else:
            columns = whole(rows * image.width / image.height)
    half = round if resize.margin == "round" else int
    top, left = half((rows - height) / 2), half((columns - width) / 2)
    image = image.resize(
        (columns, rows), Image.Resampling[resize.interpolation.upper()]
    )
    return image.crop((left, top, left + width, top + height))


def _in_threads[T](work: Callable[[int], T], count: int, title: str) -> list[T]:
    def chunk(start: int) -> list[T]:
        return [work(number) for number in range(start, min(start + _CHUNK, count))]

    starts = range(0, count, _CHUNK)
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Pillow remarks on damaged tags that it passes over, without naming the file.
        warnings.filterwarnings("ignore", module="PIL")
        chunks = progress_bar(
            pool.map(chunk, starts), title, len(starts), unit_scale=_CHUNK
        )
        return [result for each in chunks for result in each]


def stored(
    make: Callable[[int], NDArray[Any]], count: int, shape: Shape, dtype: Any
) -> NDArray[Any]:
    """Arrays that are made once into a temporary file, which the system keeps in memory if it can."""
    size, lock = prod(shape) * np.dtype(dtype).itemsize, threading.Lock()
    needed, folder = count * size, tempfile.gettempdir()
    try:
        if needed > shutil.disk_usage(folder).free:
            raise OSError(f"they need {in_bytes(needed)}, more than {folder} has free")
        with tempfile.TemporaryFile() as file:
            # Writing through the map would end in a bus error if the disk filled up.
            def store(number: int) -> None:
                content = make(number).astype(dtype).tobytes()
                with lock:
                    file.seek(number * size)
                    file.write(content)

            _in_threads(store, count, "Reading")
            file.flush()
            return np.memmap(file, dtype, shape=(count, *shape))
    except OSError as error:
        raise UsageError(
            f"cannot write the decoded images to a temporary file: {error.strerror or error}; "
            "set TMPDIR to a larger disk"
        ) from None


class Images:
    """Samples of classes, at a net's input."""

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        shape: ImageShape,
        decoding: Decoding = _PLAIN,
    ) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self.labels = torch.tensor([numbers[sample.label] for sample in samples])
        dtype = np.float32 if decoding.white else np.uint8
        self.pixels = torch.from_numpy(
            stored(
                lambda at: pixels(samples[at].image, shape, decoding),
                len(samples),
                shape,
                dtype,
            )
        )

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor) -> Minibatch:
        return Minibatch([self.pixels.index_select(0, indices)], self.labels[indices])

    def digests(self) -> list[str]:
        return [digest(each.tobytes()) for each in self.pixels.numpy()]


def measured(images: Tensor) -> Normalisation:
    """Each channel's mean and deviation, over images spread through the set."""
    spread = images[:: len(images) // _MEASURED + 1]
    moments = sum(
        torch.stack([x.mean((1, 2)), x.square().mean((1, 2))])
        for x in (each.double() / 255 for each in spread)
    )
    mean, square = torch.as_tensor(moments) / len(spread)
    # A flat channel must not be blown up. Finer values may rightly vary by less.
    least = 0.01 / 256 if images.is_floating_point() else 0.01
    std = (square - mean**2).clamp(min=least**2).sqrt()
    return Normalisation(mean=mean.tolist(), std=std.tolist())
