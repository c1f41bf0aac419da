"""Make one block with parameters out of all the uses of a module class."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Any

from archdsl.diagnostics.words import numbered
from archdsl.evaluate.functions import BUILT_INS
from archdsl.importing.items import Item, Name, Template, walk
from archdsl.importing.spelling import layer_text
from archdsl.layers import registry
from archdsl.layers.activation import Activation
from archdsl.records import record
from archdsl.repeats import longest_run

Column = dict[int, Any]
"""One value for each use of a block, by its number. Uses without the item have none."""

_PARAMETER_NAMES = {
    "out": "c",
    "times": "n",
    "when": "residual",
    "shape": "size",
    "items": "at",
}
_PARAMETER_NAMES |= {"left": "factor", "right": "factor"}
_NO_TERM: list[Item] = []
# Uses that differ in one of these are different blocks.
_FORMS = ("pattern", "axis", "symbol", "keep", "piece", "label", "names", "integers")


@record
class Block:
    name: str
    body: list[Item] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    """The parameters that are tensors, which come first."""
    parameters: dict[str, Column] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)


def generalise(net: list[Item], net_name: str) -> list[Block]:
    """Define the blocks, innermost first, and turn each block item into a call of one."""
    by_height: dict[int, dict[str, list[Item]]] = {}

    def note(items: list[Item]) -> int:
        heights = [0]
        for item in walk(items):
            if item.kind == "block":
                heights.append(1 + note(item.chains[0]))
                by_height.setdefault(heights[-1], {}).setdefault(item.block, []).append(
                    item
                )
        return max(heights)

    note(net)
    blocks: list[Block] = []
    for height in sorted(by_height):
        for class_name, uses in by_height[height].items():
            for use in uses:
                use.chains = [folded(use.chains[0])]
            for alike in _families(uses):
                blocks.append(
                    _define(
                        _free_name(
                            class_name, {net_name, *(block.name for block in blocks)}
                        ),
                        alike,
                    )
                )
    return blocks


def _free_name(class_name: str, taken: set[str]) -> str:
    base = (
        "".join(
            filter(str.isalnum, class_name.encode("ascii", "ignore").decode())
        ).lstrip("0123456789")
        or "Block"
    )
    base = base[0].upper() + base[1:]
    base += "Block" if registry.find(base) or base in BUILT_INS else ""
    return numbered(base, taken.__contains__)


def is_activation(item: Item) -> bool:
    entry = registry.find(item.kind) if item.kind in registry.NAMES else None
    return (
        entry is not None and issubclass(entry.layer, Activation) and entry.layer.in_nn
    )


def repeats(
    items: list[Item], signatures: Sequence[object], longest_period: int
) -> Iterator[tuple[slice, int]]:
    """The items in stretches, each with the number of times that it repeats. Names cannot repeat."""
    signatures = [
        object()
        if any(x.label or x.needs_names or x.kind == "claim" for x in walk([item]))
        else each
        for item, each in zip(items, signatures)
    ]
    start = 0
    while start < len(items):
        period, times = longest_run(signatures, start, longest_period)
        if period == 1 and is_activation(items[start]):
            times = 1
        yield slice(start, start + period), times
        start += period * times


def folded(items: list[Item]) -> list[Item]:
    """Equal neighbours as one item with a count."""
    for item in items:
        item.chains = [folded(chain) for chain in item.chains]
    result = []
    for stretch, times in repeats(items, items, 1):
        result += items[stretch]
        if times > 1:
            result[-1].times *= times
    return result


def _families(uses: list[Item]) -> Iterator[list[Item]]:
    """Uses whose bodies are the first one's with some items left out."""
    rest = sorted(uses, key=lambda use: -len(list(walk(use.chains[0]))))
    while rest:
        template = rest[0].chains[0]
        for use in rest:
            optional_sum = [Item("Res", {"when": False}, [use.chains[0], []])]
            if (
                _aligned(template, use.chains[0]) is None
                and _aligned(template, optional_sum) is not None
            ):
                use.chains = [optional_sum]
        fits = [
            list(use.tensors) == list(rest[0].tensors)
            and _aligned(template, use.chains[0]) is not None
            for use in rest
        ]
        yield [use for use, fit in zip(rest, fits) if fit]
        rest = [use for use, fit in zip(rest, fits) if not fit]


