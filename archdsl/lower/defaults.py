"""The parameters of generated constructors: which are arguments, and their defaults."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault
from archdsl.evaluate.files import Defined
from archdsl.evaluate.scope import Scope
from archdsl.lower.staged_evaluator import StagedEvaluator
from archdsl.lower.staging import Parameter, is_open
from archdsl.symbols import Kind, Variable, element_kind, kind_of, opaque, same
from archdsl.syntax import tree


class NetParameters(NamedTuple):
    scope: Scope
    """Holds a variable for each argument of the constructor, and a value for each other parameter."""
    defaults: dict[Variable, Any]
    """Each argument's default, which may be an expression in the earlier arguments."""
    fixed: dict[str, Any]
    """The parameters whose values are built in."""


def net_parameters(report: Report, evaluator: StagedEvaluator) -> NetParameters:
    """As in `load`, a default follows the parameters that it mentions unless it was overridden."""
    checked = report.sound_circuit()
    net = checked.defined
    found = NetParameters(Scope(net.namespace), {}, {})
    names, factors = found.scope.names, _used_only_as_factors(net.node)
    for name, parameter in net.parameters.items():
        value = checked.arguments[name]
        default = None if name in report.overridden else parameter.default
        if default and _mentions(default, names):
            with evaluator.assuming(opaque(*found.defaults)):
                derived = evaluator.value(default, found.scope)
            value = derived if is_open(derived) else value
        kind = _argument_kind(value, is_factor=name in factors)
        variable = evaluator.decisions.variable(Parameter(net, name), kind)
        if variable is not None:
            found.defaults[variable] = value
        elif not is_open(value):
            found.fixed[name] = value
        names[name] = value if variable is None else variable
    return found


def block_defaults(
    block: Defined, variables: dict[str, Variable], evaluator: StagedEvaluator
) -> dict[Variable, Any]:
    """The defaults that depend on no other parameter. The rest are passed by each caller."""
    defaults = {}
    own = {"cin", *block.parameters}
    for name, parameter in block.parameters.items():
        default = parameter.default
        if name in variables and default and not _mentions(default, own):
            with contextlib.suppress(Fault):
                value = evaluator.value(default, Scope(block.namespace))
                if kind_of(value) is not None:
                    defaults[variables[name]] = value
    return defaults


def _argument_kind(default: Any, is_factor: bool) -> Kind | None:
    """The 1 in `width = 1` or in `[1, 0.5]` is a scale that happens to be whole."""
    kind = kind_of(default)
    if isinstance(kind, tuple) and element_kind(kind) is float:
        return (float,) * len(kind)
    return float if is_factor and same(default, 1) else kind


def _names_in(node: tree.SyntaxNode) -> Iterator[tree.NameExpr]:
    return (each for each in node.walk() if isinstance(each, tree.NameExpr))


def _mentions(node: tree.SyntaxNode, names: Collection[str]) -> bool:
    return any(each.name in names for each in _names_in(node))


def _used_only_as_factors(definition: tree.Definition) -> set[str]:
    """The names that stand beside a `*` wherever they are used."""
    factors = {
        side
        for node in definition.walk()
        if isinstance(node, tree.BinaryExpr) and node.operator.text == "*"
        for side in (node.left, node.right)
        if isinstance(side, tree.NameExpr)
    }
    others = {each.name for each in _names_in(definition) if each not in factors}
    return {each.name for each in factors} - others
