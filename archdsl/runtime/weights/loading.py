"""Match weights to a model, and copy them in only if all of them fit."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from archdsl.analysis.checker import check_file, the_report
from archdsl.analysis.comparison import compare
from archdsl.analysis.locate import is_run, locate
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.report import Report
from archdsl.graph import Graph
from archdsl.runtime import examples
from archdsl.runtime.building import blank_buffers, build, origin_of
from archdsl.runtime.companions import Companions, companions_of
from archdsl.runtime.deferring import DeferredDraws
from archdsl.runtime.weights import backbones, live, naming, sources
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.fitting import MISSING, Fit, WeightsReport, aliases
from archdsl.runtime.weights.maps import Map, are_equal, read_map
from archdsl.runtime.weights.naming import Receiver
from archdsl.runtime.weights.patterns import is_named
from archdsl.runtime.weights.sources import Checkpoint, Weights


def load_weights(
    model: nn.Module,
    source: Weights,
    *,
    map: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    skip: str | Collection[str] = (),
    saved_from: str | os.PathLike[str] | Report | None = None,
    key: str | None = None,
    check_config: bool = True,
) -> WeightsReport:
    """Copy weights into `model` from a file, `"hf:owner/name"`, a `state_dict` or a live module.

    Tensors are matched by name, through `map`, an imported spec's own map or a bundled one if
    their names differ, and for a live module by running it. Anything missing, extra or misshapen raises
    `WeightsError` and leaves the model unchanged, unless `skip` names it or an override
    changed its shape. So does a `config.json` that contradicts the net, unless
    `check_config` is false.

    `key` chooses one of a checkpoint's several state dicts, by its key or its prefix.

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
    checkpoint = sources.read(source)
    if key is not None:
        checkpoint = naming.selected(checkpoint, key)
    names = None if map is None else read_map(map)

    def checked(found: Fit, receiver: Receiver) -> Fit:
        if check_config:
            naming.check_config(found, checkpoint, receiver, names)
        return found

    def by_name(receiver: Receiver) -> Fit:
        return checked(_by_name(receiver, checkpoint, names, source), receiver)

    origin, written = origin_of(model), _as_written(model)
    shapes = written.flat.state_shapes if written else {}
    companions = origin.companions if origin else Companions()
    receiver = Receiver(own, origin.graph if origin else None, skip, shapes, companions)
    if origin and written:
        receiver.added = [
            name for name in backbones.head_of(origin.graph) if name not in shapes
        ]
    if saved_from is not None:
        best = _by_alignment(receiver, saved_from, by_name)
    elif isinstance(source, nn.Module) and names is None and key is None:
        best = _from_module(by_name(receiver), receiver, model, written, source)
    else:
        best = by_name(receiver)
        if best.misfits and (
            part := backbones.into_backbone(
                receiver, lambda x: _by_name(x, checkpoint, names, source)
            )
        ):
            best = checked(part, receiver)
        elif not best.faults and (run := _run_in_another_order(source, receiver.graph)):
            best = _by_alignment(receiver, run, by_name)
    if best.faults:
        blank = blank_buffers(origin.graph).keys() if origin else set()
        lacks_constants = companions.advice and blank & {
            *best.problems.get(MISSING, ())
        }
        raise WeightsError(
            best.complaint() + (f"\n{companions.advice}" if lacks_constants else "")
        )
    known = [*own, *best.report.skipped]
    known += [name for each in checkpoint.state_dicts.values() for name in each]
    for pattern in skip:
        if not any(is_named(name, [pattern]) for name in known):
            raise WeightsError(
                f"skip= names {pattern!r}, which is neither in the model nor in the checkpoint"
            )

    with torch.no_grad():
        for name, tensor in best.tensors.items():
            own[name].copy_(tensor)
    if best.report.needs_attention:
        warnings.warn(str(best.report), stacklevel=2)
    return best.report