def _aligned(template: list[Item], items: list[Item]) -> list[Item | None] | None:
    """For each item of the template, its counterpart in `items`; None if they do not line up."""
    if items is _NO_TERM:
        return [None]
    found = _in_order(template, items)
    match template:
        case [Item("+", chains=[first, [_]]) as total] if found is None and items:
            # One use of a block may add a term, such as a mask, that another lacks.
            if _aligned(first, items) is not None:
                return [replace(total, chains=[items, _NO_TERM])]
    return found


def _in_order(template: list[Item], items: list[Item]) -> list[Item | None] | None:
    found: list[Item | None] = []
    pending = list(reversed(items))
    for each in template:
        found.append(
            pending.pop() if pending and _is_alike(each, pending[-1]) else None
        )
        is_stored = each.kind == "where" and each.chains[0][0].kind in (
            "Param",
            "Buffer",
        )
        if (
            found[-1] is None
            and not is_stored
            and any(
                inner.needs_names
                or inner.tensors
                or any(map(_is_template, inner.arguments.values()))
                for inner in walk([each])
            )
        ):
            return None
    return None if pending else found


def _is_template(value: Any) -> bool:
    return isinstance(value, Template)


def _outline(item: Item) -> object:
    """What no parameter can stand for."""
    forms = {
        name: value.text
        if _is_template(value)
        else len(value)
        if name == "shape"
        else value
        for name, value in item.arguments.items()
        if _is_template(value)
        or name in _FORMS
        or (name == "shape" and type(value) is tuple)
    }
    return item.label, item.referred_to, item.is_equation, item.tensors, forms


def _is_alike(first: Item, second: Item) -> bool:
    if _outline(first) != _outline(second):
        return False
    if is_activation(first) and is_activation(second):
        return True
    if first.kind in ("ref", "Reuse", "claim"):
        return first == second
    same_form = (first.kind, first.block, len(first.chains), list(first.arguments)) == (
        second.kind,
        second.block,
        len(second.chains),
        list(second.arguments),
    )
    return same_form and all(
        _aligned(a, b) is not None for a, b in zip(first.chains, second.chains)
    )


def _define(name: str, uses: list[Item]) -> Block:
    block = Block(name, tensors=list(uses[0].tensors))
    bodies = {number: use.chains[0] for number, use in enumerate(uses)}
    block.body = _Unifier(
        block, dict(enumerate(use.cin for use in uses)), bodies[0]
    ).chain(bodies)
    for parameter, column in block.parameters.items():
        (usual, count), *_ = Counter(column.values()).most_common()
        if len(column) < len(uses) or (
            2 * count >= len(uses)
            and (usual in (1, 0, None) or isinstance(usual, Name))
        ):
            block.defaults[parameter] = usual
    ordered = sorted(
        block.parameters, key=lambda parameter: parameter in block.defaults
    )
    block.parameters = {parameter: block.parameters[parameter] for parameter in ordered}
    for number, use in enumerate(uses):
        use.block, use.chains = block, []
        use.arguments = {
            name: column.get(number, block.defaults.get(name))
            for name, column in block.parameters.items()
        }
    return block


