"""Match weights to a model, and copy them in only if all of them fit."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from archdsl.analysis.checker import check_file, the_report
from archdsl.analysis.comparison import compare
from archdsl.analysis.graph import Graph
from archdsl.analysis.locate import locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.runtime import examples
from archdsl.runtime.building import build, origin_of
from archdsl.runtime.deferring import DeferredDraws
from archdsl.runtime.weights import live
from archdsl.runtime.weights.fitting import Fit, WeightsReport, fit, is_named
from archdsl.runtime.weights.maps import Map, bundled_maps, read_map
from archdsl.runtime.weights.sources import (
    WeightsError,
    read_file,
    read_hub,
    tensors_of,
)

Weights = str | os.PathLike[str] | Mapping[str, Any] | nn.Module

# What DataParallel and torch.compile put before every name.
_UNWRAP = Map(strip=["module.", "_orig_mod.", "module."])


class _Fitter(Protocol):
    def __call__(self, given: Mapping[str, Tensor]) -> Fit: ...


def load_weights(
    model: nn.Module,
    source: Weights,
    *,
    map: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    skip: str | Collection[str] = (),
    saved_from: str | os.PathLike[str] | Report | None = None,
) -> WeightsReport:
    """Copy weights into `model` from a file, `"hf:owner/name"`, a `state_dict` or a live module.

    Tensors are matched by name, through `map` or a bundled map if their names differ, and
    for a live module by running it. Anything missing, extra or misshapen raises
    `WeightsError` and leaves the model unchanged, unless `skip` names it or an override
    changed its shape.

    `saved_from` is the spec of the net that the checkpoint was saved from, if the model's has
    changed since. Each layer then gets the weights of its counterpart, and new layers keep
    their starting values.
    """
    own = model.state_dict(keep_vars=True)
    if any(tensor.is_meta for tensor in own.values()):
        raise WeightsError(
            "a model on the meta device cannot hold weights; load it on a real device"
        )
    skip = [skip] if isinstance(skip, str) else list(skip)
    checkpoint = _read(source)
    written = _as_written(model)
    fitter = partial(
        fit, own, skip=skip, written=written.flat.state_shapes if written else {}
    )

    names = None if map is None else read_map(map)
    if saved_from is not None:
        best = _by_alignment(model, checkpoint, saved_from, names, skip)
    elif isinstance(source, nn.Module) and names is None:
        best = _by_running(
            _by_name(fitter, own, checkpoint, None),
            fitter,
            model,
            written,
            source,
            skip,
        )
    else:
        best = _by_name(fitter, own, checkpoint, names)
    if best.faults:
        raise WeightsError(best.complaint())
    if idle := [
        pattern
        for pattern in skip
        if not any(
            is_named(name, [pattern])
            for name in (*own, *checkpoint, *best.report.skipped)
        )
    ]:
        raise WeightsError(
            f"skip= names {idle[0]!r}, which is neither in the model nor in the checkpoint"
        )

    with torch.no_grad():
        for name, tensor in best.tensors.items():
            own[name].copy_(tensor)
    if best.report.restarted or best.report.dropped:
        warnings.warn(str(best.report), stacklevel=2)
    return best.report


def build_with(
    source: Weights,
    report: Report,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
) -> nn.Module:
    """Build a net and load its weights, drawing at random only those that the source lacks."""
    # A live module is matched by running the model, which then needs values.
    draws = DeferredDraws()
    model = build(
        report, device, dtype, None if isinstance(source, nn.Module) else draws
    )
    loaded = set(load_weights(model, source).loaded)
    draws.draw(each for name, each in model.named_parameters() if name not in loaded)
    return model


def _read(source: Weights) -> dict[str, Tensor]:
    if isinstance(source, str) and source.startswith("hf:"):
        return read_hub(source.removeprefix("hf:"))
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source).expanduser())
    return tensors_of(
        source.state_dict() if isinstance(source, nn.Module) else source, "the source"
    )


def _as_written(model: nn.Module) -> Report | None:
    """The model's net without its overrides, if it has any."""
    origin = origin_of(model)
    reports = (
        check_file(origin.overridden, Overrides()).reports
        if origin and origin.overridden
        else []
    )
    return reports[0] if reports and reports[0].ok else None