def build_with(
    source: Weights,
    report: Report,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    text: str | None = None,
) -> nn.Module:
    """Build a net and load its weights, drawing at random only those that the source lacks."""
    # A live module is matched by running the model, which then needs values.
    draws = DeferredDraws()
    model = build(
        report, device, dtype, None if isinstance(source, nn.Module) else draws, text
    )
    loaded = set(load_weights(model, source).loaded)
    draws.draw(each for name, each in model.named_parameters() if name not in loaded)
    return model


def _by_name(
    receiver: Receiver, checkpoint: Checkpoint, given: Map | None, source: Weights
) -> Fit:
    """The checkpoint's fit by the given map; or else by name, by the spec's own map, or by a bundled one."""
    if given:
        return _through(given, receiver, checkpoint)
    found, own = naming.by_name(receiver, checkpoint, None), receiver.companions.map
    is_trained = isinstance(source, str | os.PathLike) and is_run(source)
    if own is None or is_trained:
        return found
    fits = found.report.matched_by == "name" and not found.faults
    names = read_map(own)
    # The imported model's checkpoints have a tensor for each rule.
    if fits and not (receiver.skip or names.has_use_for_each_rule(receiver.tensors)):
        return found
    try:
        mapped = _through(names, receiver, checkpoint, "the spec's own map")
    except WeightsError:
        # Names that were meant to match say best what is wrong with them.
        if MISSING not in found.problems:
            return found
        raise
    if mapped.faults:
        return min(found, mapped, key=lambda each: each.distance)
    if not fits or isinstance(source, nn.Module) and not origin_of(source):
        return mapped
    differing = [
        name
        for name, tensor in mapped.tensors.items()
        if not are_equal(found.tensors.get(name, tensor), tensor)
    ]
    if differing and not isinstance(source, nn.Module):
        choice = repr(str(own)) if isinstance(own, os.PathLike) else "spec.map"
        raise WeightsError(
            f"the checkpoint fits by name and through the spec's own map, with another {differing[0]}. "
            f"Call load_weights with map={choice} if it is from the model that was imported, "
            "or with map={} if it is from this spec."
        )
    return found


def _through(
    names: Map, receiver: Receiver, checkpoint: Checkpoint, title: str = "the given map"
) -> Fit:
    """A map for the spec as it was before an edit fills that net, which is then aligned with this one."""

    def mapped(receiver: Receiver) -> Fit:
        found = naming.by_name(receiver, checkpoint, names)
        found.report.matched_by = title
        return found

    graph = receiver.graph
    if not (
        graph and (edit := receiver.companions.renumbered(names.written_for, graph))
    ):
        return mapped(receiver)
    # Whether this net has its constants shows in its own fit.
    before = Companions(constants=frozenset(blank_buffers(edit[0].flat)))
    found = _by_alignment(receiver, edit[0], mapped, before)
    found.report.matched_by = f"{title} and alignment with the spec as it was imported"
    return found


def _as_written(model: nn.Module) -> Report | None:
    """The model's net without its overrides, if it has any."""
    origin = origin_of(model)
    reports = (
        check_file(origin.overridden, Overrides()).reports
        if origin and origin.overridden
        else []
    )
    return reports[0] if reports and reports[0].ok else None


def _run_in_another_order(source: Weights, graph: Graph | None) -> Report | None:
    """The net of a training run, if by name its weights would land on other branches of `graph`."""
    if not (graph and isinstance(source, str | os.PathLike) and is_run(source)):
        return None
    trained = _net_of(source)
    if not trained.ok or _connections(trained.flat) == _connections(graph):
        return None
    comparison = compare(trained.flat, graph)
    moved = any(old != new for old, new in comparison.moves().items())
    return trained if moved or any(comparison.doubts()) else None


def _connections(graph: Graph) -> list[tuple[str, list[str]]]:
    return [(node.name, [each.name for each in node.inputs]) for node in graph.nodes]


