"""Match a checkpoint to a model by name: choose its state dict, drop prefixes, and apply a map."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph
from archdsl.layers import Shape
from archdsl.repeats import shared_start
from archdsl.runtime.companions import Companions
from archdsl.runtime.weights.config import Loaded
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.fitting import CONFIG, Fit, fit
from archdsl.runtime.weights.imported_config import differences
from archdsl.runtime.weights.maps import Map, bundled_maps, read_map
from archdsl.runtime.weights.patterns import is_named
from archdsl.runtime.weights.sources import Checkpoint

_USUAL_KEYS = {"state_dict", "model_state_dict", "model"}
# Every bundled family has one of these. Other nets are spared the request to the hub.
_CONFIGURED = {"Attention", "attend", "scan"}
# What DataParallel and torch.compile add, around the whole model or around a part.
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")


@dataclass
class Receiver:
    """The model's side of a match."""

    tensors: Mapping[str, Tensor]
    graph: Graph | None
    """None if archdsl did not build it."""
    skip: Collection[str]
    written: Mapping[str, Shape]
    """Its shapes as they are without overrides."""
    companions: Companions
    added: Collection[str] = ()
    """The keys of a head that an override has added."""

    def fit(self, given: Mapping[str, Tensor]) -> Fit:
        constants = self.companions.constants
        found = fit(
            self.tensors, given, self.skip, self.written, {*constants, *self.added}
        )
        found.report.restarted += [
            name
            for name in self.added
            if name not in given and not is_named(name, self.skip)
        ]
        return found


def selected(checkpoint: Checkpoint, key: str) -> Checkpoint:
    """Only the tensors under a key, or behind a prefix; the two may be joined with dots."""
    key, found = key.removesuffix("."), {}
    for path, tensors in checkpoint.state_dicts.items():
        prefix = f"{key}.".removeprefix(f"{path}.")
        if f"{path}.".startswith(f"{key}."):
            found[path] = tensors
        elif part := {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }:
            found[f"{path}.{prefix}".strip(".")] = part
    if not found:
        starts = {
            f"{path}.{name.partition('.')[0]}".lstrip("."): None
            for path, tensors in checkpoint.state_dicts.items()
            for name in tensors
        }
        raise WeightsError(
            f"the checkpoint has no tensors under {key!r}, only under {listed(abridged([*starts], 8))}"
        )
    return checkpoint._replace(state_dicts=found)


def by_name(receiver: Receiver, checkpoint: Checkpoint, given: Map | None) -> Fit:
    """The fit of the state dict that fits, or else of the one that comes nearest."""
    fits = {
        key: _best_naming(receiver, tensors, given)
        for key, tensors in checkpoint.state_dicts.items()
    }
    fitting = [key for key, each in fits.items() if not each.faults]
    usual = [key for key in fitting if _USUAL_KEYS.issuperset(key.split("."))]
    if fitting[1:] and len(usual) != 1:
        raise WeightsError(
            f"the checkpoint has several state dicts that fit the model: {listed(map(repr, fitting))}. "
            f"Choose one with load_weights(model, source, key={fitting[-1]!r})."
        )
    key = (usual or fitting or [min(fits, key=lambda key: fits[key].distance)])[0]
    fits[key].report.key = key
    fits[key].report.passed_over = [other for other in fitting if other != key]
    return fits[key]


def _best_naming(
    receiver: Receiver, tensors: Mapping[str, Tensor], given: Map | None
) -> Fit:
    """The first way of naming that fits, or else the one that comes nearest."""
    shapes = {name: tuple(tensor.shape) for name, tensor in receiver.tensors.items()}
    tried, clashes = [], []
    for description, names in _maps(given):
        for unwrapped in _spellings(tensors, receiver):
            try:
                translated = names.translate(unwrapped, shapes)
            except WeightsError as error:
                clashes.append(error)
                continue
            found = receiver.fit(translated.tensors)
            found.map, found.origins = names, translated.origins
            found.report.matched_by = description
            found.report.ignored = translated.ignored
            if not (found.faults or found.report.restarted):
                return found
            tried.append(found)
    if given and clashes and all(each.faults for each in tried):
        raise clashes[0]
    return min(tried, key=lambda each: (each.distance, len(each.report.restarted)))


