"""The folder that a training run is kept in. docs/training.md describes the format."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from archdsl import files
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.diagnostics import Source, UsageError
from archdsl.evaluate.files import SUFFIX, link
from archdsl.memo import Memos
from archdsl.resources import RUN_RECORD

FORMAT = 2
SPECS = "spec"
WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
HISTORY = "history.json"
CHECKPOINT = "checkpoint.pt"
_SEEN = ("seen.txt", "seen-pixels.txt")

Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
TaskName = Literal["class", "class of each position", "numbers", "next token"]
NumberKind = Literal["integer", "float"]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Normalisation(_Stored):
    """One value for each channel or feature, or one for all. Pixels run from 0 to 1 before it."""

    mean: list[float]
    std: list[PositiveFloat]

    def tensors(self, like: Any) -> tuple[Any, Any]:
        """The mean and the deviation as tensors: in float64, unless `like` is on a device that lacks it."""
        like = like if like.is_mps else like.new_empty(0).double()
        return like.new_tensor(self.mean), like.new_tensor(self.std)


class Resizing(_Stored):
    """How a published model scales an image, before it crops the centre."""

    size: tuple[PositiveInt, PositiveInt]
    """The height and width that the image covers, or is squashed to."""
    squash: bool
    interpolation: Interpolation
    margin: Literal["round", "floor"]
    """Libraries differ in how they halve an odd margin."""


class Decoding(_Stored):
    """How a file becomes pixels of the input's size."""

    resize: Resizing | None = None
    """Without it an image just covers the input."""
    white: dict[NumberKind, PositiveFloat] | None = None
    """The value that becomes 1 in images of over 8 bits. Runs that lack it read the top 8 of 16 bits."""


class Preprocessing(Normalisation, Decoding):
    image: tuple[PositiveInt, PositiveInt, PositiveInt]
    """The channels, height and width that each image is brought to."""


class Settings(_Stored):
    epochs: PositiveInt = 20
    batch: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    seed: int = 0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    weights: str | None = None
    freeze: tuple[str, ...] = ()
    augment: bool = False


class Net(_Stored):
    name: str | None
    file: str
    parameters: dict[str, str]
    input: str | None

    def overrides(self) -> Overrides:
        return Overrides(
            {name: Expression(text) for name, text in self.parameters.items()},
            self.input,
        )


class Seen(NamedTuple):
    """The digests of the images that some weights were trained on."""

    files: Collection[str] = ()
    pixels: Collection[str] = ()
    """Taken at the net's input, so they also find a copy in another file format."""

    @staticmethod
    def by(weights: str) -> "Seen":
        paths = (_folder_of(weights) / name for name in _SEEN)
        return Seen(
            *(
                set(path.read_text("ascii", "replace").split())
                if path.is_file()
                else ()
                for path in paths
            )
        )


class Recipe(_Stored):
    """How inputs reach some weights, and what their outputs mean."""

    task: TaskName = "class"
    classes: list[str] = []
    preprocessing: Preprocessing | None = None
    """For image files."""
    scaling: Normalisation | None = None
    """For the features of an array."""
    targets: Normalisation | None = None
    """The net gives the labels' numbers after this."""
    palette: list[int] | None = None
    """That of the masks."""

    def as_json(self) -> str:
        """The recipe as JSON, without what else a run records."""
        return self.model_dump_json(include=set(Recipe.model_fields))


class Run(Recipe):
    format: int = FORMAT
    net: Net
    settings: Settings
    data: str
    fingerprint: str
    """Tells whether some data is what the run was trained on."""
    held_out: bool | None = None
    """Whether validation took a fifth of the training part. See `folders.parts_of_older_run` for None."""

    @staticmethod
    def read(folder: Path) -> "Run":
        path = folder / RUN_RECORD
        try:
            stored = json.loads(path.read_bytes())
            newer = stored["format"] > FORMAT
            if not newer:
                return Run.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"cannot read {path} as a training run: {error}") from None
        raise UsageError(f"{folder} was written by a later archdsl; upgrade to open it")

    @staticmethod
    def behind(weights: str) -> "Run | None":
        """The run that a source of weights is, or lies in."""
        folder = _folder_of(weights)
        return Run.read(folder) if (folder / RUN_RECORD).is_file() else None

    def create(self, folder: Path, specs: dict[str, str], seen: Seen) -> None:
        """The record appears last, so the folder is a whole run or still vacant.

        The folder itself is not replaced, since it may be the current one or a mount point.
        """
        require_vacant(folder)
        tidy(folder)
        with files.replacing(folder / RUN_RECORD) as record:
            record.write_bytes(self.model_dump_json(indent=2).encode())
            (folder / SPECS).mkdir()
            try:
                for name, text in specs.items():
                    (folder / SPECS / name).write_bytes(text.encode())
                for name, digests in zip(_SEEN, seen):
                    (folder / name).write_bytes("\n".join(sorted(digests)).encode())
            except BaseException:
                _remove([folder / name for name in (SPECS, *_SEEN)])
                raise


def _folder_of(weights: str) -> Path:
    path = Path(os.path.realpath(Path(weights).expanduser()))
    return path.parent if path.name in (WEIGHTS, BEST_WEIGHTS, CHECKPOINT) else path


def require_vacant(folder: Path) -> None:
    """Raises `UsageError` unless a new run can be put in the folder."""
    # A disk's top folder has lost+found from the start.
    harmless = {*_debris(folder), folder / "lost+found"}
    if set(folder.glob("*")) - harmless:
        advice = "add --resume to continue it, or " * (folder / RUN_RECORD).exists()
        raise UsageError(f"{folder} is not empty; {advice}give another --out")


def tidy(folder: Path) -> None:
    """Remove what killed saves left in a run's folder."""
    _remove(_debris(folder))


def _debris(folder: Path) -> list[Path]:
    scratch = files.leftovers(folder)
    half_created = not (folder / RUN_RECORD).exists() and any(
        (each / RUN_RECORD).exists() for each in scratch
    )
    return [folder / name for name in (SPECS, *_SEEN) if half_created] + scratch


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def is_finished(folder: Path) -> bool:
    """The checkpoint is the first file that an epoch writes, and is removed after the last."""
    return (folder / HISTORY).exists() and not (folder / CHECKPOINT).exists()


def self_contained(source: Source) -> dict[str, str]:
    """A spec and then all that it imports, as the files of one folder, by name."""
    namespaces = link(source, Memos()).with_imports()
    stems: list[str] = []
    for namespace in namespaces:
        path = namespace.file.source.path
        stem = path.stem if path and path.stem.isidentifier() else "net"
        while stem.lower() in map(str.lower, stems):
            stem += "_"
        stems.append(stem)

    texts = {}
    for stem, namespace in zip(stems, namespaces):
        text = namespace.file.source.text
        for statement, other in reversed(
            [*zip(namespace.file.imports, namespace.imported)]
        ):
            span = statement.module.span
            text = f'{text[: span.start]}"{stems[namespaces.index(other)]}"{text[span.end :]}'
        texts[stem + SUFFIX] = text
    return texts
