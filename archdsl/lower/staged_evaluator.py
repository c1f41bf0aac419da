"""The evaluator for symbolic values: it keeps conditions, loops and functions as they are written."""

import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

from archdsl.diagnostics import Fault, Span
from archdsl.evaluate import functions, operators, plan, values
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.files import Defined
from archdsl.evaluate.plan import Argument, Arguments
from archdsl.evaluate.scope import Scope
from archdsl.evaluate.stems import loop_stem
from archdsl.layers import Layout, Module, Shape, Tensor
from archdsl.layers.activation import Activation
from archdsl.layers.base import Pointwise
from archdsl.layers.registry import Entry
from archdsl.lower.rounds import counter_of
from archdsl.lower.run_time import MeasuredSize, SizeOrigin
from archdsl.lower.staging import Decisions, LoopOrigin, ParameterOrigin, located
from archdsl.lower.steps import variables_in
from archdsl.records import record
from archdsl.symbols import (
    Sym,
    Undecided,
    Unwritable,
    ValueNeeded,
    Variable,
    apply,
    choose,
    element_kind,
    key_of,
    kind_of,
    known,
)
from archdsl.syntax import tree

# Loops are tried several times over, on values that the checker has already been through.
_STEPS_PER_CHECKED_STEP = 50


@record
class LetFunction:
    """A `let` on numbers, which becomes a Python function."""

    name: str
    parameters: list[Variable]
    locals: list[Variable]
    result: Any


class Comprehension(Sym):
    """A list made by `for`: its element, then for each loop a target, its items and a condition."""

    def __init__(self, element: Any, clauses: list[tuple[Any, Any, Any]]) -> None:
        kind, operands = kind_of(element), (element, *clauses)
        if kind is None:
            raise Unwritable(*(items for _, items, _ in clauses))
        super().__init__((kind,), operands, (Comprehension, key_of(operands)))
        self.variables -= set(variables_in(tuple(each[0] for each in clauses)))


class GivenActivation(Pointwise):
    """An activation that a constructor gets as an argument."""

    stem = "act"

    factory: Any

    def module(self, x: Tensor) -> Module:
        return Module(self.factory)