def _by_name(
    fitter: _Fitter,
    own: Mapping[str, Tensor],
    checkpoint: Mapping[str, Tensor],
    given: Map | None,
) -> Fit:
    """The first way of naming that fits, or else the one that comes nearest."""
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}

    def candidates() -> Iterator[tuple[str, Map]]:
        if given:
            yield "the given map", given
            return
        yield from [("name", Map()), ("name", _UNWRAP)]
        yield from ((f"the map {name}", read_map(name)) for name in bundled_maps())

    tried = []
    for description, names in candidates():
        try:
            tensors, ignored = names.translate(checkpoint, shapes)
        except WeightsError:
            if given:
                raise
            continue
        tried.append(fitter(tensors))
        tried[-1].report.matched_by, tried[-1].report.ignored = description, ignored
        if not tried[-1].faults:
            break
    return min(tried, key=lambda each: each.faults)


def _by_alignment(
    model: nn.Module,
    checkpoint: Mapping[str, Tensor],
    saved_from: str | os.PathLike[str] | Report,
    names: Map | None,
    skip: list[str],
) -> Fit:
    origin = origin_of(model)
    if origin is None:
        raise WeightsError(
            "saved_from needs a model made by archdsl.load, because it compares the two specs"
        )
    if not isinstance(saved_from, Report):
        target = locate(saved_from)
        saved_from = the_report(check_file(target, Overrides(), only_one=True), target)
    old = build(saved_from, "meta", None).state_dict(keep_vars=True)
    saved = _by_name(partial(fit, old, skip=(), written={}), old, checkpoint, names)
    if saved.faults:
        raise WeightsError(
            f"for {saved_from.name}, which they are said to be saved from, {saved.complaint()}"
        )
    comparison = compare(saved_from.flat, origin.graph)
    if comparison.ambiguous:
        raise WeightsError(comparison.doubt())

    own, moves = model.state_dict(keep_vars=True), comparison.moves()
    given = {
        new: saved.tensors[name] for name, new in moves.items() if name in saved.tensors
    }
    new_names = [name for name in own if name not in given and not is_named(name, skip)]
    result = fit(
        {name: each for name, each in own.items() if name not in new_names},
        given,
        skip,
        {},
    )
    result.report.matched_by, result.report.restarted = (
        f"alignment with {saved_from.name}",
        new_names,
    )
    result.report.dropped = [name for name in old if name not in moves]
    return result


def _by_running(
    named: Fit,
    fitter: _Fitter,
    model: nn.Module,
    written: Report | None,
    source: nn.Module,
    skip: list[str],
) -> Fit:
    origin = origin_of(model)
    if not named.faults or origin is None:
        return named
    nets: list[tuple[Callable[[], nn.Module], Graph]] = [(lambda: model, origin.graph)]
    if written:
        nets.append((lambda: build(written, *examples.placement(source)), written.flat))
    failures: list[Fit | WeightsError] = []
    for make, graph in nets:
        try:
            traced = live.trace(make(), graph, source, skip)
        except WeightsError as error:
            failures.append(error)
            continue
        found = fitter(traced.tensors)
        found.report.matched_by = "execution order"
        if traced.proven and not found.faults:
            found.report.error = None if found.report.skipped else traced.error
            return found
        wrong = f"the tensors fit, but the outputs differ by {traced.error:.2g}: the source is another net"
        failures.append(found if found.faults else WeightsError(wrong))
    if isinstance(last := failures[-1], WeightsError):
        raise last
    return min(named, last, key=lambda each: each.faults)
