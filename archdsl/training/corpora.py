"""Bring arrays, a `Dataset` or masked images to a net, for training or for scoring."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from archdsl.advice.review import review_one
from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Decoding, Normalisation, Recipe, Resizing, Run
from archdsl.diagnostics import UsageError
from archdsl.layers import DType
from archdsl.layers.activation import Activation
from archdsl.training import choosing, data, examples, folders, masks, prepared
from archdsl.training.choosing import Posed
from archdsl.training.data import HELD_OUT, Data, Sample
from archdsl.training.examples import Corpus, Examples, Subset, batches
from archdsl.training.images import ImageShape, measured, measured_white
from archdsl.training.provenance import Provenance
from archdsl.training.survey import LabelFacts, Moments, Survey

DataSource = masks.Masked | Path | str
"""A folder with masks, an `.npz` file, or the name of a function that gives a `Dataset`."""

_WHOLE_IMAGE = {"squash": True, "interpolation": "bilinear", "margin": "round"}
_SAMPLES_TO_SCALE_BY = 8192


def find(name: str, run: Run | None, gives_maps: bool) -> Data | DataSource:
    """A folder that has both classes and masks is taken for what the net gives."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() not in (".npz", ".npy"):
            raise UsageError(
                f"{name} is neither an .npz file nor a folder; for a Dataset write {name}:function"
            )
        return path
    if not path.is_dir():
        return name if examples.FACTORY.fullmatch(name) else data.find(name, run)
    try:
        classes = None if gives_maps else data.find(name, run)
    except UsageError:
        if not (found := masks.in_folder(folders.read(path.resolve()))):
            raise
        return found
    return (
        classes or masks.in_folder(folders.read(path.resolve())) or data.find(name, run)
    )


def gives_maps(target: Target, overrides: Overrides) -> bool:
    report = review_one(target, overrides)
    outputs = report.flat.outputs.values() if report.ok else ()
    return any(y.tensor.is_map and y.tensor.positions > 1 for y in outputs)


@dataclass(frozen=True)
class Portion:
    examples: Examples
    digests: list[str]