class StagedEvaluator(Evaluator):
    """Evaluates with the net's parameters left as symbols.

    Unlike the checker's evaluator, it stops at the first signal instead of recovering.
    """

    def __init__(self, decisions: Decisions) -> None:
        super().__init__()
        self.decisions = decisions
        self.guards: list[Sym] = []
        """The symbolic conditions under which the present place is reached."""
        self._locals: dict[Scope, list[Variable]] = {}
        self._functions: dict[Hashable, LetFunction] = {}
        self._open_functions: list[Defined] = []
        self._spent = 0
        self.built_in_size: Span | None = None
        """A `shape` of which the constructor needs a size, so that the net takes only its own input."""
        self.ruled_out: dict[Variable, list[str | None]] = {}
        """The strings, or `none`, that a comparison has taken each variable not to be."""

    def spend(self, steps: int, span: Span) -> None:
        whole, self._spent = divmod(self._spent + steps, _STEPS_PER_CHECKED_STEP)
        super().spend(whole, span)

    @contextmanager
    def assuming(self, condition: Any) -> Iterator[None]:
        """The checker found no fault, so one here is on a path that the actual values do not take."""
        if not isinstance(condition, Sym):
            yield
            return
        self.guards.append(condition)
        try:
            yield
        except Fault as fault:
            reason, span = "is an error for other values", fault.diagnostic.span
            raise ValueNeeded(condition, reason=reason, span=span) from None
        finally:
            self.guards.pop()

    def recover(self, error: Fault | Undecided, span: Span) -> plan.Part:
        with located(span):
            raise error

    def name_locals(self, scope: Scope) -> list[Variable]:
        """Keep the `where` names of this scope as variables. They are added to the list returned."""
        return self._locals.setdefault(scope, [])

    def local(self, name: tree.Word, value: Any, scope: Scope) -> Any:
        if (
            scope not in self._locals
            or not isinstance(value, Sym)
            or (isinstance(value, Variable) and not isinstance(value, MeasuredSize))
        ):
            return value
        self._locals[scope].append(Variable(name.text, value.kind, value=value))
        return self._locals[scope][-1]

    def as_part(self, value: Any, span: Span) -> plan.Part:
        if isinstance(value, Sym) and value.kind in (Activation, Pointwise):
            arguments = {"factory": Argument(value, span)}
            return plan.LayerCall(
                span, span, arguments, Entry(GivenActivation), {}, plan.Legend()
            )
        return super().as_part(value, span)

    def sizes(self, node: tree.MemberExpr, ref: plan.Ref, tensor: Tensor) -> Shape:
        """Each size is read in `forward`, unless the constructor has turned out to need it."""
        sizes: list[Any] = []
        features = 0 if tensor.layout is Layout.FIRST else len(tensor.shape) - 1
        for axis, size in enumerate(tensor.shape):
            origin = SizeOrigin(node.span, axis)
            if not tensor.is_batched and not isinstance(size, Sym):
                sizes.append(size)
            elif not self.decisions.is_fixed(origin):
                sizes.append(MeasuredSize(origin, ref, axis + tensor.is_batched))
            else:
                sizes.append(size)
                if tensor.is_batched and (
                    axis != features or tensor.layout is Layout.IDS
                ):
                    self.built_in_size = self.built_in_size or node.span
        return tuple(sizes)

    def arithmetic(self, node: tree.BinaryExpr, left: Any, right: Any) -> Any:
        """Arithmetic on symbols, simplified only where that is exact.

        `//` rounds too, so `16 * m // 8` must not become `2 * m`.
        """
        if node.operator.text != "//":
            return super().arithmetic(node, left, right)
        result = operators.binary(node, left, right)
        # A name bound to an expression is a parameter of a block that is opened only for its sizes.
        only_sizes = isinstance(node.left, tree.NameExpr) and not isinstance(
            left, Variable
        )
        if known(result) or only_sizes:
            return result
        return apply(operator.floordiv, left, right, kind=result.kind)

    def _comparison(self, node: tree.ComparisonExpr, scope: Scope) -> Any:
        plain = [
            self.value(operand, scope)
            for operand in node.operands
            if isinstance(operand, tree.NameExpr | tree.ConstantExpr)
        ]
        for variable, other in chain(pairwise(plain), pairwise(plain[::-1])):
            if isinstance(variable, Variable) and isinstance(other, str | None):
                self.ruled_out.setdefault(variable, []).append(other)
        return super()._comparison(node, scope)

    def conditional(
        self, node: tree.ConditionalExpr, condition: Any, scope: Scope
    ) -> Any:
        if known(condition):
            return self.arm(node, condition, scope)
        with self.assuming(condition):
            arms = self.arm(node, True, scope), self.arm(node, False, scope)
            if any(map(values.has_tensor, arms)):
                raise ValueNeeded(
                    condition, reason="chooses between tensors", span=node.span
                )
            if not any(map(values.is_layers, arms)):
                return choose(condition, *arms)
            return plan.Choice(
                node.span, condition, *(self.as_part(arm, node.span) for arm in arms)
            )

    def comprehension(self, node: tree.ComprehensionExpr, scope: Scope) -> Any:
        origin = LoopOrigin(node.span)
        try:
            unrolled = super().comprehension(node, scope)
        except Undecided as error:
            if self.decisions.is_fixed(origin):
                self.decisions.require_known(origin, tuple(error.variables))
                raise
            return self._loop(node, scope)
        is_chain = values.is_layers(unrolled) and not values.has_tensor(unrolled)
        if is_chain and not self.decisions.is_fixed(origin):
            unrolled.loop = self._loop(node, scope)
        return unrolled

    def _loop(self, node: tree.ComprehensionExpr, scope: Scope) -> Any:
        origin, inner = LoopOrigin(node.span), scope.nested()
        clauses = []
        with self.assuming(Variable("", origin=origin)), self.in_for(node.span):
            for loop in node.loops:
                items = self._iterable(loop.items, inner)
                target = _variables(
                    loop.target, element_kind(kind_of(items)), origin, inner
                )
                if (counter := counter_of(target, items)) is not None:
                    counter.is_counter = True
                condition = (
                    self.condition(loop.condition, inner) if loop.condition else True
                )
                clauses.append((target, items, condition))
            element = self.value(node.element, inner)
            if values.has_tensor(element):
                needed = Variable("", origin=origin)
                raise ValueNeeded(needed, reason="decides how many tensors there are")
            if not values.is_layers(element):
                return Comprehension(element, clauses).bounded()
            part = self.as_part(element, node.element.span)
        for target, items, condition in reversed(clauses):
            if condition is not True:
                nothing = plan.Nothing(node.span)
                part = (
                    nothing
                    if condition is False
                    else plan.Choice(node.span, condition, part, nothing)
                )
            part = plan.Loop(
                node.span, target, items, part, stem=loop_stem(node, scope)
            )
        return part

    def _iterable(self, node: tree.SyntaxNode, scope: Scope) -> Any:
        """What a `for` runs over. `range(4)` and `zip(a, b)` stay as they were written."""
        if isinstance(node, tree.CallExpr) and not any(
            isinstance(each, tree.Keyword | tree.SpreadExpr) for each in node.arguments
        ):
            callee = self.value(node.callee, scope)
            if (
                isinstance(callee, functions.Function)
                and callee.lazy
                and callee.name != "reversed"
            ):
                given = [self._iterable(argument, scope) for argument in node.arguments]
                return callee.symbolic(
                    callee.checked([(value, node.span) for value in given], node.span)
                )
        return functions.iterated(self.value(node, scope))

    def call_function(self, function: Defined, arguments: Arguments, span: Span) -> Any:
        given = {
            name: arguments[name].value
            for name in function.parameters
            if name in arguments
        }
        if known(*given.values()):
            return super().call_function(function, arguments, span)
        if function in self._open_functions:
            raise ValueNeeded(*given.values(), reason="calls itself", span=span)
        self._open_functions.append(function)
        try:
            inline = super().call_function(function, arguments, span)
            kept = (
                isinstance(inline, Sym)
                and values.is_number(inline)
                and all(map(kind_of, given.values()))
            )
            if not kept or any(
                self.decisions.is_fixed(ParameterOrigin(function, name))
                for name in given
            ):
                return inline
            compiled = self._function(function, arguments, given)
        finally:
            self._open_functions.pop()
        kind = kind_of(compiled.result) or inline.kind
        return apply(compiled, *given.values(), kind=kind)

    def _function(
        self, defined: Defined, arguments: Arguments, given: dict[str, Any]
    ) -> LetFunction:
        kinds = {name: kind_of(value) or int for name, value in given.items()}
        key = defined, *kinds.items()
        if key not in self._functions:
            parameters = {
                name: Variable(name, kind, ParameterOrigin(defined, name))
                for name, kind in kinds.items()
            }
            symbolic = {
                name: arguments[name]._replace(value=value)
                for name, value in parameters.items()
            }
            scope = self.bind(defined, symbolic, defined.node.span)
            self._functions[key] = LetFunction(
                defined.name,
                list(parameters.values()),
                self.name_locals(scope),
                self.result(defined, scope),
            )
        return self._functions[key]


def _variables(target: tree.Target, kind: Any, origin: LoopOrigin, scope: Scope) -> Any:
    """A variable for each name in the target of a `for`, whose items are of `kind`."""
    if kind is None or (isinstance(target, list) and not isinstance(kind, tuple)):
        raise Unwritable(Variable("", origin=origin), reason="runs over mixed types")
    if isinstance(target, list):
        kinds = kind if len(kind) == len(target) else [element_kind(kind)] * len(target)
        return tuple(
            _variables(inner, each, origin, scope) for inner, each in zip(target, kinds)
        )
    variable = Variable(target.text, kind, origin)
    if target.text != "_":
        scope.names[target.text] = variable
    return variable
