"""What existing weights say of their training: the classes, and how the images were prepared."""

from collections.abc import Sequence
from pathlib import Path

import safetensors
from pydantic import BaseModel, ValidationError

from archdsl.analysis.runs import (
    WEIGHTS,
    Normalisation,
    NumberKind,
    Preprocessing,
    Resizing,
    Run,
)
from archdsl.diagnostics import UsageError
from archdsl.training.data import Sample
from archdsl.training.images import ImageShape, measured_white
from archdsl.training.published import Published

_METADATA = "archdsl"


class _Embedded(BaseModel):
    classes: list[str]
    preprocessing: Preprocessing


def metadata(run: Run) -> dict[str, str]:
    """For the header of a run's weights, so that a copy of that file alone is used rightly."""
    record = _Embedded(classes=run.classes, preprocessing=run.preprocessing)
    return {_METADATA: record.model_dump_json()}


class Provenance:
    """It comes from a run, from a copy of a run's weights, or from a published model's configuration."""

    def __init__(self, weights: str) -> None:
        if not weights.startswith("hf:") and not Path(weights).expanduser().exists():
            raise UsageError(
                f'there is no file {weights}; a model on the hub is written "hf:owner/name"'
            )
        self.weights = weights
        self._source = Run.behind(weights) or _embedded(weights) or Published(weights)

    @property
    def labels(self) -> list[str] | None:
        """The classes in the outputs' order."""
        source = self._source
        return source.labels() if isinstance(source, Published) else source.classes

    def normalisation(self) -> Normalisation:
        source = self._source
        if not isinstance(source, Published):
            return source.preprocessing
        if found := source.normalisation():
            return found
        raise UsageError(
            f"found no record of how the images of {self.weights} were normalised; give --mean and --std "
            "(0 and 1 for none, or 0.485,0.456,0.406 and 0.229,0.224,0.225 for ImageNet's)"
        )

    def resize(self, image: ImageShape) -> Resizing | None:
        _, height, width = image
        if isinstance(self._source, Published):
            return self._source.resize(height, width)
        own = self._source.preprocessing
        if own.resize is None:
            return None
        rows, columns = own.resize.size
        size = rows * height // own.image[1], columns * width // own.image[2]
        return own.resize.model_copy(update={"size": size})

    def white(self, samples: Sequence[Sample]) -> dict[NumberKind, float] | None:
        """The scale that the weights were trained on. Where they have none, the samples give it."""
        if isinstance(self._source, Published):
            return measured_white(samples)
        own = self._source.preprocessing.white
        return None if own is None else measured_white(samples) | own


def _embedded(weights: str) -> _Embedded | None:
    path = Path(weights).expanduser()
    try:
        with safetensors.safe_open(
            path / WEIGHTS if path.is_dir() else path, "pt"
        ) as file:
            record = (file.metadata() or {}).get(_METADATA)
    # It is in another format, or else loading it will say what is wrong.
    except (OSError, safetensors.SafetensorError):
        return None
    try:
        return _Embedded.model_validate_json(record) if record else None
    except ValidationError as error:
        raise UsageError(f"cannot read the record in {weights}: {error}") from None
