"""Answer `t.shape` while a definition is being evaluated, by wiring as much of it as `t` needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.evaluate.scope import Scope
from archdsl.layers import Layout, Tensor
from archdsl.symbols import EarlierFault
from archdsl.wiring.builder import Builder
from archdsl.wiring.circuit import Wire

if TYPE_CHECKING:
    from archdsl.wiring.wirer import Input, Wirer

Start = Callable[[plan.Part | None], tuple[list["Input"], plan.Part | None]]
"""Given a definition's first item, its inputs and what that item does after them."""


class Measurer:
    """Wires part of a definition, to learn a shape that the rest of it reads.

    Its steps are thrown away. The definition is wired again once its plan is whole.
    """

    def __init__(self, wirer: "Wirer", scope: Scope, start: Start) -> None:
        self._wirer, self._scope, self._start = wirer, scope, start
        self._builder: Builder | None = None
        self._after: dict[plan.Upstream | None, Wire] = {}
        self._seen: set[plan.Label] = set()

    def __call__(self, ref: plan.Ref) -> Tensor:
        self._scope.reads_sizes = True
        if ref.label.source and ref.label not in self._scope.measured:
            self._wirer.measuring(ref)
            self._scope.measured.append(ref.label)
        with self._wirer.trying():
            builder = self._builder or self._begin()
            self._bind(builder, ref.label)
            tensor = builder.tensor(ref).tensor
        if tensor.layout is Layout.UNKNOWN or builder.failed:
            raise EarlierFault
        return tensor

    def _begin(self) -> Builder:
        cell = self._scope.labels.upstream
        while cell and cell.before:
            cell = cell.before
        inputs, _ = self._start(cell.part if cell else None)
        self._builder = self._wirer.builder(
            self._wirer, inputs, {}, self._scope.nested()
        )
        self._after[None] = inputs[0][1]
        return self._builder

    def _bind(self, builder: Builder, label: plan.Label) -> None:
        """Place what a label names, after all that it needs."""
        if label in builder.bindings or label in self._seen:
            return
        self._seen.add(label)
        if label.source:
            self._bind_all(builder, label.source)
        elif label.owner:
            self._bind(builder, label.owner)
        elif label.item:
            item = plan.Labelled(label.span, label, label.item)
            self._through(builder, plan.Upstream(item, label.upstream), label)

    def _bind_all(self, builder: Builder, part: plan.Part) -> None:
        for label in part.free_labels:
            self._bind(builder, label)

    def _through(
        self, builder: Builder, last: plan.Upstream, label: plan.Label
    ) -> None:
        """Place an item, and those before it as far back as the current tensor is known."""
        cells, cell = [], last
        x = self._after[None]
        while True:
            if cell.part is None:
                message = f"the shape of `{label.name}` is not known in this definition"
                help = "read it in the block that runs these layers"
                raise Fault("label", message, label.span, help=help)
            cells.append(cell)
            if cell.part.is_tensor or cell.before is None:
                break
            if cell.before in self._after:
                x = self._after[cell.before]
                break
            cell = cell.before
        for cell in reversed(cells):
            part = cell.part if cell.before else self._start(cell.part)[1]
            if part:
                self._bind_all(builder, part)
                with builder.collecting(sequential=False):
                    x = builder.place(part, x)
            self._after[cell] = x
