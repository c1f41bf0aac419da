"""Find the labelled images that DATA stands for, without reading them yet."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from archdsl import cache
from archdsl.analysis.runs import Run
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.training import folders

_TORCHVISION = {"mnist": "MNIST", "fashionmnist": "FashionMNIST", "cifar10": "CIFAR10"}
HELD_OUT = 0.2


class Sample(NamedTuple):
    image: Path | NDArray[np.uint8]
    label: str

    def digest(self) -> str:
        """A hash by which an image is known under any name."""
        if not isinstance(self.image, Path):
            return digest(self.image.tobytes())
        try:
            return digest(self.image.read_bytes())
        except OSError as error:
            raise UsageError(
                f"cannot read the image {self.image}: {error.strerror}"
            ) from None


def digest(content: bytes) -> str:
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
                held.update(members[: max(1, round(HELD_OUT * len(members)))])
        if not held:
            raise UsageError(
                f"{self.name} has one image in each class, so none can be held out"
            )
        return (
            [each for number, each in enumerate(self.samples) if number not in held],
            [self.samples[number] for number in sorted(held)],
        )

    def fingerprint(self) -> str:
        """A hash of the data, which stays the same when its folder is moved."""
        try:
            facts = [
                (label, folders.composed(image.name), image.stat().st_size)
                if isinstance(image, Path)
                else label
                for image, label in self.samples
            ]
        except OSError as error:
            raise UsageError(
                f"cannot read the image {error.filename}: {error.strerror}"
            ) from None
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


def find(name: str, run: Run | None = None) -> Data:
    """The images that a name stands for.

    `name` is a folder, `digits`, or one of torchvision's data sets. `run` is the run that it is for.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        try:
            return _in_folder(folder.resolve(), run)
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
        "data may also be an .npz file, module:function, or digits, MNIST, Fashion-MNIST or CIFAR-10"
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


def _in_folder(path: Path, run: Run | None) -> Data:
    folder = folders.read(path)
    if run and run.held_out is None:
        data = _from_parts(path, folders.parts_of_older_run(folder))
        if data.fingerprint() == run.fingerprint:
            return data
    data = _from_parts(path, folders.parts(folder, run.classes if run else ()))
    if data.samples:
        require_known(data.validation, data.classes, "the training part")
    return data


def _from_parts(path: Path, parts: folders.Parts) -> Data:
    samples, validation = (
        [
            Sample(image, label)
            for label, folder in part
            for image in folder.all_images()
        ]
        for part in (parts.training, parts.validation)
    )
    classes = sorted({sample.label for sample in samples or validation})
    return Data(str(path), classes, samples, validation, is_folder=True)
