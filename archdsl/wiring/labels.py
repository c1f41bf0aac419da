"""Follow `body.layer2` into a labelled item, and cut a body short after its last label in use."""

from collections.abc import Iterator
from dataclasses import replace

from archdsl.diagnostics import Fault, Span
from archdsl.diagnostics.words import listed
from archdsl.evaluate import plan
from archdsl.evaluate.plan import Path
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


def tensor_at(binding: Binding, path: Path, span: Span) -> Wire:
    """The wire of a label inside another. From within a block it is led out through a tap."""
    _require_certain(binding)
    if not path:
        return binding.wire
    use = binding.step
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
    help = "a label's name replaces the current tensor; to keep both, merge them: Add(Id, label)"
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


def truncated(part: plan.Part, keep: frozenset[Path]) -> plan.Part:
    """A plan without what follows the last of the labels in `keep`."""
    if isinstance(part, plan.BlockCall):
        return replace(part, keep=keep)
    if not isinstance(part, plan.Chain):
        return _cut_inside(part, keep)
    heads = {path[0] for path in keep}
    ends = [
        position
        for position, item in enumerate(part.parts)
        if any(
            isinstance(inner, plan.Labelled) and inner.label.name in heads
            for inner in item.walk()
        )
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
