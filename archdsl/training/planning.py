"""Turn what a user asks for into a run, or hold it against the run that they resume."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archdsl.advice.review import review_one
from archdsl.analysis import runs
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Expression, Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Net, Normalisation, Run, Settings
from archdsl.diagnostics import UsageError
from archdsl.training import classifier
from archdsl.training.data import Data, find
from archdsl.training.images import Images

_LOWEST_RATE, _FINE_TUNING_RATE, _HIGHEST_RATE = 1e-4, 3e-4, 3e-3


@dataclass(frozen=True)
class Request:
    """It holds only what the user gave."""

    folder: Path
    target: Target | None
    overrides: Overrides
    data: str | None
    normalisation: Normalisation | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    run: Run
    report: Report
    training: Images
    validation: Images
    specs: dict[str, str] | None = None
    """The files for a new run's folder."""
    seen: Collection[str] = ()
    """For a new run, the digests of the image files that its weights will have been trained on."""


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
        place = (
            weights
            if weights.startswith("hf:")
            else str(Path(weights).expanduser().resolve())
        )
        given = given | {"weights": place}
    return Settings(**given)


def _rate_for(report: Report, fine_tuning: bool) -> float:
    """AdamW moves each weight by about the rate, so at a small net's rate a wide one stops learning."""
    highest = _FINE_TUNING_RATE if fine_tuning else _HIGHEST_RATE
    rate = min(max((report.params or 1) ** -0.5, _LOWEST_RATE), highest)
    return float(f"{rate:.0e}")


def new(request: Request) -> Plan:
    if request.target is None or request.data is None:
        raise UsageError("a new run needs a SPEC and --data")
    data, settings = find(request.data), new_settings(request)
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
    parts = data.split(settings.seed)
    training, validation = (Images(part, data.classes, image) for part in parts)
    normalisation = request.normalisation or (
        classifier.normalisation_of(settings.weights, image)
        if settings.weights
        else training.measured()
    )
    run = Run(
        net=net,
        classes=data.classes,
        preprocessing=classifier.preprocessing(image, normalisation),
        settings=settings,
        data=data.name,
        fingerprint=data.fingerprint(),
    )
    seen = runs.seen_by(settings.weights) | {
        each.digest() for each in parts[0] if data.is_folder
    }
    return Plan(run, report, training, validation, specs, seen)


def resumed(request: Request) -> Plan | None:
    """None if the run has finished."""
    run, target = Run.read(request.folder), locate(request.folder)
    data = find(request.data or run.data)
    asked, image = new_settings(request), run.preprocessing.image
    agrees = {
        f"--{name}": getattr(asked, name) == getattr(run.settings, name)
        for name in request.settings
    }
    agrees["data"] = data.fingerprint() == run.fingerprint
    if request.normalisation:
        agrees["--mean or --std"] = (
            classifier.preprocessing(image, request.normalisation) == run.preprocessing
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
        Images(part, run.classes, image) for part in data.split(run.settings.seed)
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
