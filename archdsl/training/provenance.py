"""What existing weights say of their training: the classes, and how the images were prepared."""

import warnings
from collections.abc import Sequence
from math import prod
from pathlib import Path

import safetensors
from pydantic import ValidationError
from torch import nn

from archdsl.analysis.report import Report
from archdsl.analysis.runs import (
    WEIGHTS,
    Decoding,
    Normalisation,
    NumberKind,
    Recipe,
    Resizing,
    Run,
)
from archdsl.diagnostics import UsageError
from archdsl.layers import DType
from archdsl.resources import HUB_PREFIX
from archdsl.runtime.weights import WeightsReport, load_weights
from archdsl.training import prepared
from archdsl.training.data import Sample
from archdsl.training.images import ImageShape, measured_white
from archdsl.training.published import PublishedFiles

_METADATA = "archdsl"


def metadata(run: Run) -> dict[str, str]:
    """What the header of a run's weights records, so that a copy of that file alone is used rightly."""
    return {_METADATA: run.as_json()}


def starting_weights(net: nn.Module, weights: str) -> WeightsReport:
    with warnings.catch_warnings():
        # The caller gets the report, which says all that this warning does.
        warnings.filterwarnings("ignore", "Loaded .* matched by")
        return load_weights(net, weights)


class Provenance:
    """What is known of how some weights were trained.

    It comes from a run, from a copy of a run's weights, or from a published model's configuration.
    """

    def __init__(self, weights: str) -> None:
        if (
            not weights.startswith(HUB_PREFIX)
            and not Path(weights).expanduser().exists()
        ):
            raise UsageError(
                f'there is no file {weights}; a model on the hub is written "hf:owner/name"'
            )
        self.weights = weights
        self.recipe: Recipe | None = Run.behind(weights) or _embedded(weights)
        self._published = None if self.recipe else PublishedFiles(weights)
        self._images = self.recipe.preprocessing if self.recipe else None

    @property
    def labels(self) -> list[str] | None:
        """The classes in the outputs' order."""
        if self._published:
            return self._published.labels()
        return self.recipe.classes if self.recipe and self.recipe.classes else None

    def normalisation(self) -> Normalisation:
        if (
            found := self._published.normalisation()
            if self._published
            else self._images
        ):
            return found
        raise UsageError(
            f"found no record of how the images of {self.weights} were normalised; give --mean and --std "
            "(0 and 1 for none, or 0.485,0.456,0.406 and 0.229,0.224,0.225 for ImageNet's)"
        )

    def resize(self, image: ImageShape) -> Resizing | None:
        (_, height, width), own = image, self._images
        if self._published:
            return self._published.resize(height, width)
        if own is None or own.resize is None:
            return None
        rows, columns = own.resize.size
        size = rows * height // own.image[1], columns * width // own.image[2]
        return own.resize.model_copy(update={"size": size})

    def white(self, samples: Sequence[Sample]) -> dict[NumberKind, float] | None:
        """The scale that the weights were trained on. Where they have none, the samples give it."""
        if self._images is None:
            return measured_white(samples)
        own = self._images.white
        return None if own is None else measured_white(samples) | own

    def recipe_for(
        self,
        report: Report,
        classes: Sequence[str] | None,
        given: Normalisation | None,
        samples: Sequence[Sample] = (),
    ) -> Recipe:
        """How to use the weights as they are, in this net. Without a record they are a classifier's."""
        recipe, count = self.recipe or Recipe(), prod(prepared.output_of(report).shape)
        names = list(classes or map(str, range(max(count, 2))))
        if recipe.task == "class":
            recipe = recipe.model_copy(update={"classes": names})
        if self.recipe and not self._images:
            if given:
                raise UsageError(
                    f"{self.weights} was trained on arrays, and has its own scaling"
                )
            return recipe
        if not self.recipe and report.flat.inputs[0].tensor.dtype is DType.INTEGER:
            if count not in (1, len(names)) or prepared.output_of(report).tensor.rank:
                raise UsageError(
                    f"{self.weights} has no record of its task; for text, use archdsl.generate"
                )
            return recipe
        is_classifier = recipe.task == "class"
        image = (
            prepared.image_for(report, len(names))
            if is_classifier
            else prepared.image_input(report)
        )
        decoding = Decoding(resize=self.resize(image), white=self.white(samples))
        images = prepared.preprocessing(image, decoding, given or self.normalisation())
        return recipe.model_copy(update={"preprocessing": images})


def _embedded(weights: str) -> Recipe | None:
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
        return Recipe.model_validate_json(record) if record else None
    except ValidationError as error:
        raise UsageError(f"cannot read the record in {weights}: {error}") from None