def _net_of(spec: str | os.PathLike[str]) -> Report:
    target = locate(spec)
    return the_report(check_file(target, Overrides(), only_one=True), target)


def _by_alignment(
    receiver: Receiver,
    saved_from: str | os.PathLike[str] | Report,
    by_name: Callable[[Receiver], Fit],
    companions: Companions | None = None,
) -> Fit:
    if receiver.graph is None:
        raise WeightsError(
            "saved_from needs a model made by archdsl.load, because it compares the two specs"
        )
    if not isinstance(saved_from, Report):
        saved_from = _net_of(saved_from)
    old = build(saved_from, "meta", None).state_dict(keep_vars=True)
    companions = companions or companions_of(saved_from)[0]
    saved = by_name(Receiver(old, saved_from.flat, (), {}, companions))
    if saved.faults:
        raise WeightsError(
            f"for {saved_from.name}, which they are said to be saved from, {saved.complaint()}"
        )
    comparison = compare(saved_from.flat, receiver.graph)
    if doubts := list(comparison.doubts()):
        raise WeightsError(" ".join(doubts))

    moves = comparison.moves()
    given = {
        new: saved.tensors[name] for name, new in moves.items() if name in saved.tensors
    }
    result = receiver.fit(given)
    report = result.report
    report.matched_by = f"alignment with {saved_from.name}"
    report.key, report.passed_over = saved.report.key, saved.report.passed_over
    report.config_checked = saved.report.config_checked
    report.restarted = result.problems.pop(MISSING, [])
    report.dropped = [
        name for name, tied in aliases(old).items() if moves.keys().isdisjoint(tied)
    ]
    return result


def _from_module(
    named: Fit,
    receiver: Receiver,
    model: nn.Module,
    written: Report | None,
    source: nn.Module,
) -> Fit:
    """Names that fit can still be on other branches, so they too are tried by running."""
    if receiver.graph is None or named.report.config_checked and not named.misfits:
        return named
    source = sources.unwrapped(source)
    if named.faults:
        return _by_running(named, receiver, model, receiver.graph, written, source)
    if named.report.restarted or receiver.skip:
        # With layers left out, the outputs say nothing.
        return named
    error = live.error_with(named.tensors, model, receiver.graph, source)
    if error is None or live.is_close(error, source):
        named.report.error = error
        if error is not None:
            # Equal outputs settle what config.json left open.
            named.report.cautions.clear()
        return named
    found = _by_running(named, receiver, model, receiver.graph, None, source)
    if found is not named:
        return found
    named.report.cautions.append(
        f"The source is another net: its outputs differ by {error:.2g}."
    )
    return named


def _by_running(
    named: Fit,
    receiver: Receiver,
    model: nn.Module,
    graph: Graph,
    written: Report | None,
    source: nn.Module,
) -> Fit:
    nets: list[tuple[Callable[[], nn.Module], Graph]] = [(lambda: model, graph)]
    # The source may be the net without its overrides, unless that is far larger than both.
    size = max(sum(x.numel() for x in each.parameters()) for each in (model, source))
    if written and (written.params or 0) <= 2 * size:
        nets.append((lambda: build(written, *examples.placement(source)), written.flat))
    failures: list[Fit | WeightsError] = []
    for make, net in nets:
        try:
            traced = live.match(make(), net, source, receiver.skip)
        except WeightsError as error:
            failures.append(error)
            continue
        found = receiver.fit(traced.tensors)
        found.report.matched_by = "execution order"
        if traced.proven and not found.faults:
            found.report.error = None if found.report.skipped else traced.error
            return found
        wrong = f"the tensors fit, but the outputs differ by {traced.error:.2g}: the source is another net"
        failures.append(found if found.faults else WeightsError(wrong))
    if MISSING not in named.problems:
        # The names were meant to match, so what is wrong with them says most.
        return named
    if isinstance(last := failures[-1], WeightsError):
        raise last
    return min(named, last, key=lambda each: each.faults)