class Surveyed:
    """A source, read for one net."""

    def __init__(
        self, source: DataSource, report: Report, recipe: Recipe | None = None
    ) -> None:
        """With a `recipe`, images are decoded as it says."""
        names = [x.name for x in report.flat.inputs]
        self.palette: list[int] | None = None
        self.decoding: tuple[ImageShape, Decoding] | None = None
        if isinstance(source, masks.Masked):
            corpus = self._masked(source, report, recipe)
        elif recipe and recipe.preprocessing:
            raise UsageError(
                f"these weights were trained on image files, which {source} does not have"
            )
        elif isinstance(source, Path):
            corpus = choosing.windows(examples.from_npz(source, names), report)
        else:
            corpus = examples.from_factory(source, names)
        self.corpus = corpus
        parts = corpus.training, *([corpus.validation] if corpus.validation else [])
        self._surveys = [Survey(each, corpus.name) for each in parts]
        self.labels = LabelFacts.of_all(each.labels for each in self._surveys)

    def _masked(
        self, source: masks.Masked, report: Report, recipe: Recipe | None
    ) -> Corpus:
        image, first = (
            prepared.image_input(report),
            source.training or source.validation,
        )
        how: Decoding | None = recipe.preprocessing if recipe else None
        if how is None:
            white = measured_white(
                [Sample(x.image, "") for x in (*source.training, *source.validation)]
            )
            how = Decoding(
                resize=Resizing.model_validate({"size": image[1:], **_WHOLE_IMAGE}),
                white=white,
            )
        self.palette, self.decoding = masks.read(first[0].mask)[1], (image, how)
        validation = (
            masks.decoded(source.validation, image, how)
            if source.training and source.validation
            else None
        )
        return Corpus(source.name, masks.decoded(first, image, how), validation)

    @cached_property
    def fingerprint(self) -> str:
        survey = self._surveys[0]
        facts = (
            (survey.digests, survey.label_digests)
            if self.corpus.is_repeatable
            else (self.corpus.name, len(survey.digests))
        )
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    @property
    def whole(self) -> Portion:
        return Portion(self.corpus.training, self._surveys[0].digests)

    def split(self, seed: int) -> tuple[Portion, Portion]:
        """The parts for training and for validation, which by default is a fifth."""
        whole = self.whole
        if self.corpus.validation:
            return whole, Portion(self.corpus.validation, self._surveys[1].digests)
        if len(whole.digests) < 2:
            raise UsageError(
                f"{self.corpus.name} has one sample, so none can be held out"
            )
        # Unlike Generator's, this stream is frozen, so a later NumPy holds out the same samples.
        order = np.random.RandomState(seed).permutation(len(whole.digests))
        held, kept = map(
            np.sort, np.split(order, [max(1, round(HELD_OUT * len(order)))])
        )
        first, second = (
            Portion(
                Subset(whole.examples, torch.from_numpy(rows)),
                [whole.digests[row] for row in rows],
            )
            for rows in (kept, held)
        )
        return first, second

    def posed(self, part: Portion, report: Report, recipe: Recipe) -> Posed:
        return Posed.of(part.examples, self.corpus, self.labels, report, recipe)

    def recipe(
        self,
        report: Report,
        training: Portion,
        given: Normalisation | None,
        provenance: Provenance | None,
    ) -> Recipe:
        """The recipe of a new run.

        What is neither `given` nor recorded with its starting weights is measured.
        """
        task, classes = choosing.choose(report, self.labels, self.corpus)
        recipe = Recipe(task=task, classes=classes, palette=self.palette)
        step = len(training.digests) // _SAMPLES_TO_SCALE_BY + 1
        spread = Subset(training.examples, torch.arange(0, len(training.digests), step))
        if self.decoding:
            found = given or (provenance.normalisation() if provenance else None)
            first = torch.arange(0, len(spread), len(spread) // 256 + 1)
            found = found or measured(spread.batch(first).inputs[0])
            return recipe.model_copy(
                update={"preprocessing": prepared.preprocessing(*self.decoding, found)}
            )
        posed = self.posed(replace(training, examples=spread), report, recipe)
        inputs, targets = Moments(), Moments()
        x, *others = (each.tensor for each in report.flat.inputs)
        for (first, *_), target in batches(posed):
            inputs.add(first.movedim(x.feature_axis, -1).reshape(-1, x.features))
            if task == "numbers" and target is not None:
                targets.add(target)
        scaling = None
        if given and (
            others
            or x.dtype is DType.INTEGER
            or {len(given.mean), len(given.std)} - {1, x.features}
        ):
            raise UsageError(
                "--mean and --std need a net with one input, and one value or one for each feature"
            )
        if not others and x.dtype is not DType.INTEGER:
            scaling = _scaling(given, provenance, first.dtype is torch.uint8, inputs)
        # An activation at the end was put there to reach the labels as they are.
        last = prepared.output_of(report).producer
        is_free = not (
            last and (isinstance(last.layer, Activation) or last.kind == "Softmax")
        )
        scaled = targets.normalisation() if task == "numbers" and is_free else None
        return recipe.model_copy(update={"scaling": scaling, "targets": scaled})


def _scaling(
    given: Normalisation | None,
    provenance: Provenance | None,
    are_pixels: bool,
    moments: Moments,
) -> Normalisation | None:
    """How inputs are standardised.

    `--mean` and `--std` are for pixels from 0 to 1, as they are for image files.
    """
    if (
        not given
        and provenance
        and provenance.recipe
        and not provenance.recipe.preprocessing
    ):
        return provenance.recipe.scaling
    if not given and provenance and not are_pixels:
        return None
    found = given or (provenance.normalisation() if provenance else None)
    if found and are_pixels:
        return Normalisation(
            mean=[255 * x for x in found.mean], std=[255 * x for x in found.std]
        )
    return found or moments.normalisation()
