"""Turn what a user asks for into a run, or hold it against the run that they resume."""

from dataclasses import dataclass, field, replace
from os.path import realpath
from pathlib import Path
from typing import Any

from archdsl.advice.review import review_one
from archdsl.analysis import runs
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Decoding, Net, Normalisation, Run, Seen, Settings
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.training import classifier, labels, overlap
from archdsl.training.data import Data
from archdsl.training.images import Images, ImageShape, measured_white
from archdsl.training.provenance import Provenance

_LOWEST_RATE, _FINE_TUNING_RATE, _HIGHEST_RATE = 1e-4, 3e-4, 3e-3


@dataclass(frozen=True)
class Request:
    """It holds only what the user gave."""

    folder: Path
    target: Target | None
    overrides: Overrides
    normalisation: Normalisation | None = None
    classes: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    run: Run
    report: Report
    training: Images
    validation: Images
    specs: dict[str, str] | None = None
    """The files for a new run's folder."""
    seen: Seen = field(default_factory=Seen)
    """For a new run, the images that its weights will have been trained on."""
    copies: int = 0
    """For a new run, how many of the validation images are among those."""


def for_classes(
    target: Target, overrides: Overrides, count: int
) -> tuple[Report, Overrides]:
    """The checked net, with its `classes` parameter, if it has one, set to `count`."""
    report = review_one(target, overrides)
    if report.circuit and "classes" in report.circuit.defined.parameters:
        overrides = overrides.over(Overrides({"classes": Expression(str(count))}))
        report = review_one(target, overrides)
    report.sound_circuit()
    return report, overrides.over(target.saved)


def new_settings(request: Request) -> Settings:
    given, weights = request.settings, request.settings.get("weights")
    if weights is None and request.target and request.target.run:
        weights = str(request.target.run)
    if weights is not None:
        given = given | {"weights": _absolute(weights)}
    return Settings(**given)


def _absolute(weights: str) -> str:
    if weights.startswith("hf:"):
        return weights
    path = Path(weights).expanduser()
    # A file's link may lead away from the model's configuration, as in the hub's cache.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _rate_for(report: Report, fine_tuning: bool) -> float:
    """AdamW moves each weight by about the rate, so at a small net's rate a wide one stops learning."""
    highest = _FINE_TUNING_RATE if fine_tuning else _HIGHEST_RATE
    rate = min(max((report.params or 1) ** -0.5, _LOWEST_RATE), highest)
    return float(f"{rate:.0e}")


def new(request: Request, data: Data) -> Plan:
    assert request.target
    settings = new_settings(request)
    if not data.samples:
        raise UsageError(f"{data.name} has no training part")
    if len(data.classes) < 2:
        raise UsageError(
            f"{data.name} has one class, {data.classes[0]}; training needs a folder for each of two or more"
        )
    report, net, specs = _net(request.target, request.overrides, data)
    image = classifier.image_for(report, len(data.classes))
    if not report.params:
        raise UsageError(f"{report.name} has no parameters to train")
    if "lr" not in request.settings:
        settings = settings.model_copy(
            update={"lr": _rate_for(report, bool(settings.weights))}
        )
    provenance = Provenance(settings.weights) if settings.weights else None
    classes = _classes(request, data, provenance)
    normalisation = request.normalisation or (provenance and provenance.normalisation())
    parts, decoding = data.split(settings.seed), _decoding(data, image, provenance)
    training, validation = (Images(part, classes, image, decoding) for part in parts)
    run = Run(
        net=net,
        classes=classes,
        preprocessing=classifier.preprocessing(
            image, decoding, normalisation or training.measured()
        ),
        settings=settings,
        data=data.name,
        fingerprint=data.fingerprint(),
        held_out=not data.validation,
    )
    earlier = overlap.seen_by(settings.weights, data) if settings.weights else Seen()
    seen = overlap.including(earlier, parts[0], training)
    copies = overlap.count(seen, parts[1], validation)
    return Plan(run, report, training, validation, specs, seen, copies)


def _classes(request: Request, data: Data, provenance: Provenance | None) -> list[str]:
    if request.classes is None:
        return labels.for_training(provenance.labels if provenance else None, data)
    names = labels.given(request.classes, data)
    if sorted(labels.for_scoring(names, data, "--classes")) != sorted(data.classes):
        raise UsageError(
            f"--classes must name each of {listed(abridged(data.classes, 12))} once"
        )
    return labels.for_training(names, data)


def _decoding(data: Data, image: ImageShape, provenance: Provenance | None) -> Decoding:
    white = measured_white([*data.samples, *data.validation])
    if provenance is None:
        return Decoding(white=white)
    # The weights' own scale is kept, unless these images have more bits.
    for kind, own in (provenance.white([]) or {}).items():
        white[kind] = max(own, white.get(kind, 0))
    return Decoding(resize=provenance.resize(image), white=white)


def resumed(request: Request, data: Data) -> Plan | None:
    """None if the run has finished."""
    run, target = Run.read(request.folder), locate(request.folder)
    asked, given = new_settings(request), run.preprocessing
    if run.held_out:
        data = replace(data, validation=[])
    agrees = {
        f"--{name}": getattr(asked, name) == getattr(run.settings, name)
        for name in request.settings
    }
    if asked.weights and run.settings.weights and "--weights" in agrees:
        agrees["--weights"] = realpath(asked.weights) == realpath(run.settings.weights)
    agrees["data"] = data.fingerprint() == run.fingerprint
    agrees["validation part"] = bool(data.validation) or run.held_out is not False
    if request.classes and agrees["data"]:
        agrees["--classes"] = _classes(request, data, None) == run.classes
    if request.normalisation:
        agrees["--mean or --std"] = (
            classifier.preprocessing(given.image, given, request.normalisation) == given
        )
    report, net, specs = _net(request.target or target, request.overrides, data)
    agrees["net"] = (net, specs) == (run.net, runs.self_contained(target.source))
    if changed := [name for name, same in agrees.items() if not same]:
        raise UsageError(
            f"the {changed[0]} is not what {request.folder} was started with; "
            "to change it, train to a new --out"
        )
    if runs.is_finished(request.folder):
        return None
    training, validation = (
        Images(part, run.classes, given.image, given)
        for part in data.split(run.settings.seed)
    )
    return Plan(run, report, training, validation)


def _net(
    target: Target, given: Overrides, data: Data
) -> tuple[Report, Net, dict[str, str]]:
    report, overrides = for_classes(target, given, len(data.classes))
    specs = runs.self_contained(target.source)
    parameters = {name: value.text for name, value in overrides.parameters.items()}
    # A file's only net may have no name but the file's.
    name = report.name if target.net else None
    return (
        report,
        Net(
            name=name,
            file=next(iter(specs)),
            parameters=parameters,
            input=overrides.input,
        ),
        specs,
    )
