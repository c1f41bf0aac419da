"""Translate values and symbolic expressions to Python's syntax trees."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

from archdsl.evaluate import operators, plan
from archdsl.layers import Formula, Module, Tensor
from archdsl.lower import python
from archdsl.lower.naming import identifier
from archdsl.lower.run_time import run_time_variables
from archdsl.lower.staged_evaluator import Comprehension, LetFunction
from archdsl.lower.steps import LoopCounter, variables_in
from archdsl.memo import Memos
from archdsl.symbols import (
    Conditional,
    Operation,
    Polynomial,
    Sym,
    Unknown,
    Unwritable,
    Variable,
    given,
    same,
)
from archdsl.wiring.validation import validated

_OPERATORS: dict[Any, ast.AST] = {
    operator.add: ast.Add(),
    operator.sub: ast.Sub(),
    operator.mul: ast.Mult(),
    operator.truediv: ast.Div(),
    operator.floordiv: ast.FloorDiv(),
    operator.mod: ast.Mod(),
    operator.pow: ast.Pow(),
    operator.neg: ast.USub(),
    operator.not_: ast.Not(),
    operator.and_: ast.And(),
    operator.or_: ast.Or(),
    operator.eq: ast.Eq(),
    operator.ne: ast.NotEq(),
    operator.lt: ast.Lt(),
    operator.le: ast.LtE(),
    operator.gt: ast.Gt(),
    operator.ge: ast.GtE(),
}


class Translator:
    """Translates the values in one function, and names its variables. Call it with a value."""

    def __init__(self, refer: Callable[[LetFunction], ast.expr]) -> None:
        self._refer = refer
        self.names: dict[Variable, str] = {}
        self.used: dict[Variable, None] = {}
        self.reserved: set[str] = set()
        """Names that the function has for other things than variables."""
        self._ever: set[str] = set()
        self._facts: list[tuple[Sym, bool]] = []

    def _name(self, variable: Variable, taken: set[str]) -> None:
        name = identifier(
            variable.name, lambda name: name in taken or name in self.reserved
        )
        self.names[variable] = name
        self._ever.add(name)

    def declare(self, variable: Variable) -> ast.Name:
        """Name a variable for the whole function."""
        if variable not in self.names:
            self._name(variable, self._ever)
        return ast.Name(self.names[variable])

    @contextmanager
    def binding(self, *variables: Variable) -> Iterator[None]:
        """Name the variables of a loop while its body is translated."""
        for variable in dict.fromkeys(variables):
            self._name(variable, set(self.names.values()))
        yield
        for variable in set(variables):
            del self.names[variable]
            self.used.pop(variable, None)

    @contextmanager
    def given(self, condition: Sym, holds: bool) -> Iterator[None]:
        """Translate an arm of an `if` without asking its condition again."""
        self._facts.append((condition, holds))
        yield
        self._facts.pop()

    def variable(self, variable: Variable) -> ast.expr:
        if sizes := run_time_variables(variable):
            raise Unwritable(*sizes)
        self.used[variable] = None
        return self.declare(variable)

    def formula(
        self,
        formula: Formula,
        operands: list[ast.expr],
        own: Mapping[str, Callable[[], ast.expr]],
    ) -> ast.expr:
        """A layer's formula as a Python expression.

        `own` gives the model's device and the like. Without a device, tensors go to the default one.
        """

        def fill(slot: int | str) -> ast.expr:
            if isinstance(slot, int):
                return operands[slot]
            return self(formula.values[slot]) if slot in formula.values else own[slot]()

        template = formula.template
        if "device" not in own:
            template = template.replace(", device={device}", "")
        return python.filled(template, fill)

    def target(self, target: Any) -> ast.expr:
        """The target of a `for`, once its body has shown which variables are used."""
        if isinstance(target, tuple):
            return ast.Tuple(list(map(self.target, target)))
        return ast.Name(self.names[target] if target in self.used else "_")

    def range(self, counter: LoopCounter) -> ast.expr:
        if counter.start and counter.variable in self.used:
            stop = counter.length + counter.start
            return python.call("range", self(counter.start), self(stop))
        return python.call("range", self(counter.length))

    def assignments(self, variables: list[Variable]) -> list[ast.stmt]:
        """A statement for each `where` name that is used, by the code so far or by a later such name."""
        return [
            python.assign(self.declare(variable), self(variable.value))
            for variable in reversed(variables)
            if variable in self.used
        ][::-1]

    def branch(
        self, condition: Any, if_true: list[ast.stmt], if_false: list[ast.stmt]
    ) -> list[ast.stmt]:
        """An `if` without an empty arm."""
        if not if_true:
            condition, if_true, if_false = operators.negated(condition), if_false, []
        if not if_true:
            return []
        return [python.if_statement(self(condition), if_true, if_false)]

    def __call__(self, value: Any) -> ast.expr:
        for condition, holds in self._facts:
            value = given(value, condition, holds)
        match value:
            case int() | float() if value < 0:
                return ast.UnaryOp(ast.USub(), self(-value))
            case float() if value in (math.inf, math.pi):
                return ast.Name("math.inf" if value == math.inf else "math.pi")
            case int() | float() | str() | None:
                return ast.Constant(value)
            case tuple():
                return ast.Tuple(list(map(self, value)))
            case Variable():
                return self.variable(value)
            case Polynomial():
                return self._polynomial(value)
            case Operation():
                return self._operation(value.function, list(map(self, value.operands)))
            case Conditional():
                return ast.IfExp(*map(self, value.operands))
            case Comprehension():
                return self._comprehension(value)
            case plan.LayerCall():
                return self._factory(value)
            case StoredFlag():
                return ast.Attribute(python.SELF, value.name)
            case Unknown():
                raise Unwritable(value, reason=value.reason)
        raise TypeError(f"{value!r} has no form in Python source")

    def _polynomial(self, value: Polynomial) -> ast.expr:
        """A polynomial as a person would write it: what is added before what is taken away, and constants
        last.
        """
        total: ast.expr | None = None
        for coefficient, factors, _ in sorted(
            value.terms, key=lambda term: (term.coefficient < 0, not term.factors)
        ):
            shown = [abs(coefficient)] if abs(coefficient) != 1 or not factors else []
            if len(factors) == 2 and same(*factors):
                factors = (factors[0] ** 2,)
            first, *rest = map(self, [*shown, *factors])
            if coefficient < 0 and total is None:
                first = ast.UnaryOp(ast.USub(), first)
            term = reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), rest, first)
            sign = ast.Sub() if coefficient < 0 else ast.Add()
            total = ast.BinOp(total, sign, term) if total else term
        assert total is not None
        return total

    def _operation(self, function: Any, operands: list[ast.expr]) -> ast.expr:
        match symbol := _OPERATORS.get(function):
            case ast.operator():
                return ast.BinOp(operands[0], symbol, operands[1])
            case ast.unaryop():
                return ast.UnaryOp(symbol, operands[0])
            case ast.boolop():
                return python.joined(symbol, *operands)
            case ast.cmpop():
                return ast.Compare(operands[0], [symbol], operands[1:])
        if function is operator.getitem:
            return ast.Subscript(operands[0], operands[1])
        if function is slice:
            return ast.Slice(*map(_unless_none, operands))
        if isinstance(function, LetFunction):
            return python.call(self._refer(function), *operands)
        prefix = "math." if function.__module__ == "math" else ""
        return python.call(prefix + function.__name__, *operands)

    def _comprehension(self, value: Comprehension) -> ast.expr:
        element, *clauses = value.operands
        targets = tuple(target for target, _, _ in clauses)
        with self.binding(*variables_in(targets)):
            result = self(element)
            tails = [
                (self(items), [] if condition is True else [self(condition)])
                for _, items, condition in clauses
            ]
            loops = [
                ast.comprehension(self.target(target), items, conditions, 0)
                for target, (items, conditions) in zip(targets, tails)
            ]
        # `ast.unparse` would put a generator in double brackets.
        return python.call("tuple", ast.ListComp(result, loops))

    def _factory(self, call: plan.LayerCall) -> ast.expr:
        """What makes an activation when it is called without arguments."""
        module = validated(call, Memos()).module(Tensor((1,)))
        assert module is not None
        made = self.construction(module)
        if not (made.args or made.keywords):
            return made.func
        return ast.Call(ast.Name("partial"), [made.func, *made.args], made.keywords)

    def construction(self, module: Module) -> ast.Call:
        """The call that makes a layer's module and starts its weights."""
        for value in (*module.arguments, *module.keywords.values()):
            if isinstance(value, Variable):
                value.has_fixed_length = True
        target = module.target
        made = python.call(
            target if isinstance(target, str) else self(target),
            *map(self, module.arguments),
            **{name: self(value) for name, value in module.keywords.items()},
        )
        if module.init is None:
            return made
        std = {} if module.init.std is None else {"std": self(module.init.std)}
        return python.call(module.init.name, made, **std)


class StoredFlag(Sym):
    """A flag that the constructor has stored on `self`."""

    def __init__(self, name: str) -> None:
        super().__init__(bool)
        self.name = name


def _unless_none(bound: ast.expr) -> ast.expr | None:
    return None if isinstance(bound, ast.Constant) and bound.value is None else bound
