"""Compare a checkpoint with a model, tensor by tensor."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from archdsl.diagnostics.words import abridged, counted, listed
from archdsl.layers import Shape
from archdsl.layers.tensor import shape_text
from archdsl.runtime.weights.maps import Map
from archdsl.runtime.weights.patterns import is_named

MISSING = "missing from the checkpoint"
EXTRA = "not in the model"
CONFIG = "at odds with config.json"
_MISSHAPEN = "misshapen"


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
    tied: list[str] = field(default_factory=list)
    """Those named in `skip=` that were loaded all the same, since they are tied to one that is not."""
    key: str = ""
    """Where in the checkpoint the state dict was, such as `model`."""
    passed_over: list[str] = field(default_factory=list)
    """The keys of the checkpoint's other state dicts that fit."""
    config_checked: bool = False
    """Whether the net was compared with the checkpoint's `config.json`."""
    cautions: list[str] = field(default_factory=list)
    """A sentence for each other reason why the model may not compute what its source does."""

    @property
    def needs_attention(self) -> bool:
        return bool(
            self.restarted
            or self.dropped
            or self.tied
            or self.passed_over
            or self.cautions
        )

    def __str__(self) -> str:
        place = f" from {self.key!r}" if self.key else ""
        lines = [
            f"Loaded {counted(len(self.loaded), 'tensor')}{place}, matched by {self.matched_by}."
        ]
        if self.config_checked:
            lines.append("The net agrees with config.json.")
        if self.error is not None:
            lines.append(f"The outputs agree to {self.error:.1e}.")
        for what, names in [
            ("Started anew", self.restarted),
            ("Dropped", self.dropped),
            ("Skipped", self.skipped),
            ("Loaded despite skip=, being tied", self.tied),
            ("Also fitting, for key= to choose", self.passed_over),
            ("Ignored", self.ignored),
        ]:
            if names:
                lines.append(f"{what}: {listed(abridged(names, 8))}.")
        return " ".join(lines + self.cautions)


@dataclass
class Fit:
    tensors: dict[str, Tensor]
    """What to copy, by the model's names."""
    report: WeightsReport
    problems: dict[str, list[str]]
    map: Map | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    """If it was matched by name, the checkpoint's name for each of the model's."""

    @property
    def faults(self) -> int:
        return sum(map(len, self.problems.values()))

    @property
    def misfits(self) -> int:
        """The faults of the tensors themselves."""
        return self.faults - len(self.problems.get(CONFIG, ()))

    @property
    def distance(self) -> tuple[int, int]:
        """A sort key that is least for the match that was most likely meant."""
        return len(self.problems.get(MISSING, ())), self.faults

    def complaint(self) -> str:
        place = f" under {self.report.key!r}" if self.report.key else ""
        matched = f"matched by {self.report.matched_by}"
        lines = [
            f"the weights{place} do not fit the model ({matched}), so none were loaded"
        ]
        for what, names in self.problems.items():
            lines += [f"{what} ({len(names)}):", *(f"  {name}" for name in names)]
        if CONFIG in self.problems:
            lines.append(
                "If the difference is meant, call load_weights with check_config=False."
            )
        if self.problems.keys() & {MISSING, EXTRA, _MISSHAPEN}:
            lines.append(
                "Name tensors to leave out in skip=, give a map= for other names, "
                "or choose one part of the checkpoint with key=."
            )
        return "\n".join(lines)


def aliases(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each name in a `state_dict` with `keep_vars`, all names of its tensor. A tied one has several."""
    by_tensor: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        by_tensor[id(tensor)].append(name)
    return {name: by_tensor[id(tensor)] for name, tensor in tensors.items()}


def fit(
    own: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    skip: Collection[str],
    written: Mapping[str, Shape],
    constants: Collection[str] = (),
) -> Fit:
    """How a checkpoint's tensors fit a model's, by name.

    `own` is the model's `state_dict`; `written` has its shapes as they are without overrides.

    The `constants` have their values already, so the checkpoint may lack them.
    """
    result = Fit({}, WeightsReport(), {})
    report = result.report

    def complain(what: str, entry: str) -> None:
        result.problems.setdefault(what, []).append(entry)

    # The names of a tied tensor share one fate, and files hold only one of them.
    for name, tied in aliases(own).items():
        tensor, wanted = own[name], [each for each in tied if not is_named(each, skip)]
        offered = [each for each in wanted if each in given] or tied
        offers = [given[each] for each in offered if each in given]
        if not wanted or (not offers and name.endswith(".num_batches_tracked")):
            report.skipped.append(name)
        elif not offers:
            if name not in constants:
                complain(MISSING, name)
        elif offers[0].shape != tensor.shape:
            if written.get(name, tensor.shape) != tensor.shape:
                report.restarted.append(name)
            else:
                theirs, ours = shape_text(offers[0].shape), shape_text(tensor.shape)
                complain(
                    _MISSHAPEN,
                    f"{name}: {theirs} in the checkpoint, {ours} in the model",
                )
        elif fault := _fault_in_values(offers, tensor):
            complain(fault, name)
        else:
            result.tensors[name] = offers[0]
            report.loaded.append(name)
            if name not in wanted:
                report.tied.append(name)

    for name in given:
        if name in own:
            continue
        if is_named(name, skip):
            report.skipped.append(name)
        else:
            complain(EXTRA, name)
    return result


def _fault_in_values(offers: list[Tensor], tensor: Tensor) -> str | None:
    offer = offers[0]
    if offer.is_meta or tensor.is_floating_point() and not offer.is_floating_point():
        return "without floating-point values"
    if offer.layout is not torch.strided:
        return "sparse, where to_dense() is needed"
    if not all(other is offer or torch.equal(other, offer) for other in offers):
        return "tied in the model, but different in the checkpoint"
    if tensor.is_floating_point() and _overflows(offer, tensor.dtype):
        largest = torch.finfo(tensor.dtype).max
        return f"would overflow {tensor.dtype}, which ends at {largest:.5g}; use a wider dtype"
    return None


def _overflows(values: Tensor, dtype: torch.dtype) -> bool:
    if torch.finfo(values.dtype).max <= torch.finfo(dtype).max or not values.numel():
        return False
    # The extremes settle it without a copy, unless the checkpoint has NaN or infinity already.
    if torch.stack(values.detach().aminmax()).to(dtype).isfinite().all():
        return False
    return bool((values.isfinite() & ~values.to(dtype).isfinite()).any())
