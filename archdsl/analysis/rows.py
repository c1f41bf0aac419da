"""The rows of a net's table, with repeats folded. The rows' figures add up to the totals."""

import os.path
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from archdsl.evaluate import plan, values
from archdsl.layers import Tensor
from archdsl.layers.base import spec_text
from archdsl.wiring.circuit import Again, Apply, Group, Instance, Step, Use, all_steps

_LONGEST_PERIOD = 16


class Row(NamedTuple):
    depth: int
    name: str
    kind: str
    arguments: str
    output: Tensor
    params: int | None
    """None on the heading of a block whose layers follow."""
    macs: int | None
    times: int = 1
    arithmetic: str = ""
    is_layer: bool = False


class _Item(NamedTuple):
    name: str
    step: Step
    relu: bool = False
    """Whether the ReLU of a CNN or FC is shown as part of it."""


def rows(net: Instance, unfold: bool = False) -> Iterator[Row]:
    return _Lister(unfold).rows(net.steps, "", 0, 1)


class _Lister:
    def __init__(self, unfold: bool) -> None:
        self._unfold = unfold
        self._opened: set[object] = set()

    def rows(
        self, steps: list[Step], prefix: str, depth: int, times: int
    ) -> Iterator[Row]:
        items = list(self._items(steps, prefix))
        signatures = [] if self._unfold else [_signature(item.step) for item in items]
        start = 0
        while start < len(items):
            period, count = (1, 1) if self._unfold else longest_run(signatures, start)
            # A repeat reads better from its convolution than from the ReLU before it.
            if (
                count > 1
                and not items[start].step.params
                and longest_run(signatures, start + 1) == (period, count)
            ):
                period = count = 1
            for first, last in zip(
                items[start : start + period], items[start + period * (count - 1) :]
            ):
                yield from self._item_rows(
                    first, _name_range(first.name, last.name), depth, times * count
                )
            start += period * count

    def _items(self, steps: list[Step], prefix: str) -> Iterator[_Item]:
        for step in steps:
            name = prefix + step.name if step.name else ""
            if isinstance(step, Group) and step.sequential:
                yield from self._items(step.steps, f"{name}.")
            elif isinstance(step, Use) and step.stem is None and not step.label:
                yield from self._items(step.instance.steps, prefix)
            elif (
                self._unfold or not isinstance(step, Apply) or not step.call.entry.relu
            ):
                yield _Item(name, step)
            elif not (step.implied and step.layer.kind == "ReLU"):
                yield _Item(name, step, relu=not step.implied)

    def _item_rows(
        self, item: _Item, name: str, depth: int, times: int
    ) -> Iterator[Row]:
        step = item.step
        row = Row(
            depth,
            name,
            "",
            "",
            step.output.tensor,
            step.params * times,
            step.macs * times,
            times,
        )
        if isinstance(step, Apply):
            flattens = step.implied and step.layer.kind == "Flatten"
            yield row._replace(
                kind=step.call.entry.name if item.relu else step.layer.kind,
                arguments="implied" if flattens else step.layer.arguments(),
                is_layer=True,
                arithmetic=step.layer.arithmetic(step.x) if step.weights else "",
            )
        elif isinstance(step, Again) and not self._unfold:
            yield row._replace(kind="Reuse", arguments=step.original.name)
        elif isinstance(step, Again):
            yield row._replace(
                kind="Reuse", arguments=step.original.name, params=None, macs=None
            )
            for inner in self.rows(step.steps, "", depth + 1, times):
                yield inner._replace(params=inner.params and 0, arithmetic="")
        else:
            inside = step.instance.steps if isinstance(step, Use) else step.nested()
            if isinstance(step, Use):
                row = row._replace(
                    kind=step.call.block.name, arguments=block_arguments(step.call)
                )
            else:
                row = row._replace(kind=(step.stem or "").capitalize())
            if self._opens(step, inside):
                yield row._replace(params=None, macs=None)
                yield from self.rows(
                    inside, f"{name}." if self._unfold else "", depth + 1, times
                )
            else:
                yield row

    def _opens(self, step: Step, inside: list[Step]) -> bool:
        """A block is opened where it first appears, and wherever it holds itself or a row of blocks."""
        if self._unfold or not isinstance(step, Use):
            return bool(inside)
        uses = [inner for inner in all_steps(inside) if isinstance(inner, Use)]
        structural = any(
            use.in_sequence or use.call.block is step.call.block for use in uses
        )
        first = step.call.block not in self._opened
        self._opened.add(step.call.block)
        return bool(inside) and (first or structural)


def _signature(step: Step) -> Hashable:
    if step.label or isinstance(step, Again):
        return step
    if isinstance(step, Apply):
        return step.layer, step.x, step.span.start
    return (
        step.parent,
        step.instance if isinstance(step, Use) else step.span.start,
        step.inputs[0].tensor,
    )


def longest_run(signatures: list[Hashable], start: int) -> tuple[int, int]:
    """The period and count of the repeat from `start` that covers the most items."""
    best = 1, 1
    for period in range(1, _LONGEST_PERIOD + 1):
        end = start + period
        while end < len(signatures) and signatures[end] == signatures[end - period]:
            end += 1
        count = (end - start) // period
        if count > 1 and period * count > best[0] * best[1]:
            best = period, count
    return best


def _name_range(first: str, last: str) -> str:
    """`layer1.1` and `layer1.2` give `layer1.1…2`."""
    if first == last:
        return first
    shared = os.path.commonprefix([first, last]).rstrip("0123456789")
    return f"{first}…{last[len(shared) :]}"


def block_arguments(call: plan.BlockCall) -> str:
    written = [
        (bool(named), f"{name}={value_text(value)}" if named else value_text(value))
        for name, (value, _, named) in call.arguments.items()
    ]
    # A partly applied block got its named arguments before the positional ones.
    return ", ".join(text for _, text in sorted(written, key=lambda pair: pair[0]))


def value_text(value: Any) -> str:
    """Any value, briefly, as a spec would write it."""
    if isinstance(value, plan.Part):
        return value.span.brief
    if values.is_list(value):
        return f"[{', '.join(map(value_text, value[:8]))}{', …' if value[8:] else ''}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return getattr(value, "name", None) or spec_text(value)
