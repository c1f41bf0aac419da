"""Write recovered blocks and a net as a spec, each on one line. The formatter lays them out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from archdsl.graph import Value
from archdsl.importing.equations import CHAIN, OPERAND, Verbatim, equation_text
from archdsl.importing.generalising import Block, is_activation, repeats
from archdsl.importing.items import Item, Name, walk
from archdsl.importing.spelling import arguments_text, layer_text, value_text
from archdsl.layers import registry
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.wiring.naming import layer_stem

_LONGEST_PERIOD = 4
_LINE, _SHORT_ENTRY = 100, 60
_SHARED_ARGUMENTS = ("bias", "eps", "momentum")


def spec_text(
    name: str, inputs: list[Value], net: list[Item], blocks: list[Block]
) -> str:
    bodies = [net, *(block.body for block in blocks)]
    for body in bodies:
        # Under `where`, layers are not counted in the order of the text.
        if not any(item.kind == "where" for item in body):
            _drop_needless_labels(body)
    printer = _Printer(
        _common_arguments([item for body in bodies for item in walk(body)])
    )
    paragraphs = []
    if printer.defaults:
        paragraphs.append(
            "default "
            + ", ".join(
                layer_text(kind, arguments)
                for kind, arguments in printer.defaults.items()
            )
        )
    definitions = [printer.definition(block) for block in blocks]
    # Those of one line each stand together.
    short = [each for each in definitions if len(each) <= _LINE and "\n" not in each]
    paragraphs += ["\n".join(short)] * bool(short)
    paragraphs += [each for each in definitions if each not in short]
    head = value_text(inputs[0].tensor)
    if inputs[1:]:
        head = _bracketed(
            "Inputs", [f"{x.name}={value_text(x.tensor)}" for x in inputs]
        )
    paragraphs.append(
        f"net {name} = {head}"
        + (f" → {printer.body(net, follows=True)}" if net else "")
    )
    return "\n\n".join(paragraphs) + "\n"


def _drop_needless_labels(
    items: list[Item], counts: Counter[str] | None = None
) -> None:
    """Remove each label that says what the layer would be called anyway."""
    counts = Counter() if counts is None else counts
    for item in items:
        if item.kind == "group":
            continue
        if (
            item.kind in registry.NAMES
            and (entry := registry.find(item.kind))
            and not (item.chains or item.kind in FUNCTIONS)
        ):
            stem = layer_stem(entry.layer)
            if item.condition is not True or item.times != 1:
                # The count now depends on a parameter, so later layers keep their labels.
                counts[stem] += 0 if item.label else 10**6
            elif not item.label or (
                item.label == f"{stem}{counts[stem] + 1}" and not item.referred_to
            ):
                item.label = ""
                counts[stem] += 1
        for chain in item.chains:
            _drop_needless_labels(chain, counts)


def _common_arguments(items: list[Item]) -> dict[str, dict[str, Any]]:
    """The arguments that are worth a `default` line."""
    found: dict[str, dict[str, Any]] = {}
    for kind in dict.fromkeys(
        item.kind for item in items if item.kind in registry.NAMES
    ):
        for name in _SHARED_ARGUMENTS:
            values = Counter(
                item.arguments[name]
                for item in items
                if item.kind == kind and name in item.arguments
            )
            for value, count in values.most_common(1):
                if (
                    count > 1
                    and not isinstance(value, Name)
                    and arguments_text(kind, {name: value})
                ):
                    found.setdefault(kind, {})[name] = value
    return found


class _Printer:
    def __init__(self, defaults: dict[str, dict[str, Any]]) -> None:
        self.defaults = defaults

    def definition(self, block: Block) -> str:
        parameters = [
            f"{each} = {value_text(block.defaults[each])}"
            if each in block.defaults
            else each
            for each in block.parameters
        ]
        signature = _bracketed(block.name, block.tensors + parameters)
        return f"block {signature} = {self.body(block.body)}"

    def body(self, items: list[Item], follows: bool = False) -> str:
        """Items as the text of a chain. `follows` says that an arrow comes before it."""
        entries = [
            f"{item.label} = {self.chain(item.chains[0])}"
            for item in items
            if item.kind == "where"
        ]
        items = [item for item in items if item.kind != "where"]
        return self.chain(items, follows) + (
            "\nwhere " + _entries_text(entries) if entries else ""
        )

    def _operand(self, items: list[Item]) -> Verbatim:
        *before, last = items
        if last.condition is not True and not before:
            term = self._operand([replace(last, condition=True)]).at_least(OPERAND)
            return Verbatim(f"{term} if {last.condition} else 0", CHAIN)
        is_plain = not last.label and last.condition is True and last.times == 1
        if is_plain and before and last.kind in FUNCTIONS and not last.is_equation:
            last, before = replace(last, chains=[before], is_equation=True), []
        if is_plain and last.is_equation and not before:
            return equation_text(last, self._operand)
        return Verbatim(self.chain(items), CHAIN if before else OPERAND)

    def chain(self, items: list[Item], follows: bool = False) -> str:
        joined = list(_with_relus_joined(items))
        texts = [self._item(item, follows or bool(joined[1:])) for item in joined]
        pieces = []
        for stretch, times in repeats(joined, texts, _LONGEST_PERIOD):
            text = " → ".join(texts[stretch])
            is_call = len(texts[stretch]) == 1 and text.endswith(")")
            if times > 1:
                text = f"{text}^{times}" if is_call else f"({text})^{times}"
            pieces.append(text)
        return " → ".join(pieces) or "Id"

    def _item(self, item: Item, beside_arrow: bool) -> str:
        if item.is_equation:
            text = equation_text(item, self._operand).at_least(OPERAND * beside_arrow)
        else:
            text = self._plain(item)
        if item.times != 1:
            text += (
                f"^{item.times}" if str(item.times).isalnum() else f"^({item.times})"
            )
        if item.condition is not True:
            text += f" if {item.condition}"
        return f"{item.label}: {text}" if item.label else text

    def _plain(self, item: Item) -> str:
        arguments = item.arguments
        branches = [self.chain(chain) for chain in item.chains]
        match item.kind:
            case "ref":
                return str(arguments["label"])
            case "Reuse":
                return f"Reuse({arguments['label']})"
            case "Each":
                return f"Each({branches[0]})"
            case "claim":
                return value_text(arguments["shape"])
            case "group":
                is_chain = (
                    len(list(_with_relus_joined(item.chains[0]))) > 1
                    or item.chains[0][0].times != 1
                )
                # Round brackets around one item would not make it a Sequential.
                return f"({branches[0]})" if is_chain else f"[{branches[0]}]"
            case "block":
                return _call(item.block, item)
            case "Outputs":
                return _bracketed(
                    "Outputs",
                    [
                        f"{name}={branch}"
                        for name, branch in zip(arguments["names"], branches)
                    ],
                )
            case "Res":
                body, shortcut = branches
                is_labelled = len(item.chains[1]) == 1 and item.chains[1][0].label
                parts = [body]
                if item.chains[1]:
                    parts.append(shortcut if is_labelled else f"shortcut={shortcut}")
                if arguments["when"] is not True:
                    parts.append(f"when={value_text(arguments['when'])}")
                return _bracketed("Res", parts)
        if branches:
            optional = [
                len(chain) == 1 and chain[0].condition is not True
                for chain in item.chains
            ]
            branches = [
                f"{text} else Id" if lacks else text
                for text, lacks in zip(branches, optional)
            ]
            return _bracketed(
                item.kind, branches + arguments_text(item.kind, arguments)
            )
        plain = {"CNN": "Conv", "FC": "Linear"}.get(item.kind, item.kind)
        return layer_text(item.kind, arguments | item.tensors, self.defaults.get(plain))


def _entries_text(entries: list[str]) -> str:
    """The entries of a `where` clause, laid out. Only short entries share a line."""
    pairs = pairwise(entries)
    return entries[0] + "".join(
        f", {entry}" if max(len(before), len(entry)) <= _SHORT_ENTRY else f",\n{entry}"
        for before, entry in pairs
    )


def _bracketed(name: str, arguments: list[str]) -> str:
    return f"{name}({', '.join(arguments)})" if arguments else name


def _call(block: Block, item: Item) -> str:
    texts = [
        f"{name}={value_text(value)}" if name in block.defaults else value_text(value)
        for name, value in item.arguments.items()
        if name not in block.defaults or value != block.defaults[name]
    ]
    return _bracketed(block.name, [*item.tensors.values(), *texts])


def _with_relus_joined(items: list[Item]) -> Iterator[Item]:
    """Conv → ReLU as CNN, and Linear → ReLU as FC, where no reader could overlook that ReLU."""
    position = 0
    while position < len(items):
        item, *after = items[position : position + 3]
        joins = (
            item.kind in ("Conv", "Linear")
            and after[:1] == [Item("ReLU")]
            and (item.times, item.condition, item.referred_to) == (1, True, False)
            and bool(after[1:])
            and not (after[1].kind in ("BN", "Softmax") or is_activation(after[1]))
        )
        yield (
            replace(item, kind="CNN" if item.kind == "Conv" else "FC")
            if joins
            else item
        )
        position += 1 + joins
