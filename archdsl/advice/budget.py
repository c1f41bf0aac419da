"""The largest value of a parameter that keeps a net within a budget."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from archdsl.advice.probing import Prober
from archdsl.analysis.expectations import Quantity
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError, UsageError
from archdsl.diagnostics.render import Paint, plain
from archdsl.diagnostics.words import listed

_STEPS_IN_ONE = 100
_WIDEST_GAP = 1024
_LOOK_AHEAD = 16
_DOUBLINGS_OVER = 3
_LARGEST = 2**40


class Trial(NamedTuple):
    value: float
    params: int
    macs: int


class Fitted(NamedTuple):
    parameter: str
    best: Trial | None
    beyond: Trial | None
    """The next valid value, which is over the budget; None if no larger one is valid."""
    step: float = 1
    """The distance between the values that were tried."""

    def to_json(self) -> dict[str, Any]:
        return {
            "parameter": self.parameter,
            "best": self.best and self.best._asdict(),
            "beyond": self.beyond and self.beyond._asdict(),
        }

    def text(self, paint: Paint = plain) -> str:
        def described(trial: Trial) -> str:
            return f"{self.parameter}={trial.value}: {trial.params:,} parameters, {trial.macs:,} MACs"

        if self.best:
            verdict, which = paint(described(self.best), "strong"), "next"
        else:
            verdict, which = (
                f"No value of {self.parameter} is within the budget, in steps of {self.step}.",
                "smallest",
            )
        if self.beyond is None:
            return f"{verdict}\nNo larger value is valid."
        return f"{verdict}\nThe {which} valid value is over the budget, {described(self.beyond)}."

    def __repr__(self) -> str:
        return self.text()


def fit(report: Report, name: str, **most: float | str | None) -> Fitted:
    """`most` limits `params`, `macs` or both.

    A parameter whose value is a float is varied in hundredths. Raises `UsageError` if the net
    shrinks as the parameter grows, since bisection would then miss values.
    """
    budget = {what: _count(given) for what, given in most.items() if given is not None}
    if not budget:
        raise UsageError("give a budget of params, macs or both, such as 5M")
    if report.circuit is None:
        raise SpecError(report.errors)
    numbers = {
        each: value
        for each, value in report.circuit.arguments.items()
        if type(value) in (int, float)
    }
    if name not in numbers:
        raise UsageError(
            f"{report.name} has no numeric parameter {name!r}; there is {listed(numbers) or 'none'}"
        )
    report.sound_circuit()
    return _Bisection(Prober(report), name, numbers[name], budget).run()


def _count(given: float | str) -> int:
    quantity = Quantity.read(given if isinstance(given, str) else f"{given:.0f}")
    if quantity is None:
        raise UsageError(f"write a budget such as 5000000, 5M or 1.2G, not {given!r}")
    return quantity.value


class _Bisection:
    """Doubles the value until the net is well over the budget, then bisects. Values are counted in steps."""

    def __init__(
        self, prober: Prober, name: str, start: float, budget: Mapping[str, int]
    ) -> None:
        self._prober, self._name, self._budget = prober, name, budget
        self._steps_in_one = _STEPS_IN_ONE if isinstance(start, float) else 1
        self._start = round(start * self._steps_in_one)
        self._trials: dict[int, Trial | None] = {}
        self._end = _LARGEST
        """No value from here on can be valid."""

    def run(self) -> Fitted:
        rungs = self._rungs()
        fitting = [rung for rung in rungs if self._fits(rung)]
        crosses_once = (
            0 < len(fitting) < len(rungs) and fitting == rungs[: len(fitting)]
        )
        if not crosses_once and any(map(self._shrinks, pairwise(rungs))):
            raise UsageError(
                f"the net gets smaller as {self._name} grows, so a budget does not limit it"
            )
        if not fitting:
            return self._result(None, rungs[0])
        best = fitting[-1]
        if 2 * best >= _LARGEST:
            raise UsageError(
                f"no value of {self._name} exceeds the budget, so there is no largest"
            )
        best = self._bisected(
            best, next((rung for rung in rungs if rung > best), 2 * best)
        )
        # Rounding can make a net a little smaller at a slightly larger value.
        while later := [
            value
            for value in self._valid(best + 1, best + _LOOK_AHEAD)
            if self._fits(value)
        ]:
            best = later[-1]
        return self._result(best, self._next_valid(best + 1))

    def _rungs(self) -> list[int]:
        """The smallest valid value, the net's own, and then each about twice the last."""
        found = map(self._next_valid, (min(self._start, 0), self._start))
        rungs = sorted({value for value in found if value is not None})
        if not rungs:
            raise UsageError(
                f"no value of {self._name} is valid, in steps of {self._value(1)}"
            )
        while len(rungs) < _DOUBLINGS_OVER or any(
            map(self._fits, rungs[-_DOUBLINGS_OVER:])
        ):
            if (rung := self._next_valid(max(2 * rungs[-1], 1))) is None:
                break
            rungs.append(rung)
        return rungs

    def _bisected(self, low: int, high: int) -> int:
        """The last value within the budget, given that `low` is and that none from `high` on is."""
        while high - low > 1:
            middle = (low + high) // 2
            value = self._next_valid(middle, high)
            if value is None and min(high, self._end) - middle > _WIDEST_GAP:
                raise UsageError(
                    f"the valid values of {self._name} are more than {_WIDEST_GAP:,} apart; "
                    "vary a parameter that it is a multiple of"
                )
            if value is not None and self._fits(value):
                low = value
            else:
                high = middle
        return low

    def _next_valid(self, start: int, stop: int = _LARGEST) -> int | None:
        return next(self._valid(start, min(stop, start + _WIDEST_GAP)), None)

    def _valid(self, start: int, stop: int) -> Iterator[int]:
        """Groups and heads leave gaps between the valid values."""
        for value in range(start, stop):
            if value >= self._end:
                return
            if self._trial(value):
                yield value

    def _trial(self, steps: int) -> Trial | None:
        if steps not in self._trials:
            value = self._value(steps)
            circuit = self._prober.run(parameters={self._name: value})
            self._trials[steps] = None
            if circuit and not circuit.failed:
                self._trials[steps] = Trial(value, circuit.params, circuit.macs)
            if self._prober.met_limit and steps > self._start:
                self._end = min(self._end, steps)
        return self._trials[steps]

    def _value(self, steps: int) -> float:
        return steps / self._steps_in_one if self._steps_in_one > 1 else steps

    def _fits(self, steps: int) -> bool:
        trial = self._trial(steps)
        return trial is not None and all(
            getattr(trial, cost) <= most for cost, most in self._budget.items()
        )

    def _shrinks(self, values: tuple[int, int]) -> bool:
        first, second = map(self._trial, values)
        return any(
            getattr(second, cost) < getattr(first, cost) for cost in self._budget
        )

    def _result(self, *values: int | None) -> Fitted:
        best, beyond = (None if each is None else self._trial(each) for each in values)
        return Fitted(self._name, best, beyond, self._value(1))
