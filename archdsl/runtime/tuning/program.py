"""A model's checked graph as a list of operations that rewrites can edit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl.analysis.graph import Node
from archdsl.diagnostics import UsageError
from archdsl.helpers.sequences import add_sinusoids, encode_time_step
from archdsl.helpers.simple import center_crop
from archdsl.runtime.building import Origin, classes_of

Value = TypeVar("Value")

_FORMULA_NAMES = {"torch": torch, "F": F} | {
    f.__name__: f for f in (add_sinusoids, center_crop, encode_time_step)
}


@dataclass(eq=False)
class Op:
    module: nn.Module | None
    """None for an input of the net."""
    inputs: list["Op"]
    node: Node | None = None
    """The layer that it began as; None if the user has replaced that layer, or a rewrite made it."""
    keywords: tuple[str, ...] = ()
    users: list["Op"] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.node.kind if self.node else ""

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of archdsl's layers, and neither a plug-in nor a replacement."""
        return self.node is not None and type(self.node.layer).__module__.startswith(
            "archdsl.layers."
        )

    def arguments(
        self, given: list[Value]
    ) -> tuple[tuple[Value, ...], dict[str, Value]]:
        """A value for each input, as the module takes them."""
        split = len(given) - len(self.keywords)
        return tuple(given[:split]), dict(zip(self.keywords, given[split:]))


class Program:
    def __init__(
        self, inputs: dict[str, Op], ops: list[Op], outputs: dict[str, Op]
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._ops = dict.fromkeys(ops)
        for op in ops:
            for source in op.inputs:
                source.users.append(op)

    def __iter__(self) -> Iterator[Op]:
        """The operations in order. Those removed meanwhile are passed over."""
        return (op for op in list(self._ops) if op in self._ops)

    def only_user(self, op: Op) -> Op | None:
        """The one operation that sees this one's result, if nothing else does."""
        return (
            op.users[0]
            if len(op.users) == 1 and op not in self.outputs.values()
            else None
        )

    def bypass(self, op: Op, source: Op | None = None) -> None:
        """Remove an operation. Its users get `source` instead, which by default is its input."""
        source = source or op.inputs[0]
        for each in op.inputs:
            each.users.remove(op)
        for user in op.users:
            user.inputs[user.inputs.index(op)] = source
            source.users.append(user)
        self.outputs = {
            name: source if each is op else each for name, each in self.outputs.items()
        }
        del self._ops[op]


class FormulaLayer(nn.Module):
    """A layer that the generated source writes as an expression."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        formula = node.layer.formula(node.x)
        assert formula is not None
        self.arity = len(node.inputs)
        values = {name: f"({value!a})" for name, value in formula.values.items()}
        self.text = formula.template.format(
            *(f"x{number}" for number in range(self.arity)), **values
        )
        self.function = _function(self.text, self.arity)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=_function(state["text"], state["arity"]))

    def extra_repr(self) -> str:
        return self.text


@lru_cache(maxsize=1024)
def _function(text: str, arity: int) -> Callable[..., Tensor]:
    # The text is a layer's own template, filled with validated numbers.
    parameters = ", ".join(f"x{number}" for number in range(arity))
    function: Callable[..., Tensor] = eval(
        f"lambda {parameters}: {text}", _FORMULA_NAMES
    )
    return function


def program_of(model: nn.Module, origin: Origin) -> Program:
    """The operations of a model. They hold its modules, not copies."""
    graph, modules = origin.graph, dict(model.named_modules(remove_duplicate=False))
    replaced = _replaced_layers(model, origin)
    ops: dict[Any, Op] = {source: Op(None, []) for source in graph.inputs}
    for node in graph.nodes:
        inputs = [ops[source] for source in node.inputs]
        module = modules.get(node.module)
        own = None if node.module in replaced else node
        if module is None or (
            own and node.layer.formula(node.x) and not node.layer.module(node.x)
        ):
            ops[node] = Op(FormulaLayer(node), inputs, node)
        else:
            ops[node] = Op(module, inputs, own, node.side_inputs)
    return Program(
        {source.name: ops[source] for source in graph.inputs},
        [ops[node] for node in graph.nodes],
        {name: ops[end] for name, end in graph.outputs.items()},
    )


def _replaced_layers(model: nn.Module, origin: Origin) -> set[str]:
    """The layers that the user has swapped. After any other change the graph is out of date."""
    for name, module in model.named_modules():
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or "forward" in vars(module)
        ):
            raise UsageError(
                f"{name or 'the model'} has a hook, which the optimised model would not run; remove it first"
            )
    layers, now = {node.module for node in origin.graph.nodes}, classes_of(model)
    replaced = set()
    for name in origin.classes.keys() | now.keys():
        if origin.classes.get(name) != now.get(name):
            parts = name.split(".")
            owners = layers.intersection(
                ".".join(parts[:end]) for end in range(1, len(parts) + 1)
            )
            if not owners & now.keys():
                raise UsageError(
                    f"{name} is not as the spec built it. Only single layers may be replaced; "
                    "make other changes in the spec"
                )
            replaced |= owners
    return replaced
