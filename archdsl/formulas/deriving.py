"""Derive a net's formulas, and compare them with the checker before they are shown."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
from sympy import Expr

from archdsl import limits
from archdsl.advice.probing import Prober
from archdsl.analysis.flattening import flatten
from archdsl.analysis.overrides import OpenInput
from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault, Span, SpecError, UsageError
from archdsl.diagnostics.render import Paint, plain, printable
from archdsl.diagnostics.words import listed
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.plan import Argument
from archdsl.formulas.algebra import Algebra, variables_of
from archdsl.formulas.counting import FormulaEvaluator, FormulaWirer, Tally
from archdsl.formulas.notation import LATEX, PYTHON, TEXT, Notation
from archdsl.symbols import Undecided, Variable
from archdsl.syntax import tree
from archdsl.wiring.circuit import Instance

_MOVES_OF_EACH = 3
_USUAL_SIZES = 224, 256, 64, 32, 3, 1, 512, 768

Point = Mapping[str, float]


class Costs:
    """Each formula is a Python expression in the names of the variables and the functions of `math`."""

    def __init__(
        self, name: str, params: Expr, macs: Expr, outputs: list[list[Expr]]
    ) -> None:
        self.held: dict[str, float] = {}
        """The parameters that have no formula, if none were asked for, with the values that they keep."""
        self.name, self._formulas, self._shapes = name, (params, macs), outputs
        self.params, self.macs = map(PYTHON.write, self._formulas)
        self.outputs = [[PYTHON.write(size) for size in shape] for shape in outputs]

    @property
    def variables(self) -> list[str]:
        formulas = *self._formulas, *(size for shape in self._shapes for size in shape)
        return sorted({x.name for each in formulas for x in variables_of(each)})

    def to_json(self) -> dict[str, Any]:
        return {"params": self.params, "macs": self.macs, "outputs": self.outputs}

    def _lines(self, notation: Notation) -> Iterator[tuple[str, str]]:
        yield from zip(("Parameters", "MACs"), map(notation.write, self._formulas))
        for shape in self._shapes:
            yield (
                "Output",
                f"[{', '.join(map(notation._replace(number=str).write, shape))}]",
            )

    def text(self, paint: Paint = plain) -> str:
        lines = (
            f"{paint(title.ljust(10), 'strong')}  {printable(x)}"
            for title, x in self._lines(TEXT)
        )
        held = listed(f"{name}={value}" for name, value in self.held.items())
        return "\n".join(
            [*lines, *[f"This is for {held}; `--in` says why."] * bool(held)]
        )

    def latex(self) -> str:
        lines = (rf"  \textrm{{{title}}} &= {x}" for title, x in self._lines(LATEX))
        return "\n".join([r"\begin{align*}", " \\\\\n".join(lines), r"\end{align*}"])

    def __repr__(self) -> str:
        return self.text()

    def _repr_latex_(self) -> str:
        return self.latex()


@limits.deep
def derive(report: Report, names: Sequence[str] = (), shape: Any = None) -> Costs:
    """A net's costs as formulas.

    `names` are parameters of the net, and each name in the input's `shape` is a variable too.

    With neither, it takes all the whole-number parameters that a formula can be given in.
    """
    circuit, given = report.sound_circuit(), None if shape is None else OpenInput(shape)
    numbers = circuit.numeric_arguments
    sizes = given.names if given else []
    for name in names:
        if name not in numbers and name not in sizes:
            raise UsageError(
                f"{report.name} has no numeric parameter {name!r}; there is {listed(numbers) or 'none'}. "
                "For a size of the input, write it there, as in --input '[3, H, W]'"
            )
    optional = [] if names or sizes else _independent(circuit, numbers)
    varied = list(dict.fromkeys([*names, *sizes, *optional]))
    while True:
        kinds = {name: type(numbers.get(name, 1)) for name in varied}
        try:
            costs = _derived(report, kinds, given)
        except Undecided as signal:
            causes = [x.name for x in signal.variables if x.name in varied] or varied
            fault = _no_formula(report, causes, signal.reason, signal.span)
        except Fault as raised:
            causes, fault = varied, raised
        else:
            sampler = _Sampler(report, costs, numbers, varied, given)
            if not (stuck := sampler.first_failure([*names, *sizes, *costs.variables])):
                costs.held = {x: numbers[x] for x in optional if x not in varied}
                return costs
            causes, fault = stuck
        if not optional or not causes:
            raise SpecError([fault.diagnostic])
        varied = [name for name in varied if name not in causes]


def _independent(circuit: Instance, numbers: Point) -> list[str]:
    parameters = circuit.defined.parameters
    return [
        name
        for name, value in numbers.items()
        if type(value) is int
        and isinstance(parameters[name].default, tree.ConstantExpr)
    ]


def _no_formula(
    report: Report, names: Collection[str], reason: str, span: Span | None
) -> Fault:
    assert report.circuit
    span = span or report.circuit.defined.node.name.span
    return Fault(
        "no-formula",
        f"there is no formula in {listed(sorted(names))}, because `{span.brief}` {reason}",
        span,
        help="`archdsl compare --sweep` gives the costs at values of your choice",
    )


def _derived(
    report: Report, kinds: Mapping[str, type], given: OpenInput | None
) -> Costs:
    net = report.sound_circuit().defined
    span, evaluator = net.node.name.span, FormulaEvaluator()
    variables = {
        name: Variable(
            name, kind, sympy.Symbol(name, integer=kind is int or None, positive=True)
        )
        for name, kind in kinds.items()
    }
    arguments = report.overrides.arguments(net, evaluator)
    arguments |= {
        name: Argument(x, span)
        for name, x in variables.items()
        if name in net.parameters
    }
    start = given.part(net, evaluator, variables) if given else report.given_input
    circuit = FormulaWirer(evaluator).net(
        net, evaluator.bind(net, arguments, span), start
    )
    algebra = Algebra()
    params, macs = (
        Tally(algebra, each).of(circuit.steps, {}) for each in ("params", "macs")
    )
    outputs = [
        [algebra.of(size, {}) for size in y.tensor.shape]
        for y in circuit.outputs.values()
    ]
    return Costs(report.name, params, macs, outputs)


class _Sampler:
    """Walks at random among the values at which the net is valid, and compares at each."""

    def __init__(
        self,
        report: Report,
        costs: Costs,
        numbers: Point,
        varied: list[str],
        given: OpenInput | None,
    ) -> None:
        self._report, self._given, self._prober = report, given, Prober(report)
        self._net, self._random = report.sound_circuit().defined, random.Random(0)
        self._start = {name: numbers[name] for name in varied if name in numbers}
        self._variables = set(costs.variables)
        self._failed: Instance | None = None
        outputs = ", ".join(f"[{', '.join(shape)}]" for shape in costs.outputs)
        # The very text that is shown. It holds only numbers, operators and the names of variables.
        self._code = compile(
            f"{costs.params}, {costs.macs}, [{outputs}]", "<costs>", "eval"
        )

    def first_failure(self, names: list[str]) -> tuple[list[str], Fault] | None:
        starts = (self._start | sizes for sizes in self._first_sizes())
        if not (found := self._first_valid(starts)):
            return names, self._stuck(names)
        moved: set[str] = set()
        for name in ["", *list(dict.fromkeys(names)) * _MOVES_OF_EACH]:
            if name and (
                other := self._first_valid(
                    {**found[0], name: x} for x in self._near(found[0][name])
                )
            ):
                found = other
                moved.add(name)
            if not self._agrees(*found):
                at = listed(f"{name}={value}" for name, value in found[0].items())
                return names, _no_formula(
                    self._report, names, f"costs otherwise at {at}", None
                )
        for name in sorted(self._variables - moved):
            self._first_valid([{**found[0], name: 2 * found[0][name]}])
            return [name], self._stuck([name])
        return None

    def _stuck(self, names: list[str]) -> Fault:
        problem = next(iter(flatten(self._failed)[1]), None) if self._failed else None
        reason = (
            f"fails at other values: {problem.message}"
            if problem
            else "is valid at no other value"
        )
        return _no_formula(
            self._report, names, reason, problem.span if problem else None
        )

    def _first_sizes(self) -> Iterator[dict[str, float]]:
        """The net's own sizes where the shapes have the same axes, or else sizes that nets often take."""
        names = (
            [x for x in self._given.names if x not in self._start]
            if self._given
            else []
        )
        if self._given and names:
            marks = {name: Variable(name) for name in self._given.names}
            own = self._report.sound_circuit().inputs
            sizes = self._given.sizes(
                self._given.part(self._net, Evaluator(), marks), own
            )
            for usual in _USUAL_SIZES:
                yield {name: sizes.get(name, usual) for name in names}
        for usual in _USUAL_SIZES if names else [0]:
            yield dict.fromkeys(names, usual)

    def _near(self, value: float) -> list[float]:
        if isinstance(value, float):
            return [
                round(value * self._random.uniform(0.6, 1.7), 2) for _ in range(4)
            ] + [2 * value]
        # Odd steps try the floors. Nets with heads, groups or windows take only certain multiples.
        steps = [self._random.randint(1, value // 2 + 2) for _ in range(2)]
        multiples = [value + value // 2, value // 2, value + value // 4]
        self._random.shuffle(multiples)
        return [
            x
            for x in (
                *(value + step for step in steps),
                *multiples,
                2 * value,
                3 * value,
            )
            if x not in (0, value)
        ]

    def _first_valid(
        self, points: Iterator[Point] | list[Point]
    ) -> tuple[Point, Instance] | None:
        for point in points:
            parameters = {
                name: x for name, x in point.items() if name in self._net.parameters
            }
            start = (
                self._given.part(self._net, Evaluator(), point) if self._given else None
            )
            circuit = self._prober.run(start, parameters)
            if circuit and not circuit.failed:
                return point, circuit
            self._failed = circuit
        return None

    def _agrees(self, point: Point, circuit: Instance) -> bool:
        shapes = [list(y.tensor.shape) for y in circuit.outputs.values()]
        names = {PYTHON.name(name): value for name, value in point.items()}
        try:
            found = eval(self._code, vars(math) | names)
        except (ArithmeticError, TypeError, ValueError):
            return False
        return bool(found == (circuit.params, circuit.macs, shapes))
