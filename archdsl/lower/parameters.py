"""The parameters of generated constructors: which are arguments, and their defaults."""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault
from archdsl.evaluate.files import Defined
from archdsl.evaluate.scope import Scope
from archdsl.lower import python
from archdsl.lower.declarations import FormalParameter
from archdsl.lower.staged_evaluator import StagedEvaluator
from archdsl.lower.staging import ParameterOrigin, symbols_in
from archdsl.lower.translator import Translator
from archdsl.symbols import (
    Kind,
    Variable,
    covers,
    element_kind,
    kind_of,
    known,
    opaque,
    same,
)
from archdsl.syntax import tree
from archdsl.wiring.circuit import Instance, all_instances


class NetParameters(NamedTuple):
    scope: Scope
    """Holds a variable for each argument of the constructor, and a value for each other parameter."""
    defaults: dict[Variable, Any]
    """Each argument's default, which may be an expression in the earlier arguments."""
    fixed: dict[str, Any]
    """The parameters whose values are built in."""


def of_net(report: Report, evaluator: StagedEvaluator) -> NetParameters:
    """The parameters of the generated class.

    As in `load`, a default follows the parameters that it mentions unless it was overridden.
    """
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
            value = derived if symbols_in(derived) else value
        kind = _argument_kind(value, is_factor=name in factors)
        variable = evaluator.decisions.variable(ParameterOrigin(net, name), kind)
        if variable is not None:
            found.defaults[variable] = value
        elif not symbols_in(value):
            found.fixed[name] = value
        names[name] = value if variable is None else variable
    return found


def of_block(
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


def idle_switches(net: Instance) -> dict[ParameterOrigin, int]:
    """If the net's blocks name one that is never built, the values that may be what switches it off.

    These are the flags and compared numbers that are the same in all calls of their block.
    Building them in leaves the unused block out of the source.
    """
    instances = all_instances([net])
    given = defaultdict(list)
    for instance in instances:
        for name, value in instance.arguments.items():
            given[ParameterOrigin(instance.defined, name)].append(value)
    built = {instance.defined for instance in instances}
    named = {
        defined.namespace.members.get(each.name)
        for defined in built - {net.defined}
        for each in _names_in(defined.node)
    }
    if not any(each and each.node.keyword != "let" for each in named - built):
        return {}
    return {
        origin: first
        for origin, (first, *others) in given.items()
        if (isinstance(first, bool) or (type(first) is int and _is_compared(origin)))
        and all(same(first, other) for other in others)
    }


def signature(
    variables: Iterable[Variable], defaults: dict[Variable, Any], translate: Translator
) -> list[FormalParameter]:
    """Python lets only the last parameters have defaults, and a call in a default is frowned on.

    A default that depends on other parameters is `None` here; see `preamble`.
    """
    parameters: list[FormalParameter] = []
    trailing = optional = True
    for variable in reversed(list(variables)):
        value = defaults.get(variable)
        default = translate(value if known(value) else None)
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(default))
        trailing &= value is not None and not has_call
        optional &= trailing and covers(variable.kind, kind_of(value))
        name = translate.declare(variable).id
        parameters.append(
            FormalParameter(
                name, [variable], default if trailing else None, not optional
            )
        )
    return parameters[::-1]


def preamble(
    defaults: dict[Variable, Any],
    ruled_out: dict[Variable, list[str | None]],
    translate: Translator,
) -> list[ast.stmt]:
    """Compute each default that depends on others, and refuse each value that gives another net."""
    statements: list[ast.stmt] = []
    for variable, default in defaults.items():
        name = translate.declare(variable)
        if not known(default):
            computed = python.assign(name, translate(default))
            statements.append(ast.If(_equals(name, None), [computed], []))
        for value in dict.fromkeys(ruled_out.get(variable, ())):
            message = (
                f"for {name.id}={value!r}, generate this class again with that value"
            )
            refusal = ast.Raise(python.call("TypeError", ast.Constant(message)))
            statements.append(ast.If(_equals(name, value), [refusal], []))
    return statements


def _equals(name: ast.expr, value: str | None) -> ast.expr:
    return ast.Compare(
        name, [ast.Is() if value is None else ast.Eq()], [ast.Constant(value)]
    )


def _is_compared(parameter: ParameterOrigin) -> bool:
    return any(
        isinstance(node, tree.ComparisonExpr) and _mentions(node, [parameter.name])
        for node in parameter.owner.node.walk()
    )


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
