"""The classic mistakes in PyTorch models, each with its cure in PyTorch's terms."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from archdsl.diagnostics.words import counted, listed
from archdsl.layers import Tensor
from archdsl.layers.tensor import shape_text
from archdsl.runtime.examples import storage_of
from archdsl.runtime.tracing import frames
from archdsl.runtime.tracing.sizes import plain
from archdsl.runtime.tracing.trace import Blame, Gap, Trace, Unreadable, is_from_torch
from archdsl.runtime.tracing.views import View, has_batch, size_of

if TYPE_CHECKING:
    from archdsl.runtime.tracing.recording import Recording

DRAWS = Unreadable(
    "the model draws random numbers here, which a spec would hold as constants",
    'Use nn.Dropout, or torchvision.ops.StochasticDepth(p, "row") to skip a branch.',
)
PAIRS = Unreadable(
    "this compares each sample with every other, and a spec is about one sample",
    "Return the two embeddings, and multiply them in the loss.",
    Blame.SPARE,
)
TIME_FIRST = "If the model is meant to get time first, import it with --time-first."
_NORMS_BY_DIMS = {2: "1d", 3: "1d", 4: "2d", 5: "3d"}


def _mistake(what: str, cure: str) -> Unreadable:
    return Unreadable(what, cure, Blame.MISTAKE)


def _shape(view: View) -> str:
    """A live tensor's shape, with the batch by name."""

    def size(axis: Any) -> str:
        if not has_batch(axis):
            return str(plain(size_of(axis)))
        others = plain(size_of(factor for factor in axis if not factor.is_batch))
        return "batch" if others == 1 else f"({others}·batch)"

    return shape_text(map(size, view.axes))


def _shape_of(r: "Recording", tensor: torch.Tensor) -> str:
    return _shape(r.traced[tensor]) if tensor in r.traced else shape_text(tensor.shape)


def along_batch(r: "Recording", dim: int, rank: int) -> Unreadable:
    other = 1 if dim % rank == 0 and rank == 2 else -1
    return _mistake(
        f"{r.layer} works along dim={dim}, which is the batch, so each sample changes the others",
        f"Work along a dimension of one sample, such as dim={other}.",
    )


def across_batch(r: "Recording", views: Sequence[View]) -> Unreadable:
    shapes = listed(_shape(view) for view in views if view.axes)
    return _mistake(
        f"{r.layer} combines {shapes}, which lines the batch up with something else",
        "Give the tensors their batch in the same dimension, as with unsqueeze or keepdim=True.",
    )


def batch_as_channels(r: "Recording", x: torch.Tensor) -> Unreadable:
    return _mistake(
        f"{r.layer} takes the first dimension for the batch, but gets {_shape_of(r, x)}",
        "Put the batch first with permute.",
    )


def batch_changed(view: View, shape: Sequence[int] = ()) -> Unreadable:
    what = (
        f"this reshapes {_shape(view)} into {shape_text(shape)}, which cuts across the samples"
        if shape
        else f"this changes the batch, so that the model returns {_shape(view)}"
    )
    return _mistake(
        what, "Keep the batch as it is: x.view(x.size(0), -1), or x.flatten(1)."
    )


def batch_second(r: "Recording", x: torch.Tensor) -> Unreadable:
    return _mistake(
        f"{r.layer} takes time first and the batch second, but gets {_shape_of(r, x)}, "
        "so it runs along the batch and each sample changes the others",
        f"Build it with batch_first=True. {TIME_FIRST}",
    )


def viewed_not_transposed(r: "Recording", x: torch.Tensor) -> Unreadable:
    return _mistake(
        f"{r.layer} takes time first and the batch second, but gets {_shape_of(r, x)}, "
        "which cuts across the samples",
        "A view does not swap dimensions. Use x.transpose(0, 1), or batch_first=True.",
    )


def batch_first(r: "Recording", x: torch.Tensor) -> Unreadable:
    return _mistake(
        f"{r.layer} takes a batch of sequences, but gets {_shape_of(r, x)}, "
        "so it runs along the batch and each sample changes the others",
        "Give it batch×time×features, as with x.unsqueeze(1) or x.transpose(0, 1).",
    )


def dropout_stays_on(r: "Recording") -> Unreadable:
    return _mistake(
        f"the dropout in {r.layer} stays on in evaluation",
        "Use nn.Dropout, or pass training=self.training (for attention, 0 unless self.training).",
    )


def unregistered(r: "Recording", weight: torch.Tensor) -> Unreadable:
    what = f"a weight of {shape_text(weight.shape)} in {r.layer} is not among model.parameters()"
    what += ", so it never trains and is not saved"
    for path, holder in _plain_attributes(r.trace.modules[None]):
        items = holder.values() if isinstance(holder, dict) else holder
        if holder is weight:
            return _mistake(what, f"Wrap {path} in nn.Parameter.")
        for item in items if isinstance(holder, list | tuple | dict) else ():
            is_module = isinstance(item, nn.Module)
            if any(x is weight for x in (item.parameters() if is_module else [item])):
                kind = "Module" if is_module else "Parameter"
                kind += "Dict" if isinstance(holder, dict) else "List"
                plain_kind = type(holder).__name__
                return _mistake(
                    what, f"{path} is a plain {plain_kind}: make it an nn.{kind}."
                )
    return _mistake(
        what, "It is made anew in forward. Make it once, in __init__, as self.name = …"
    )


