"""Turn what a user asks for into a run, or hold it against the run that they resume."""

from dataclasses import dataclass, field, replace
from os.path import realpath
from pathlib import Path
from typing import Any

from archdsl.analysis import runs
from archdsl.analysis.locate import Target, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.analysis.runs import Decoding, Net, Normalisation, Run, Seen, Settings
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed
from archdsl.resources import HUB_PREFIX
from archdsl.training import augmenting, labels, overlap, prepared
from archdsl.training.choosing import outputs_wanted
from archdsl.training.corpora import DataSource, Surveyed
from archdsl.training.data import Data
from archdsl.training.examples import Examples
from archdsl.training.images import Images, ImageShape, measured, measured_white
from archdsl.training.provenance import Provenance

_LOWEST_RATE, _FINE_TUNING_RATE, _HIGHEST_RATE = 1e-4, 3e-4, 3e-3


@dataclass(frozen=True)
class Request:
    """What the user asked of a training run, without any defaults."""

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
    training: Examples
    validation: Examples
    specs: dict[str, str] | None = None
    """The files for a new run's folder."""
    seen: Seen = field(default_factory=Seen)
    """For a new run, the images that its weights will have been trained on."""
    copies: int = 0
    """For a new run, how many of the validation images are among those."""


def new_settings(request: Request) -> Settings:
    given, weights = request.settings, request.settings.get("weights")
    if weights is None and request.target:
        weights = request.target.weights
    if weights is not None:
        given = given | {"weights": _absolute(weights)}
    return Settings(**given)


def _absolute(weights: str) -> str:
    if weights.startswith(HUB_PREFIX):
        return weights
    path = Path(weights).expanduser()
    # A file's link may lead away from the model's configuration, as in the hub's cache.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _rate_for(report: Report, fine_tuning: bool) -> float:
    """AdamW moves each weight by about the rate, so at a small net's rate a wide one stops learning."""
    highest = _FINE_TUNING_RATE if fine_tuning else _HIGHEST_RATE
    rate = min(max((report.params or 1) ** -0.5, _LOWEST_RATE), highest)
    return float(f"{rate:.0e}")


def new(request: Request, data: Data | DataSource) -> Plan:
    assert request.target
    settings = new_settings(request)
    provenance = Provenance(settings.weights) if settings.weights else None
    plan = (
        _on_classes(request, data, settings, provenance)
        if isinstance(data, Data)
        else _on_corpus(request, data, settings, provenance)
    )
    if not plan.report.params:
        raise UsageError(f"{plan.report.name} has no parameters to train")
    if settings.augment:
        augmenting.require_suitable(plan.report, plan.run)
    if "lr" in request.settings:
        return plan
    settings = settings.model_copy(
        update={"lr": _rate_for(plan.report, bool(settings.weights))}
    )
    return replace(plan, run=plan.run.model_copy(update={"settings": settings}))


