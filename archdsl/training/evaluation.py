"""Score a run, or a spec with weights, on some data."""

from dataclasses import dataclass
from typing import NamedTuple

from accelerate import Accelerator

from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import (
    Normalisation,
    Preprocessing,
    Recipe,
    Run,
    Seen,
    Settings,
)
from archdsl.diagnostics import UsageError
from archdsl.runtime.building import build
from archdsl.training import labels, overlap, prepared
from archdsl.training.corpora import DataSource, Surveyed
from archdsl.training.data import Data, Sample, require_known
from archdsl.training.examples import Examples
from archdsl.training.images import Images
from archdsl.training.loop import preparing, score
from archdsl.training.provenance import Provenance, starting_weights
from archdsl.training.scores import Scored
from archdsl.training.tasks import task_of


@dataclass(frozen=True)
class Evaluation:
    scores: Scored
    part: str
    """Which of the data's samples were scored."""
    trained_on: int | None
    """How many of them were trained on. None if the weights keep no record."""
    preprocessing: Preprocessing | None

    def description(self) -> str:
        match self.trained_on:
            case None:
                trained = "The weights do not record whether these were trained on."
            case 0:
                trained = "None of these is among the training samples."
            case count:
                trained = (
                    f"Of these, {count:,} {'was' if count == 1 else 'were'} trained on."
                )
        return f"Scored {self.part}{_pixels_text(self.preprocessing)}. {trained}"


def _pixels_text(given: Preprocessing | None) -> str:
    if given is None:
        return ""
    mean, std = (
        ",".join(f"{each:.3g}" for each in values) for values in (given.mean, given.std)
    )
    whites = "".join(
        f" and {white:g} as the white of deep {kind} images"
        for kind, white in (given.white or {}).items()
    )
    return f", with --mean {mean} --std {std}{whites}"


class Question(NamedTuple):
    """What the user gave, beside the data."""

    target: Target
    overrides: Overrides
    weights: str
    normalisation: Normalisation | None
    classes: str | None


class _Exam(NamedTuple):
    report: Report
    recipe: Recipe
    examples: Examples
    part: str
    trained_on: int | None


def evaluate(
    asked: Question, data: Data | DataSource, accelerator: Accelerator
) -> Evaluation:
    run = Run.behind(asked.weights)
    with preparing(accelerator):
        exam = (
            _on_classes(asked, data, run)
            if isinstance(data, Data)
            else _on_corpus(asked, data, run)
        )
        net = build(exam.report, accelerator.device, None)
        if restarted := starting_weights(net, asked.weights).restarted:
            raise UsageError(
                f"{asked.weights} has no {restarted[0]} for this net and these labels; "
                "train it on the data first"
            )
    model = prepared.PreparedNet(net, exam.report, exam.recipe).to(accelerator.device)
    batch = (run.settings if run else Settings()).batch
    scores, _ = score(model, task_of(exam.recipe), exam.examples, batch, accelerator)
    return Evaluation(scores, exam.part, exam.trained_on, exam.recipe.preprocessing)


def _on_classes(asked: Question, data: Data, run: Run | None) -> _Exam:
    provenance, seen = Provenance(asked.weights), overlap.seen_by(asked.weights, data)
    if (own := provenance.recipe) and not (own.task == "class" and own.preprocessing):
        raise UsageError(
            f"{asked.weights} was not trained on folders of classes, as {data.name} has"
        )
    samples, part = _to_score(data, run, seen)
    names = labels.given(asked.classes, data) if asked.classes else provenance.labels
    classes = labels.for_scoring(names, data, asked.weights)
    require_known(samples, classes, "--classes" if asked.classes else asked.weights)
    report, _ = prepared.with_classes(asked.target, asked.overrides, len(classes))
    prepared.image_for(report, len(classes))
    recipe = provenance.recipe_for(report, classes, asked.normalisation, samples)
    assert recipe.preprocessing
    images = Images(samples, classes, recipe.preprocessing.image, recipe.preprocessing)
    trained_on = overlap.count(seen, samples, images) if seen.files else None
    return _Exam(report, recipe, images, part, trained_on)


def _on_corpus(asked: Question, source: DataSource, run: Run | None) -> _Exam:
    provenance, seen = Provenance(asked.weights), Seen.by(asked.weights).files
    count = len(provenance.recipe.classes) if provenance.recipe else None
    report, _ = prepared.with_classes(asked.target, asked.overrides, count)
    recipe = provenance.recipe and provenance.recipe_for(
        report, provenance.labels, asked.normalisation
    )
    data = Surveyed(source, report, recipe)
    part, which = data.whole, "all the samples"
    if data.corpus.validation or (run and run.fingerprint == data.fingerprint):
        part = data.split(run.settings.seed if run else 0)[1]
        which = "the validation part" if data.corpus.validation else "the held-out part"
    # Weights without a record were not trained on scaled targets.
    recipe = recipe or data.recipe(
        report, part, asked.normalisation, provenance
    ).model_copy(update={"targets": None})
    trained_on = sum(each in seen for each in part.digests) if seen else None
    return _Exam(report, recipe, data.posed(part, report, recipe), which, trained_on)


def _to_score(data: Data, run: Run | None, seen: Seen) -> tuple[list[Sample], str]:
    if data.validation:
        return data.validation, "the validation part"
    if not data.is_folder:
        return data.split(run.settings.seed if run else 0)[1], "the held-out part"
    if run and (data.name == run.data or data.fingerprint() == run.fingerprint):
        new = [each for each in data.samples if each.digest() not in seen.files]
        if 0 < len(new) < len(data.samples):
            return new, "the held-out part and any new images"
    return data.samples, "all the images"
