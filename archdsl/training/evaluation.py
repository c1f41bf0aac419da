"""Score a run, or a spec with weights, on some data."""

from dataclasses import dataclass

from accelerate import Accelerator

from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.runs import (
    Decoding,
    Normalisation,
    Preprocessing,
    Run,
    Seen,
    Settings,
)
from archdsl.diagnostics import UsageError
from archdsl.runtime.building import build
from archdsl.training import classifier, labels, overlap
from archdsl.training.data import Data, Sample, require_known
from archdsl.training.images import Images
from archdsl.training.loop import predict, preparing
from archdsl.training.planning import for_classes
from archdsl.training.provenance import Provenance
from archdsl.training.running import starting_weights
from archdsl.training.scores import Scores


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    part: str
    """Which of the data's images were scored."""
    trained_on: int | None
    """How many of them were trained on. None if the weights keep no record."""
    preprocessing: Preprocessing

    def description(self) -> str:
        given = self.preprocessing
        mean, std = (
            ",".join(f"{each:.3g}" for each in values)
            for values in (given.mean, given.std)
        )
        whites = "".join(
            f" and {white:g} as the white of deep {kind} images"
            for kind, white in (given.white or {}).items()
        )
        match self.trained_on:
            case None:
                trained = "The weights do not record whether these were trained on."
            case 0:
                trained = "None of these is among the training images."
            case count:
                trained = (
                    f"Of these, {count:,} {'was' if count == 1 else 'were'} trained on."
                )
        return f"Scored {self.part}, with --mean {mean} --std {std}{whites}. {trained}"


def evaluate(
    target: Target,
    overrides: Overrides,
    weights: str,
    data: Data,
    normalisation: Normalisation | None,
    named_classes: str | None,
    accelerator: Accelerator,
) -> Evaluation:
    with preparing(accelerator):
        run, provenance = Run.behind(weights), Provenance(weights)
        seen = overlap.seen_by(weights, data)
        samples, part = _to_score(data, run, seen)
        names = (
            labels.given(named_classes, data) if named_classes else provenance.labels
        )
        classes = labels.for_scoring(names, data, weights)
        require_known(samples, classes, "--classes" if named_classes else weights)
        report, _ = for_classes(target, overrides, len(classes))
        image = classifier.image_for(report, len(classes))

        net = build(report, accelerator.device, None)
        if restarted := starting_weights(net, weights).restarted:
            raise UsageError(
                f"{weights} has no {restarted[0]} for this net with {len(classes)} classes; "
                "train it on the data first"
            )
        normalisation = normalisation or provenance.normalisation()
        decoding = Decoding(
            resize=provenance.resize(image), white=provenance.white(samples)
        )
        given = classifier.preprocessing(image, decoding, normalisation)
        images = Images(samples, classes, image, given)
        trained_on = overlap.count(seen, samples, images) if seen.files else None
    model = classifier.Classifier(net, report, given).to(accelerator.device)
    batch = (run.settings if run else Settings()).batch
    logits = predict(model, images, batch, accelerator)
    return Evaluation(Scores(logits, images.labels, classes), part, trained_on, given)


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