def _on_classes(
    request: Request, data: Data, settings: Settings, provenance: Provenance | None
) -> Plan:
    assert request.target
    if not data.samples:
        raise UsageError(f"{data.name} has no training part")
    if len(data.classes) < 2:
        raise UsageError(
            f"{data.name} has one class, {data.classes[0]}; training needs a folder for each of two or more"
        )
    report, net, specs = _net(request.target, request.overrides, len(data.classes))
    image = prepared.image_for(report, len(data.classes))
    classes = _classes(request, data, provenance)
    normalisation = request.normalisation or (provenance and provenance.normalisation())
    parts, decoding = data.split(settings.seed), _decoding(data, image, provenance)
    training, validation = (Images(part, classes, image, decoding) for part in parts)
    run = Run(
        net=net,
        classes=classes,
        preprocessing=prepared.preprocessing(
            image, decoding, normalisation or measured(training.pixels)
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


def _on_corpus(
    request: Request,
    source: DataSource,
    settings: Settings,
    provenance: Provenance | None,
) -> Plan:
    assert request.target
    if request.classes:
        raise UsageError(
            "--classes is for folders of classes; other labels keep their own values"
        )
    data = Surveyed(
        source, prepared.with_classes(request.target, request.overrides, None)[0]
    )
    report, net, specs = _net(
        request.target, request.overrides, outputs_wanted(data.labels)
    )
    parts = data.split(settings.seed)
    recipe = data.recipe(report, parts[0], request.normalisation, provenance)
    run = Run(
        **dict(recipe),
        net=net,
        settings=settings,
        data=data.corpus.name,
        fingerprint=data.fingerprint,
        held_out=not data.corpus.validation,
    )
    training, validation = (data.posed(part, report, run) for part in parts)
    seen = {
        *(Seen.by(settings.weights).files if settings.weights else ()),
        *parts[0].digests,
    }
    copies = sum(each in seen for each in parts[1].digests)
    return Plan(run, report, training, validation, specs, Seen(seen), copies)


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


def resumed(request: Request, data: Data | DataSource) -> Plan | None:
    """The plan that continues a run; None if the run has finished."""
    run, target = Run.read(request.folder), locate(request.folder)
    asked = new_settings(request)
    agrees = {
        f"--{name}": getattr(asked, name) == getattr(run.settings, name)
        for name in request.settings
    }
    if asked.weights and run.settings.weights and "--weights" in agrees:
        agrees["--weights"] = realpath(asked.weights) == realpath(run.settings.weights)
    count = run.net.parameters.get("classes", "")
    report, net, specs = _net(
        request.target or target,
        request.overrides,
        int(count) if count.isdecimal() else None,
    )
    agrees["net"] = (net, specs) == (run.net, runs.self_contained(target.source))
    if given := request.normalisation:
        own = run.preprocessing or run.scaling
        scales = (1,) if run.preprocessing else (1, 255)
        agrees["--mean or --std"] = own is not None and any(
            [scale * x for x in given.mean + given.std] == own.mean + own.std
            for scale in scales
        )
    _require_agreement(agrees, request.folder)
    parts = (
        _classes_again(request, run, data)
        if isinstance(data, Data)
        else _corpus_again(request, run, Surveyed(data, report, run), report)
    )
    return None if parts is None else Plan(run, report, *parts)


def _classes_again(
    request: Request, run: Run, data: Data
) -> tuple[Examples, Examples] | None:
    data, given = (
        replace(data, validation=[]) if run.held_out else data,
        run.preprocessing,
    )
    agrees = {
        "data": data.fingerprint() == run.fingerprint,
        "validation part": bool(data.validation) or run.held_out is not False,
    }
    if request.classes and agrees["data"]:
        agrees["--classes"] = _classes(request, data, None) == run.classes
    _require_agreement(agrees, request.folder)
    if runs.is_finished(request.folder) or given is None:
        return None
    training, validation = (
        Images(part, run.classes, given.image, given)
        for part in data.split(run.settings.seed)
    )
    return training, validation


def _corpus_again(
    request: Request, run: Run, data: Surveyed, report: Report
) -> tuple[Examples, Examples] | None:
    if run.held_out:
        data.corpus = replace(data.corpus, validation=None)
    agrees = {
        "data": data.fingerprint == run.fingerprint,
        "validation part": bool(run.held_out or data.corpus.validation),
    }
    _require_agreement(agrees, request.folder)
    if runs.is_finished(request.folder):
        return None
    training, validation = (
        data.posed(part, report, run) for part in data.split(run.settings.seed)
    )
    return training, validation


def _require_agreement(agrees: dict[str, bool], folder: Path) -> None:
    if changed := [name for name, same in agrees.items() if not same]:
        raise UsageError(
            f"the {changed[0]} is not what {folder} was started with; "
            "to change it, train to a new --out"
        )


def _net(
    target: Target, given: Overrides, classes: int | None
) -> tuple[Report, Net, dict[str, str]]:
    report, overrides = prepared.with_classes(target, given, classes)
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