def _maps(given: Map | None) -> Iterator[tuple[str, Map]]:
    if given:
        yield "the given map", given
        return
    yield "name", Map()
    bundled = [(f"the map {name}", read_map(name)) for name in bundled_maps()]
    # A map also fits the checkpoints of its base, which should get the credit.
    yield from sorted(bundled, key=lambda each: each[1].based_on is not None)


def _spellings(
    tensors: Mapping[str, Tensor], receiver: Receiver
) -> Iterator[Mapping[str, Tensor]]:
    """The tensors as they are; and as the entries of the model's one Sequential, if they were saved from a
    bare one.
    """
    prefix = shared_start(receiver.tensors).partition(".")[0]
    for form in _without_prefixes(tensors, receiver.skip):
        yield form
        if prefix and all(name[:1].isdigit() for name in form):
            yield {f"{prefix}.{name}": each for name, each in form.items()}


def _without_prefixes(
    tensors: Mapping[str, Tensor], skip: Collection[str]
) -> Iterator[Mapping[str, Tensor]]:
    """The tensors as they are named, then with more and more of what their names start with removed."""
    yield tensors
    skipped = {name: each for name, each in tensors.items() if is_named(name, skip)}
    wrapped = {name: each for name, each in tensors.items() if name not in skipped}
    unwrapped = {_WRAPPERS.sub("", name): each for name, each in wrapped.items()}
    forms = [wrapped]
    if len(unwrapped) == len(wrapped) and unwrapped.keys() != wrapped.keys():
        yield unwrapped | skipped
        forms.append(unwrapped)
    for form in forms:
        for dot in re.finditer(r"\.", shared_start(form)):
            yield skipped | {name[dot.end() :]: each for name, each in form.items()}


def check_config(
    found: Fit, checkpoint: Checkpoint, receiver: Receiver, given: Map | None
) -> None:
    """Add what the checkpoint's `config.json` holds against the net to the fit's problems."""
    own = receiver.companions.map
    if own is not None and not (given and (given.settings or given.imported_config)):
        given = read_map(own)
    if not (given and given.imported_config):
        _check_family(found, checkpoint, receiver.graph)
    elif (config := checkpoint.config()) is not None:
        conflicts, unknown = differences(given.imported_config, config)
        if conflicts:
            found.problems = {CONFIG: conflicts} | found.problems
        elif unknown:
            found.report.cautions.append(
                "config.json was checked only in part, since either it or the imported model lacks "
                f"{listed(abridged(unknown, 6))}."
            )
            return
        # What was proved says nothing of an edited spec.
        found.report.config_checked = given.written_for in (
            None,
            receiver.companions.text,
        )


def _check_family(found: Fit, checkpoint: Checkpoint, graph: Graph | None) -> None:
    used = found.map if found.map and found.map.settings else None
    if not (used or graph and any(node.kind in _CONFIGURED for node in graph.nodes)):
        return
    if (config := checkpoint.config()) is None:
        return
    family = config.get("model_type")
    # Several families have the same tensors, so the map that fitted may be another's.
    if not used or (used.families and family not in used.families):
        maps = (read_map(name) for name in bundled_maps())
        used = next((each for each in maps if family in each.families), used)
    if used is None:
        return
    if family and used.families and family not in used.families:
        conflicts = [
            (
                f"model_type is {family!r}, but the map is for {listed(map(repr, used.families))}; "
                "another family may compute otherwise with the same tensors"
            )
        ]
    elif graph is None:
        found.report.cautions.append(
            "config.json was not checked, since the model is not from archdsl.load."
        )
        return
    else:
        skipped = set(found.report.skipped)
        net = Loaded(
            graph, {k: v for k, v in found.origins.items() if k not in skipped}
        )
        conflicts = list(used.conflicts(config, net))
        if net.unchecked and not conflicts:
            found.report.cautions.append(
                f"config.json was checked only in part, since {listed(net.unchecked)}."
            )
            return
    if conflicts:
        found.problems = {CONFIG: conflicts} | found.problems
    found.report.config_checked = True