def _plain_attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules(prefix="self"):
        for name, value in vars(module).items():
            if not name.startswith("_"):
                yield f"{path}.{name}", value


def wrong_rank(r: "Recording", module: nn.Module, x: torch.Tensor) -> Unreadable | None:
    """The mistake of a norm or a convolution that was built for another number of dimensions."""
    name = type(module).__name__
    family, suffix = name[:-2], _NORMS_BY_DIMS.get(x.dim())
    is_norm = family in ("BatchNorm", "InstanceNorm")
    is_ranked = is_norm or family in ("Conv", "ConvTranspose")
    fits = suffix == name[-2:] and (x.dim() > 2 or family == "BatchNorm")
    if fits or not (is_ranked and is_from_torch(module)):
        return None
    dims = int(name[-2]) + 2
    cure = f"Use nn.{family}{suffix}." if suffix != name[-2:] and suffix else ""
    if not is_norm and x.dim() == dims - 1:
        cure = "If the channels are missing, add them with x.unsqueeze(1). " + (
            f"Otherwise use nn.{family}{suffix}." if x.dim() > 2 else ""
        )
    elif not is_norm and x.dim() == 2:
        cure = "Make a map of each vector first, with x.view(x.size(0), channels, …)."
    return Unreadable(
        f"{r.layer} takes {counted(dims, 'dimension')}, but gets {_shape_of(r, x)}",
        cure.strip(),
        Blame.SIZES,
    )


def wrong_channels(r: "Recording", x: Tensor, channels: int) -> Unreadable:
    """The mistake of a layer that gets another size in dimension 1 than it was built for."""
    cure = f"Build it for {counted(x.shape[0], 'channel')}, or give it {channels}."
    if x.shape[1:] and x.shape[-1] == channels:
        move = {2: "x.transpose(1, 2)", 3: "x.permute(0, 3, 1, 2)"}
        cure = f"The channels are last. Move them first with {move.get(len(x.shape), 'x.movedim(-1, 1)')}."
    return Unreadable(
        f"{r.layer} was built for {counted(channels, 'channel')}, "
        f"but each sample is {x}, which has {x.shape[0]}",
        cure,
        Blame.SIZES,
    )


def wrong_features(
    r: "Recording", x: Tensor, features: int, is_map: bool
) -> Unreadable:
    """The mistake of a layer that gets another size in the last dimension than it was built for."""
    have, total = x.shape[-1], prod(x.shape)
    cure = f"Build it for {have} features, or give it {features}."
    if x.shape[1:] and (is_map or total == features):
        cure = "Put nn.Flatten() or x.flatten(1) before it"
        cure += "." if total == features else f", and build it for {total} features."
    if x.shape[1:] and x.shape[0] == features != total:
        move = {2: "x.transpose(1, 2)", 3: "x.permute(0, 2, 3, 1)"}
        cure = f"The features are first. Move them last with {move.get(len(x.shape), 'x.movedim(1, -1)')}."
    gets = (
        f"each sample is {x}, which ends in {have}" if x.shape[1:] else f"gets {have}"
    )
    return Unreadable(
        f"{r.layer} was built for {counted(features, 'feature')}, but {gets}",
        cure,
        Blame.SIZES,
    )


def wrong_view(view: View, shape: Sequence[int]) -> Unreadable:
    return Unreadable(
        f"this views {_shape(view)} as {shape_text(shape)}, which holds another number of values",
        "Keep the batch with x.size(0), and let -1 stand for the size that you do not know.",
        Blame.SIZES,
    )


def failure(r: "Recording", error: Exception) -> Gap:
    """The gap that stands for an error of PyTorch, or of the model itself."""
    shapes = listed(each.tensor for each in r.trace.graph.inputs)
    what = f"the model fails on an input of {shapes}, in {r.layer}, with {type(error).__name__}: {error}"
    cure = ""
    if (
        isinstance(error, TypeError)
        and "required positional" in str(error)
        and not r.region
    ):
        cure = "Give each tensor that forward takes by its name, as in Inputs(ids=Ids(35), mask=Ids(35))."
    return Gap(what.rstrip("."), frames.failing_line(error), cure, Blame.SIZES)


def never_called(*traces: Trace) -> list[Gap]:
    """The layers with weights that a class of the user's own makes, and that run in neither mode."""
    called = {
        "",
        *(region.path for trace in traces for region in trace.modules if region),
    }
    used = {storage_of(x) for trace in traces for x in trace.parameters}
    used |= traces[-1].storages()
    model, gaps = traces[0].modules[None], []
    for path, module in model.named_modules():
        parent, _, name = path.rpartition(".")
        own = set(map(storage_of, module.parameters()))
        if path in called or parent not in called or not own or own & used:
            continue
        if line := frames.line_that_sets(type(model.get_submodule(parent)), name):
            count = sum(each.numel() for each in module.parameters())
            what = f"{type(module).__name__} at {path} is never called"
            what += f", so its {count:,} parameters never train"
            gaps.append(
                Gap(
                    what,
                    line,
                    f"Call self.{name} in forward, or remove it.",
                    Blame.MISTAKE,
                )
            )
    return gaps
