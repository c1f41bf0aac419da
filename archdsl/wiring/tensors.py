"""Place the tensors of equations: operators, functions, and those that are computed once and used by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import plan
from archdsl.layers import Layout, Tensor
from archdsl.layers.functions.sources import Stored
from archdsl.wiring import calls
from archdsl.wiring.circuit import Binding, Wire

if TYPE_CHECKING:
    from archdsl.wiring.builder import Builder


class Tensors:
    """The part of a builder that knows which tensors have been computed, and in which equation it is."""

    def __init__(self, builder: "Builder", measured: list[plan.Label]) -> None:
        self._builder = builder
        self.equation: plan.Label | None = None
        """The name and the text of the equation that is being placed."""
        self.open_loops: list[Span | None] = []
        self._measured = list(measured)

    @contextmanager
    def _within(self, equation: plan.Label) -> Iterator[None]:
        outer, self.equation = self.equation, equation
        try:
            yield
        finally:
            self.equation = outer

    def apply(self, part: plan.Apply, x: Wire, label: plan.Label | None) -> Wire:
        """Wires an operation of an equation.

        `label` names only the result, except that it is the key of a `Param`.
        """
        builder = self._builder
        is_stored = issubclass(part.call.entry.layer, Stored)
        if is_stored and not (label and label.name):
            name = part.call.entry.name
            message = f"this {name} needs a name, which is its key in the state_dict"
            help = (
                f"name it in the block's own `where`: where weight = {part.span.brief}"
            )
            raise Fault("label", message, part.span, help=help)
        own = plan.Label(label.name if label else "", part.span)
        with self._within(self.equation or own):
            operands = [builder.place(operand, x) for operand in part.operands]
            return calls.layer(
                builder, part.call, operands, label if is_stored else None, True
            )

    def compute(self, label: plan.Label) -> None:
        """Place the source of a label."""
        builder, source = self._builder, label.source
        assert source is not None
        binding = Binding(Wire(Tensor.unknown(), label.span), label)
        builder.bindings[label] = binding
        is_stored = isinstance(source, plan.Apply) and issubclass(
            source.call.entry.layer, Stored
        )
        if is_stored and label.name:
            builder.take_name(label)
        equation = label if label.name else self.equation or label
        with self._within(equation), builder.at_top() as x:
            if not isinstance(source, plan.Pieces):
                binding.wire = builder.place(source, x, label if is_stored else None)
                return
            whole = builder.place(source.part, x)
            for piece, call in enumerate(source.calls):
                binding.wire = calls.layer(builder, call, [whole], None, True)
                binding.inner[str(piece)] = Binding(binding.wire)
                # One call gives them all, so those that go unused cost nothing.
                binding.wire.used = True

    def is_ready(
        self, label: plan.Label, seen: dict[plan.Label, bool] | None = None
    ) -> bool:
        """Whether a label has its tensor, or could be given it here."""
        seen = {} if seen is None else seen
        if label not in seen:
            owner = label if label.source else label.owner
            seen[label] = False
            if binding := self._builder.bindings.get(label):
                seen[label] = (
                    self._builder.failed
                    or binding.wire.tensor.layout is not Layout.UNKNOWN
                )
            elif owner and owner.source:
                seen[label] = all(
                    self.is_ready(each, seen) for each in owner.source.free_labels
                )
        return seen[label]

    def prepare(self, part: plan.Part) -> None:
        """Compute the named tensors that a module or a loop will need, so that they stand outside it."""
        pending, seen = part.free_labels[::-1], set()
        ready: dict[plan.Label, bool] = {}
        while pending:
            label = pending.pop()
            owner = label if label.source else label.owner
            if (
                not (owner and owner.source)
                or owner in seen
                or owner in self._builder.bindings
            ):
                continue
            seen.add(owner)
            if owner.for_span in (None, *self.open_loops) and self.is_ready(
                owner, ready
            ):
                self.compute(owner)
            else:
                pending += owner.source.free_labels[::-1]

    def compute_measured(self, at_end: bool = False) -> None:
        """Compute each tensor whose shape is read as soon as it can be, so that its sizes are at hand."""
        bindings = self._builder.bindings
        for label in list(self._measured):
            if label in self._measured and (at_end or self.is_ready(label)):
                if label not in bindings:
                    self.compute(label)
                self._measured = [each for each in self._measured if each is not label]
                bindings[label].wire.used = True
            elif label in self._measured and label in bindings:
                # It is being computed, and those after it may read its sizes.
                return

    @property
    def has_unmeasured(self) -> bool:
        return bool(self._measured)
