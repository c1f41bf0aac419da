"""A plan: the value of an expression made of layers. It has arguments, but no sizes or names yet."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from archdsl.diagnostics import Fault, Span
from archdsl.layers import Layout, Shape
from archdsl.layers.activation import Activation
from archdsl.layers.base import Pointwise
from archdsl.layers.rearrange import Id
from archdsl.layers.registry import Entry
from archdsl.records import record
from archdsl.symbols import Sym, key_of, known

if TYPE_CHECKING:
    from archdsl.evaluate.files import Defined

Path = tuple[str, ...]
Rewrite = Callable[["Part"], "Part"]


class Argument(NamedTuple):
    value: Any
    span: Span
    """The whole argument, with its name if it was given by name."""
    named: bool = True


Arguments = dict[str, Argument]


@record
class Part:
    span: Span

    def rewritten(self, rewrite: Rewrite) -> Self:
        """A copy in which each part directly inside has been rewritten, from left to right."""
        return self

    def children(self) -> list["Part"]:
        found: list[Part] = []
        self.rewritten(lambda part: found.append(part) or part)  # type: ignore[func-returns-value]
        return found

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children():
            yield from child.walk()

    @cached_property
    def size(self) -> int:
        """The number of parts after unrolling, with blocks counted as one."""
        return sum(child.size for child in self.children()) or 1

    @cached_property
    def uses_labels(self) -> bool:
        return any(child.uses_labels for child in self.children())

    @cached_property
    def free_labels(self) -> list["Label"]:
        """The labels that it uses and does not give itself, from left to right."""
        parts = list(self.walk()) if self.uses_labels else []
        own = {part.label for part in parts if isinstance(part, Labelled)}
        refs = (part.ref if isinstance(part, Reuse) else part for part in parts)
        used = dict.fromkeys(ref.label for ref in refs if isinstance(ref, Ref))
        return [label for label in used if label not in own]

    @property
    def is_tensor(self) -> bool:
        """Whether it stands for a tensor, and so does not take the current one."""
        return False


def rewrite_value(value: Any, rewrite: Rewrite) -> Any:
    """Rewrite the parts in any value, however deep in lists they are."""
    if isinstance(value, Part):
        return rewrite(value)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        items = [rewrite_value(item, rewrite) for item in value]
        return (
            type(value)(items)
            if any(new is not old for new, old in zip(items, value))
            else value
        )
    return value


@record
class Call(Part):
    name: Span
    arguments: Arguments

    def rewritten(self, rewrite: Rewrite) -> Self:
        changed = {
            name: argument._replace(value=value)
            for name, argument in self.arguments.items()
            if (value := rewrite_value(argument.value, rewrite)) is not argument.value
        }
        return replace(self, arguments=self.arguments | changed) if changed else self

    @property
    def key(self) -> Hashable:
        """A key that is equal for calls that are written alike."""
        raise NotImplementedError

    @cached_property
    def final_key(self) -> Hashable:
        """`key`, worked out once. Read it only after evaluation, since a `where` can change it."""
        return self.key

    @cached_property
    def passed_spans(self) -> tuple[Span, ...]:
        """Where the layers among its arguments are written."""
        return tuple(part.span for part in self.children())


@record
class Legend:
    """The layer calls of a `where` clause."""

    shared: dict[Entry, Arguments] = field(default_factory=dict)
    listed: dict[Entry, list["LayerCall"]] = field(default_factory=dict)


@record
class LayerCall(Call):
    entry: Entry
    defaults: Arguments
    legend: Legend

    def effective(self) -> Arguments:
        if not (self.defaults or self.legend.shared):
            return self.arguments
        return self.defaults | self.legend.shared.get(self.entry, {}) | self.arguments

    @property
    def key(self) -> Hashable:
        return self.entry, *[
            (name, key_of(given.value)) for name, given in self.effective().items()
        ]

    @property
    def size(self) -> int:
        return 1 + self.entry.relu

    @property
    def kind(self) -> type | None:
        """Activations, and `Id` in place of one, can be constructor arguments in generated code."""
        layer = self.entry.layer
        if layer is Id:
            return Pointwise
        fixed = known(*(given.value for given in self.effective().values()))
        plain = (
            issubclass(layer, Activation)
            and layer.in_nn
            and self.entry not in self.legend.listed
        )
        return Activation if plain and fixed else None


@record
class BlockCall(Call):
    block: "Defined"
    keep: frozenset[Path] | None = None
    """If set, the block is built only as far as these labels."""

    @property
    def key(self) -> Hashable:
        return (
            self.block,
            self.keep,
            *((name, key_of(given.value)) for name, given in self.arguments.items()),
        )


class _HoldsOne(Part):
    """It is no record, so each subclass says where `part` stands among its fields."""

    part: Part

    def rewritten(self, rewrite: Rewrite) -> Self:
        part = rewrite(self.part)
        return self if part is self.part else replace(self, part=part)  # type: ignore[call-arg]


@record
class Wrapper(_HoldsOne):
    """A part that is made around one other."""

    part: Part


@record
class Series(Part):
    """Parts that run in order."""

    stem: str | None = field(default=None, kw_only=True)
    """For a repeat or `for` of blocks alone, what its `Sequential` is named after."""


@record
class Chain(Series):
    parts: tuple[Part, ...]
    listed: bool = False
    """Whether a `for` or a repeat made the parts, so that their number depends on values."""
    loop: "Loop | None" = None
    """The same parts as a loop, if a `for` made them and code is being generated."""
    for_span: Span | None = None
    """The `for` that made them."""

    @property
    def is_tensor(self) -> bool:
        return bool(self.parts) and self.parts[0].is_tensor

    def children(self) -> list[Part]:
        return list(self.parts)

    def rewritten(self, rewrite: Rewrite) -> Self:
        parts = tuple(map(rewrite, self.parts))
        changed = any(new is not old for new, old in zip(parts, self.parts))
        return replace(self, parts=parts, loop=None) if changed else self


@record
class Repeat(Series, _HoldsOne):
    part: Part
    count: int

    @cached_property
    def size(self) -> int:
        return self.part.size * max(self.count if known(self.count) else 1, 1)


@record
class Loop(Series, _HoldsOne):
    """A `for` that stays a loop. It occurs only while code is being generated."""

    target: Any
    """A `Variable`, or nested tuples of them."""
    items: Any
    part: Part


@record
class Choice(Part):
    """An `if` that stays an `if`. It occurs only while code is being generated."""

    condition: Sym
    if_true: Part
    if_false: Part

    def rewritten(self, rewrite: Rewrite) -> Self:
        return replace(
            self, if_true=rewrite(self.if_true), if_false=rewrite(self.if_false)
        )


@record
class Upstream:
    """The items that the current tensor has been through, the last first."""

    part: Part | None
    """None where that is not known, as among the arguments of a block."""
    before: "Upstream | None"


@record
class Label:
    """One name for a tensor. Two labels of the same name in different groups are different.

    A written label has the `item` that follows it. Any other tensor that is computed once and used
    by name has a `source`, which is placed where it is first needed.
    """

    name: str
    span: Span
    item: Part | None = None
    upstream: Upstream | None = None
    owner: "Label | None" = None
    """The `where` tensor that it is written in."""
    by_rounds: bool = False
    """Whether `rounds` is asked of it."""
    source: Part | None = None
    for_span: Span | None = None
    """The innermost `for` that made it. Each round has its own."""
    is_input: bool = False
    """Whether it is `x`."""


@record
class Labelled(_HoldsOne):
    label: Label
    part: Part

    @property
    def is_tensor(self) -> bool:
        return self.part.is_tensor


def label_for(source: Part, name: str, for_span: Span | None) -> Label:
    """The label of a tensor that is computed where it is first needed."""
    label = Label(name, source.span, source=source, for_span=for_span)
    for part in source.walk():
        if isinstance(part, Labelled):
            part.label.owner = label
    return label


@record
class Ref(Part):
    """The output of a label, or of a label inside it: `body.layer2`."""

    label: Label
    path: Path = ()

    # A block takes each such tensor as an input, so which one it is makes no difference.
    key = "tensor"
    uses_labels = True
    is_tensor = True


@record
class Reuse(Part):
    ref: Ref

    uses_labels = True


@record
class Fork(Part):
    """Branches that are each fed the current tensor."""

    branches: tuple[Part, ...]

    def rewritten(self, rewrite: Rewrite) -> Self:
        branches = tuple(map(rewrite, self.branches))
        changed = any(new is not old for new, old in zip(branches, self.branches))
        return replace(self, branches=branches) if changed else self


@record
class MergeCall(Fork):
    call: LayerCall
    when: Any = True
    """If false, there is only the first branch."""

    @property
    def is_tensor(self) -> bool:
        return all(branch.is_tensor for branch in self.branches)


@record
class Apply(Part):
    """An operator or a function, with the tensors that it takes."""

    call: LayerCall
    operands: tuple[Part, ...]

    is_tensor = True

    def rewritten(self, rewrite: Rewrite) -> Self:
        operands, call = (
            tuple(map(rewrite, self.operands)),
            self.call.rewritten(rewrite),
        )
        changed = any(new is not old for new, old in zip(operands, self.operands))
        if changed or call is not self.call:
            return replace(self, call=call, operands=operands)
        return self


@record
class Pieces(Wrapper):
    """The source of a list of tensors, as `split` gives: one call on `part` for each."""

    calls: tuple[LayerCall, ...]


@record
class Each(Wrapper):
    """`Each(part)`: one part, applied to every tensor of a tuple."""


@record
class Mixture(Wrapper):
    """`MoE(part, …)`: copies of a part as experts, behind a gate."""

    call: LayerCall


@record
class Outputs(Fork):
    names: tuple[str, ...]


@record
class Claim(Part):
    """A shape in a chain: the input at the head of a net, and an assertion anywhere else."""

    shape: Shape
    layout: Layout | None = None
    crossed: bool = False
    """Whether it was written with `×`."""


@record
class Inputs(Part):
    inputs: tuple[tuple[Label, Claim], ...]


@record
class Nothing(Part):
    """What an `if` without an `else` leaves."""


@record
class Broken(Part):
    """An item with a fault, or with none of its own if it depends on an earlier one."""

    fault: Fault | None
