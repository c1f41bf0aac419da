"""Follow `body.layer2` into a labelled item, and cut a body short after its last label in use."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from archdsl.diagnostics import Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import plan
from archdsl.evaluate.plan import Path
from archdsl.layers.tensor import Tensor, differ, shape_text
from archdsl.symbols import ValueNeeded
from archdsl.wiring.circuit import (
    Binding,
    BlockStep,
    LayerStep,
    Step,
    Tap,
    Wire,
    all_steps,
)


def _inner(binding: Binding, name: str, span: Span) -> Binding:
    if name not in binding.inner:
        help = (
            f"its labels are {listed(binding.inner)}"
            if binding.inner
            else "it has no labels inside"
        )
        raise Fault(
            "label",
            f"`{span.brief}` names no label: there is no `{name}` in it",
            span,
            help=help,
        )
    return binding.inner[name]


def _require_certain(binding: Binding) -> None:
    if binding.only_if is not None:
        raise ValueNeeded(
            binding.only_if, reason="uses a label that an `if` may leave out"
        )


def _block_with(binding: Binding, name: str, span: Span) -> BlockStep | None:
    """The block, among those of one round, that has a label."""
    found = [use for use in binding.blocks if name in _labels_of(use)]
    if found[1:]:
        message = f"several blocks in one round have a label `{name}`"
        raise Fault("ambiguous", message, span, help="make each round one block")
    return next(iter(found or binding.blocks), None)


def _labels_of(use: BlockStep) -> Collection[str]:
    alias = use.instance.alias
    return _labels_of(alias) if alias else use.instance.labels.inner


def tensor_at(binding: Binding, path: Path, span: Span) -> Wire:
    """The wire of a label inside another. From within a block it is led out through a tap."""
    _require_certain(binding)
    if not path:
        return binding.wire
    use = binding.step or _block_with(binding, path[0], span)
    if not isinstance(use, BlockStep):
        return tensor_at(_inner(binding, path[0], span), path[1:], span)
    if path not in use.taps:
        inside = tensor_at(use.instance.labels, path, span)
        use.taps[path] = Tap(inside, Wire(inside.tensor, span, name=path[-1]))
    return use.taps[path].outside


def route_to(binding: Binding, path: Path, span: Span) -> tuple[list[Step], Binding]:
    """The blocks that lie on the way to a label inside another, and that label."""
    _require_certain(binding)
    if not path:
        return [], binding
    if isinstance(binding.step, BlockStep):
        route, found = route_to(binding.step.instance.labels, path, span)
        return [binding.step, *route], found
    return route_to(_inner(binding, path[0], span), path[1:], span)


def opened_by(binding: Binding, ref: plan.Ref) -> Iterator[tuple[plan.Label, Path]]:
    """The finished items that `ref` reaches into, each with the path inside it. Marks them as opened."""
    path, current = ref.path, binding
    while (
        current.parent
        and (label := current.label)
        and current.parent.inner.get(label.name) is current
    ):
        if path:
            current.opened = current.opened or ref.span
            yield label, path
        path, current = (label.name, *path), current.parent


def unused(inputs: list[Wire], steps: list[Step], spared: set[Step]) -> list[Fault]:
    """A fault for each input and each layer whose tensor nothing uses."""
    help = (
        "a label or an equation replaces the current tensor, and `x` is what enters the definition; "
        "to use this output, label it, or merge it: Add(Id, label)"
    )
    return [
        Fault(
            "unused",
            f"nothing uses the input `{wire.name}`",
            wire.span,
            help="use it by its name, or remove it",
        )
        for wire in inputs
        if not wire.used
    ] + [
        Fault(
            "unused",
            f"nothing uses the output of `{step.span.brief}`",
            step.span,
            help=help,
        )
        for step in all_steps(steps)
        if isinstance(step, LayerStep | BlockStep)
        and not step.output.used
        and step not in spared
    ]


def flattened(part: plan.Part) -> list[plan.Part]:
    """The items of a chain, with a bracketed end opened up."""
    if not isinstance(part, plan.Chain) or part.listed or not part.parts:
        return [part]
    return [*part.parts[:-1], *flattened(part.parts[-1])]


def truncated_net(body: plan.Part, keep: frozenset[Path]) -> plan.Part:
    """Like `truncated`, for a body that may end in `Outputs`, whose names count as labels."""
    *parts, last = flattened(body)
    heads = {path[0] for path in keep}
    if not (isinstance(last, plan.Outputs) and heads.intersection(last.names)):
        return truncated(body, keep)
    kept = {
        name: branch
        for name, branch in zip(last.names, last.branches)
        if name in heads or _has_label(branch, heads)
    }
    last = replace(last, names=tuple(kept), branches=tuple(kept.values()))
    return plan.Chain(body.span, (*parts, last))


def _has_label(part: plan.Part, names: Collection[str]) -> bool:
    """Whether a part, or a named tensor that it needs, has one of these labels."""
    parts, seen = [part], set()
    for each in parts:
        for inner in each.walk():
            if isinstance(inner, plan.Labelled) and inner.label.name in names:
                return True
            if (
                isinstance(inner, plan.Ref)
                and inner.label.source
                and inner.label not in seen
            ):
                seen.add(inner.label)
                parts.append(inner.label.source)
    return False


def truncated(part: plan.Part, keep: frozenset[Path]) -> plan.Part:
    """A plan without what follows the last of the labels in `keep`."""
    if isinstance(part, plan.BlockCall):
        return replace(part, keep=keep)
    if not isinstance(part, plan.Chain):
        return _cut_inside(part, keep)
    heads = {path[0] for path in keep}
    ends = [
        position for position, item in enumerate(part.parts) if _has_label(item, heads)
    ]
    if not ends:
        return part.rewritten(
            lambda item: (
                truncated(item, keep) if isinstance(item, plan.BlockCall) else item
            )
        )
    last = part.parts[ends[-1]]
    if not isinstance(last, plan.BlockCall):
        last = truncated(last, keep)
    return replace(part, parts=(*part.parts[: ends[-1]], last), loop=None)


def _cut_inside(part: plan.Part, keep: frozenset[Path]) -> plan.Part:
    if not isinstance(part, plan.Labelled) or (part.label.name,) in keep:
        return part
    deeper = frozenset(path[1:] for path in keep if path[0] == part.label.name)
    return replace(part, part=truncated(part.part, deeper)) if deeper else part


def require_same_batch(x: Tensor, here: Tensor, span: Span) -> None:
    """Refuse a tensor from inside `Each` where its items are not the samples."""
    folded, present = x.batch or (), here.batch or ()
    if len(folded) > len(present) or any(map(differ, folded, present)):
        message = f"`{span.brief}` is inside Each, where there is one for each of {shape_text(folded)} items"
        raise Fault("label", message, span, help="end Each after it, and label that")
