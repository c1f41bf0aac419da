"""Score a run, or a spec with weights, on some data."""

from accelerate import Accelerator

from archdsl.analysis.locate import Target
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.runs import Normalisation, Run, Settings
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
    """The scores, and which part of the data they are for."""
    run = Run.behind(weights)
    classes, settings = (
        (run.classes, run.settings) if run else (data.classes, Settings())
    )
    samples, part = _unseen(data, run, settings.seed)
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
    return Scores(
        predict(model, images, settings.batch, accelerator), images.labels, classes
    ), part


def _unseen(data: Data, run: Run | None, seed: int) -> tuple[list[Sample], str]:
    if data.validation:
        return data.validation, "the validation part"
    if not data.is_folder or (run and run.fingerprint == data.fingerprint()):
        return data.split(seed)[1], "the held-out part"
    return data.samples, "all"
