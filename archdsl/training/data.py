"""Find the labelled images that DATA stands for, without reading them yet."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from archdsl import cache
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed

_TORCHVISION = {"mnist": "MNIST", "fashionmnist": "FashionMNIST", "cifar10": "CIFAR10"}
_VALIDATION = ("val", "valid", "validation", "test")
# Some of these cannot be read. They are listed so as to be named in an error, not passed over.
_IMAGES = ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
_HELD_OUT = 0.2


class Sample(NamedTuple):
    image: Path | NDArray[np.uint8]
    label: str

    def digest(self) -> str:
        """It tells an image again under any name."""
        content = (
            self.image.read_bytes()
            if isinstance(self.image, Path)
            else self.image.tobytes()
        )
        return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class Data:
    name: str
    classes: list[str]
    samples: list[Sample]
    validation: list[Sample]
    """Empty if the data has no such part of its own."""
    is_folder: bool = False

    def split(self, seed: int) -> tuple[list[Sample], list[Sample]]:
        """The parts for training and for validation, which by default is a fifth of each class."""
        if self.validation:
            return self.samples, self.validation
        labels = np.array([sample.label for sample in self.samples])
        # Unlike Generator's, this stream is frozen, so a later NumPy holds out the same samples.
        random = np.random.RandomState(seed)
        held: set[int] = set()
        for label in self.classes:
            members = random.permutation(np.flatnonzero(labels == label))
            if len(members) > 1:
                held.update(members[: max(1, round(_HELD_OUT * len(members)))])
        if not held:
            raise UsageError(
                f"{self.name} has one image in each class, so none can be held out"
            )
        return (
            [each for number, each in enumerate(self.samples) if number not in held],
            [self.samples[number] for number in sorted(held)],
        )

    def fingerprint(self) -> str:
        """It stays the same when a folder is moved."""
        facts = [
            (label, _composed(image.name), image.stat().st_size)
            if isinstance(image, Path)
            else label
            for image, label in self.samples
        ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


def find(name: str) -> Data:
    """`name` is a folder, `digits`, or one of torchvision's data sets."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        try:
            return _in_folder(folder.resolve())
        except OSError as error:
            raise UsageError(
                f"cannot read {error.filename}: {error.strerror}"
            ) from None
    key = "".join(filter(str.isalnum, name.lower()))
    if key == "digits":
        return _digits()
    if key in _TORCHVISION:
        return _from_torchvision(_TORCHVISION[key])
    raise UsageError(
        f"there is no folder {name}; "
        "the data sets known by name are digits, MNIST, Fashion-MNIST and CIFAR-10"
    )


def require_known(
    samples: Sequence[Sample], classes: Sequence[str], owner: str
) -> None:
    if unknown := sorted({sample.label for sample in samples} - set(classes)):
        raise UsageError(
            f"{owner} has no class {listed(abridged(unknown, 8), 'or')}; "
            f"it has {listed(abridged(list(classes), 12))}"
        )


def _digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    samples = [Sample(image, str(label)) for image, label in zip(images, digits.target)]
    return Data("digits", [str(label) for label in digits.target_names], samples, [])


def _from_torchvision(name: str) -> Data:
    from torchvision import datasets

    # CIFAR-10's files are pickles.
    if (folder := cache.folder()) is None:
        raise UsageError(
            f"{name} needs a cache folder that only you can write to; set XDG_CACHE_HOME to one"
        )
    root = folder / "data"
    try:
        parts = [
            getattr(datasets, name)(root, train=train, download=True)
            for train in (True, False)
        ]
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot download {name} to {root}: {error}") from None
    # MNIST's are named "0 - zero" and so on; as "0" they match the digits and folders of them.
    classes = [label.partition(" - ")[0] for label in parts[0].classes]
    samples, validation = (
        [
            Sample(image, classes[label])
            for image, label in zip(np.asarray(part.data), part.targets)
        ]
        for part in parts
    )
    return Data(name, classes, samples, validation)


def _in_folder(folder: Path) -> Data:
    parts = {each.name.lower(): each for each in _visible(folder) if each.is_dir()}
    named = [parts[name] for name in _VALIDATION if name in parts]
    # A class may be called "train" too, but then it holds images, not folders of them.
    if "train" in parts and not any(map(_is_image, _visible(parts["train"]))):
        samples, validation = (
            _labelled(parts["train"]),
            _labelled(named[0]) if named else [],
        )
    else:
        samples, validation = _labelled(folder), []
    classes = sorted({sample.label for sample in samples})
    require_known(validation, classes, "the training part")
    return Data(str(folder), classes, samples, validation, is_folder=True)


def _labelled(folder: Path) -> list[Sample]:
    entries = _visible(folder)
    if loose := next(filter(_is_image, entries), None):
        raise UsageError(
            f"{loose} is in no class; put each class's images in a folder of their own"
        )
    samples = [
        Sample(image, _composed(each.name))
        for each in entries
        if each.is_dir()
        for image in _images_under(each, (folder.resolve(),))
    ]
    if not samples:
        raise UsageError(
            f"{folder} has no images; it needs a folder of them for each class"
        )
    return samples


def _images_under(folder: Path, holders: tuple[Path, ...]) -> list[Path]:
    real = folder.resolve()
    if any(holder.is_relative_to(real) for holder in holders):
        raise UsageError(f"{folder} links to a folder that holds it; remove the link")
    return [
        image
        for each in _visible(folder)
        for image in (
            _images_under(each, (*holders, real))
            if each.is_dir()
            else filter(_is_image, [each])
        )
    ]


def _visible(folder: Path) -> list[Path]:
    entries = (
        each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))
    )
    return sorted(entries, key=lambda each: _composed(each.name))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES.split() and not path.is_dir()


def _composed(name: str) -> str:
    """macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name)
