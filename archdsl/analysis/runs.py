"""The folder that a training run is kept in. docs/training.md describes the format."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from archdsl import files
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.diagnostics import Source, UsageError
from archdsl.evaluate.files import SUFFIX, link
from archdsl.resources import RUN_RECORD

FORMAT = 1
SPECS = "spec"
WEIGHTS = "model.safetensors"
HISTORY = "history.json"
CHECKPOINT = "checkpoint.pt"
SEEN = "seen.txt"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Normalisation(_Stored):
    """Applied to pixels in 0 to 1: one value for each channel, or one for all."""

    mean: list[float]
    std: list[PositiveFloat]


class Preprocessing(Normalisation):
    image: tuple[PositiveInt, PositiveInt, PositiveInt]
    """The channels, height and width that each image is brought to."""


class Settings(_Stored):
    epochs: PositiveInt = 20
    batch: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    seed: int = 0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    weights: str | None = None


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


class Run(_Stored):
    format: int = FORMAT
    net: Net
    classes: list[str]
    preprocessing: Preprocessing
    settings: Settings
    data: str
    fingerprint: str
    """Tells whether some data is what the run was trained on."""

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

    def create(
        self, folder: Path, specs: dict[str, str], seen: Collection[str]
    ) -> None:
        """The folder appears whole or not at all, and never in place of one that holds anything."""
        with files.replacing(folder) as scratch:
            (scratch / SPECS).mkdir(parents=True)
            for name, text in specs.items():
                (scratch / SPECS / name).write_bytes(text.encode())
            if seen:
                (scratch / SEEN).write_bytes("\n".join(sorted(seen)).encode())
            (scratch / RUN_RECORD).write_bytes(self.model_dump_json(indent=2).encode())


def _folder_of(weights: str) -> Path:
    path = Path(weights).expanduser()
    return path.parent if path.name == WEIGHTS else path


def seen_by(weights: str | None) -> set[str]:
    """The digests of the image files that a run's weights were trained on."""
    path = weights and _folder_of(weights) / SEEN
    return set(path.read_text("ascii").split()) if path and path.is_file() else set()


def is_finished(folder: Path) -> bool:
    """The checkpoint is the first file that an epoch writes, and is removed after the last."""
    return (folder / HISTORY).exists() and not (folder / CHECKPOINT).exists()


def self_contained(source: Source) -> dict[str, str]:
    """A spec and then all that it imports, as the files of one folder, by name."""
    namespaces = link(source).with_imports()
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
