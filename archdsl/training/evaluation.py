"""Score a run, or a spec with weights, on some data."""

from accelerate import Accelerator

from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.runs import Normalisation, Run, Settings, seen_by
from archdsl.diagnostics import UsageError
from archdsl.runtime.building import build
from archdsl.training import classifier
from archdsl.training.data import Data, Sample, require_known
from archdsl.training.images import Images
from archdsl.training.loop import predict
from archdsl.training.planning import for_classes
from archdsl.training.running import starting_weights
from archdsl.training.scores import Scores


def evaluate(
    target: Target,
    overrides: Overrides,
    weights: str,
    data: Data,
    normalisation: Normalisation | None,
    accelerator: Accelerator,
) -> tuple[Scores, str]:
    """The scores, and a sentence on which images they are for and how those were prepared."""
    run = Run.behind(weights)
    classes, settings = (
        (run.classes, run.settings) if run else (data.classes, Settings())
    )
    samples, part = _to_score(data, run, seen_by(weights))
    require_known(samples, classes, weights)
    report, _ = for_classes(target, overrides, len(classes))
    image = classifier.image_for(report, len(classes))
    given = classifier.preprocessing(
        image, normalisation or classifier.normalisation_of(weights, image)
    )

    net = build(report, accelerator.device, None)
    if restarted := starting_weights(net, weights).restarted:
        raise UsageError(
            f"{weights} has no {restarted[0]} for this net with {len(classes)} classes; "
            "train it on the data first"
        )
    images = Images(samples, classes, image)
    model = classifier.Classifier(net, report, given).to(accelerator.device)
    logits = predict(model, images, settings.batch, accelerator)
    mean, std = (
        ",".join(f"{each:.3g}" for each in values) for values in (given.mean, given.std)
    )
    return Scores(
        logits, images.labels, classes
    ), f"Scored {part}, with --mean {mean} --std {std}."


def _to_score(data: Data, run: Run | None, seen: set[str]) -> tuple[list[Sample], str]:
    if data.validation:
        return data.validation, "the validation part"
    if not data.is_folder:
        return data.split(run.settings.seed if run else 0)[1], "the held-out part"
    try:
        new = [each for each in data.samples if not seen or each.digest() not in seen]
    except OSError as error:
        raise UsageError(
            f"cannot read the image {error.filename}: {error.strerror}"
        ) from None
    if len(new) == len(data.samples):
        return new, "all the images"
    if run and new and (data.name == run.data or data.fingerprint() == run.fingerprint):
        return new, "the images that were not trained on"
    return (
        data.samples,
        f"all the images, though {len(data.samples) - len(new):,} were trained on",
    )
