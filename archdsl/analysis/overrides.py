"""Values given from outside a spec, for a net's parameters and its input."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any, NamedTuple

from archdsl import limits
from archdsl.diagnostics import Fault, Source, UsageError
from archdsl.evaluate import plan
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.files import Defined
from archdsl.evaluate.names import scan_names
from archdsl.evaluate.plan import Argument, Arguments
from archdsl.evaluate.scope import Scope
from archdsl.records import record
from archdsl.symbols import Variable
from archdsl.syntax import parse, tree
from archdsl.wiring.circuit import Wire


class Expression(NamedTuple):
    """A value as it is typed on the command line, in the language of specs."""

    text: str


@record
class Overrides:
    parameters: Mapping[str, Any] = field(default_factory=dict)
    input: Any = None
    """A shape, its text, or a mapping from the names of several inputs to either."""

    def over(self, others: "Overrides") -> "Overrides":
        """Both sets of overrides. Where both give a value, this one wins."""
        shape = others.input if self.input is None else self.input
        return Overrides({**others.parameters, **self.parameters}, shape)

    def arguments(self, net: Defined, evaluator: Evaluator) -> Arguments:
        """The overrides that this net has parameters for."""
        arguments = {}
        for name, given in self.parameters.items():
            if parameter := net.parameters.get(name):
                arguments[name] = Argument(
                    _parameter_value(given, parameter, net, evaluator), parameter.span
                )
        return arguments

    def input_part(self, net: Defined, evaluator: Evaluator) -> plan.Part | None:
        return (
            None
            if self.input is None
            else OpenInput(self.input).part(net, evaluator, {})
        )


class OpenInput:
    """An input whose sizes may be names, as in `[3, H, W]`."""

    def __init__(self, given: Any) -> None:
        with _as_usage_error("input"):
            self._node = _expression("input", input_text(given))
        self.names = list(dict.fromkeys(_names_in(self._node)))

    def part(
        self, net: Defined, evaluator: Evaluator, values: Mapping[str, Any]
    ) -> plan.Part:
        scope = Scope(net.namespace)
        scope.names |= values
        with _as_usage_error("input"):
            return evaluator.as_part(
                evaluator.value(self._node, scope), self._node.span
            )

    @staticmethod
    def sizes(part: plan.Part, inputs: Sequence[Wire]) -> dict[str, int]:
        """For each variable in a `part`, the size that the net's own input has in its place."""
        own = {wire.name: wire.tensor.shape for wire in inputs}
        claims = (
            {x.name: claim for x, claim in part.inputs}
            if isinstance(part, plan.Inputs)
            else {"": part}
        )
        pairs: list[tuple[Any, int]] = [
            pair
            for name, claim in claims.items()
            if isinstance(claim, plan.Claim)
            for pair in zip(claim.shape, own.get(name, inputs[0].tensor.shape))
        ]
        return {
            size.name: number for size, number in pairs if isinstance(size, Variable)
        }


def _names_in(node: tree.SyntaxNode) -> Iterator[str]:
    if isinstance(node, tree.NameExpr):
        yield node.name
    for child in node.arguments if isinstance(node, tree.CallExpr) else node.children():
        yield from _names_in(child)


def listed_values(text: str) -> list[Expression]:
    """Expressions with commas between them."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [Expression(each.strip()) for each in values if each.strip()]


def input_text(given: Any) -> str:
    if isinstance(given, Mapping):
        return f"Inputs({', '.join(f'{name}={input_text(shape)}' for name, shape in given.items())})"
    if isinstance(given, str):
        # 3,224,224 is a shape here, though in a spec it needs brackets.
        sizes = [size.strip() for size in given.split(",")]
        if (
            len(sizes) > 1
            and all(map(str.isalnum, sizes))
            and not all(map(str.isdigit, sizes))
        ):
            return f"[{given}]"
        if all(size.isdigit() for size in sizes):
            return "×".join(sizes) if len(sizes) > 2 else f"[{given}]"
        return given
    sizes = _from_python("input", given)
    return str(list(sizes) if isinstance(sizes, tuple) else [sizes])


def _parameter_value(
    given: Any, parameter: tree.Parameter, net: Defined, evaluator: Evaluator
) -> Any:
    name, default = parameter.name.text, parameter.default
    wants_text = isinstance(default, tree.ConstantExpr) and isinstance(
        default.value, str
    )
    if not isinstance(given, str | Expression):
        return _from_python(name, given)
    text = given.text if isinstance(given, Expression) else given
    if wants_text:
        return text.strip("\"'") if isinstance(given, Expression) else text
    with _as_usage_error(name):
        return evaluator.value(_expression(name, text), Scope(net.namespace))


def _expression(name: str, text: str) -> tree.SyntaxNode:
    file = parse(Source(name, text))
    scan_names(file)
    if len(file.definitions) != 1 or not file.definitions[0].bare:
        raise UsageError(
            f"the value given for {name} must be one expression, not {text!r}"
        )
    return file.definitions[0].body


@contextmanager
def _as_usage_error(name: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        help = f"; {fault.diagnostic.help}" if fault.diagnostic.help else ""
        raise UsageError(
            f"the value given for {name} cannot be used: {fault}{help}"
        ) from None


def _from_python(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) and abs(value) <= limits.NUMBER:  # type: ignore[operator]
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple | range) and len(value) <= limits.LIST_LENGTH:
        return tuple(_from_python(name, item) for item in value)
    raise UsageError(
        f"{name} takes a finite number, a flag, a string or a list of them, not {value!r:.60}"
    )