class _Unifier:
    def __init__(self, block: Block, cin: Column, template: list[Item]) -> None:
        self._block, self._cin = block, cin
        self._taken = {item.label for item in walk(template)} | {*block.tensors, "x"}

    def chain(self, chains: dict[int, list[Item]]) -> list[Item]:
        """One chain that stands for those of all uses, by their numbers. Use 0 has every item."""
        rows = {
            number: _aligned(chains[0], chain) or [] for number, chain in chains.items()
        }
        result = []
        for position in range(len(chains[0])):
            found = {
                number: item for number, row in rows.items() if (item := row[position])
            }
            if found[0].kind == "DropPath":
                found = {
                    n: found.get(n, replace(found[0], arguments={"p": 0.0}))
                    for n in rows
                }
            result.append(item := self._item(found))
            stem = "activate" if is_activation(found[0]) else f"has_{_word_for(item)}"
            # A named tensor is computed only where it is needed.
            if item.kind != "where":
                item.condition = self._expression(stem, {n: n in found for n in chains})
        return result

    def _item(self, uses: dict[int, Item]) -> Item:
        item = copy.copy(uses[0])
        if is_activation(item):
            texts = {
                number: Name(layer_text(use.kind, use.arguments))
                for number, use in uses.items()
            }
            if len(set(texts.values())) > 1:
                return replace(
                    item,
                    kind="ref",
                    arguments={"label": self._expression("act", texts)},
                )
        item.arguments = {
            name: self._expression(
                name, {n: use.arguments[name] for n, use in uses.items()}
            )
            for name in item.arguments
        }
        item.chains = [
            self.chain({n: use.chains[side] for n, use in uses.items()})
            for side in range(len(item.chains))
        ]
        item.times = self._expression(
            "times", {number: use.times for number, use in uses.items()}
        )
        return item

    def _expression(self, argument: str, column: Column) -> Any:
        """A constant, a formula in what is already there, or else a new parameter."""
        first = column[0]
        if all(value == first for value in column.values()):
            return first
        if _is_template(first):
            numbers = {number: value.numbers for number, value in column.items()}
            return first._replace(numbers=self._each(argument, numbers))
        if argument == "shape":
            return self._each(argument, column)
        return self._parameter(argument, column)

    def _each(self, argument: str, column: Column) -> tuple[Any, ...]:
        """An expression for each place in lists of one length."""
        columns = (dict(zip(column, values)) for values in zip(*column.values()))
        return tuple(
            each[0] if len(set(each.values())) == 1 else self._parameter(argument, each)
            for each in columns
        )

    def _parameter(self, argument: str, column: Column) -> Name:
        for name, other in [*self._block.parameters.items(), ("cin", self._cin)]:
            if column.keys() <= other.keys() and (
                text := _formula(name, other, column, argument)
            ):
                return Name(text)
        stem = _PARAMETER_NAMES.get(argument, argument.rstrip("0123456789"))
        taken = (
            self._taken
            | self._block.parameters.keys()
            | BUILT_INS.keys()
            | registry.NAMES
            | {"x"}
        )
        name = numbered(stem, taken.__contains__)
        self._block.parameters[name] = column
        return Name(name)


def _word_for(item: Item) -> str:
    names = (each.arguments["label"] for each in walk([item]) if each.kind == "ref")
    return item.label or next(
        names, item.kind.lower() if item.kind.isidentifier() else "term"
    )


def _formula(name: str, known: Column, column: Column, argument: str) -> str | None:
    pairs = [(known[number], value) for number, value in column.items()]
    if all(type(old) is type(new) and old == new for old, new in pairs):
        return name
    if not all(type(old) is type(new) is int and old > 0 for old, new in pairs):
        return None
    if argument == "p" and all(old // 2 == new for old, new in pairs):
        return f"{name} // 2"
    # Only widths scale with each other; a stride that happens to is a coincidence.
    if argument in ("k", "s", "p", "d", "times") or min(map(min, pairs)) < 4:
        return None
    old, new = pairs[0]
    if new % old == 0 and all(a * (new // old) == b for a, b in pairs):
        return f"{new // old} * {name}"
    if old % new == 0 and all(b * (old // new) == a for a, b in pairs):
        return f"{name} // {old // new}"
    return None
