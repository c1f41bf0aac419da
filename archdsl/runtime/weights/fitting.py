"""Compare a checkpoint with a model, tensor by tensor."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from archdsl.diagnostics.words import abridged, counted, listed
from archdsl.layers import Shape
from archdsl.layers.tensor import shape_text
from archdsl.runtime.weights.maps import compiled


@dataclass
class WeightsReport:
    """What `load_weights` did with each tensor."""

    matched_by: str = "name"
    loaded: list[str] = field(default_factory=list)
    restarted: list[str] = field(default_factory=list)
    """The model's tensors that keep their starting values, since an override or an edit changed them."""
    dropped: list[str] = field(default_factory=list)
    """With `saved_from`, the checkpoint's tensors whose layers are gone or have other shapes."""
    skipped: list[str] = field(default_factory=list)
    """Those named in `skip=`, and batch counters that an old checkpoint lacks."""
    ignored: list[str] = field(default_factory=list)
    """The checkpoint's tensors that its map sets aside."""
    error: float | None = None
    """For a live module, the relative difference between its outputs and the model's."""

    def __str__(self) -> str:
        lines = [
            f"Loaded {counted(len(self.loaded), 'tensor')}, matched by {self.matched_by}."
        ]
        if self.error is not None:
            lines.append(f"The outputs agree to {self.error:.1e}.")
        for what, names in [
            ("Started anew", self.restarted),
            ("Dropped", self.dropped),
            ("Skipped", self.skipped),
            ("Ignored", self.ignored),
        ]:
            if names:
                lines.append(f"{what}: {listed(abridged(names, 8))}.")
        return " ".join(lines)


@dataclass
class Fit:
    tensors: dict[str, Tensor]
    """What to copy, by the model's names."""
    report: WeightsReport
    problems: dict[str, list[str]]

    @property
    def faults(self) -> int:
        return sum(map(len, self.problems.values()))

    def complaint(self) -> str:
        lines = [
            f"the weights do not fit the model (matched by {self.report.matched_by}), so none were loaded"
        ]
        for what, names in self.problems.items():
            lines += [f"{what} ({len(names)}):", *(f"  {name}" for name in names)]
        return "\n".join(
            [
                *lines,
                "Name tensors to leave out in skip=, or give a map= for other names.",
            ]
        )


def is_named(name: str, patterns: Collection[str]) -> bool:
    """Whether a tensor, or a module that holds it, is among the patterns."""
    return any(
        compiled(pattern).fullmatch(name) or compiled(f"{pattern}.**").fullmatch(name)
        for pattern in patterns
    )


def fit(
    own: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    skip: Collection[str],
    written: Mapping[str, Shape],
) -> Fit:
    """`own` is the model's `state_dict`; `written` has its shapes as they are without overrides."""
    result = Fit({}, WeightsReport(), defaultdict(list))
    report, problems = result.report, result.problems
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in own.items():
        aliases[id(tensor)].append(name)

    for name, tensor in own.items():
        # Files leave out the second name of a tied weight.
        offers = [given[each] for each in (name, *aliases[id(tensor)]) if each in given]
        if is_named(name, skip) or (
            not offers and name.endswith(".num_batches_tracked")
        ):
            report.skipped.append(name)
        elif not offers:
            problems["missing from the checkpoint"].append(name)
        elif offers[0].shape != tensor.shape:
            if written.get(name, tensor.shape) != tensor.shape:
                report.restarted.append(name)
            else:
                theirs, ours = shape_text(offers[0].shape), shape_text(tensor.shape)
                sizes = f"{theirs} in the checkpoint, {ours} in the model"
                problems["misshapen"].append(f"{name}: {sizes}")
        elif (
            tensor.is_floating_point()
            and not offers[0].is_floating_point()
            or offers[0].is_meta
        ):
            problems["without floating-point values"].append(name)
        elif not all(
            other is offers[0] or torch.equal(other, offers[0]) for other in offers
        ):
            problems["tied in the model, but different in the checkpoint"].append(name)
        else:
            result.tensors[name] = offers[0]
            report.loaded.append(name)

    for name in given:
        if name not in own:
            (
                report.skipped if is_named(name, skip) else problems["not in the model"]
            ).append(name)
    return result
