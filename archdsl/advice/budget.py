"""The largest value of a parameter that keeps a net within a budget."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from archdsl.advice.probing import Prober
from archdsl.analysis.expectations import Quantity
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError, UsageError
from archdsl.diagnostics.render import Paint, plain
from archdsl.diagnostics.words import listed

_STEPS_IN_ONE = 100
_WIDEST_GAP = 512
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
                f"No value of {self.parameter} is within the budget.",
                "smallest",
            )
        if self.beyond is None:
            return f"{verdict}\nNo larger value is valid."
        return f"{verdict}\nThe {which} valid value is over the budget, {described(self.beyond)}."

    def __repr__(self) -> str:
        return self.text()


def fit(report: Report, name: str, **most: float | str | None) -> Fitted:
    """`most` limits `params`, `macs` or both. They must not shrink as the parameter grows.

    A parameter whose value is a float is varied in hundredths.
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
    return _Search(Prober(report), name, numbers[name], budget).run()


def _count(given: float | str) -> int:
    quantity = Quantity.read(given if isinstance(given, str) else f"{given:.0f}")
    if quantity is None:
        raise UsageError(f"write a budget such as 5000000, 5M or 1.2G, not {given!r}")
    return quantity.value


class _Search:
    def __init__(
        self, prober: Prober, name: str, start: float, budget: Mapping[str, int]
    ) -> None:
        self._prober, self._name, self._budget = prober, name, budget
        self._is_float = isinstance(start, float)
        self._start = max(
            round(start * _STEPS_IN_ONE) if self._is_float else int(start), 1
        )
        self._best: Trial | None = None
        self._beyond: Trial | None = None

    def run(self) -> Fitted:
        low, high = 0, self._start
        while self._try(low, high) == "fits":
            low, high = high, 2 * high
            if high > _LARGEST:
                raise UsageError(
                    f"no value of {self._name} exceeds the budget, so there is no largest"
                )
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if self._try(low, middle) == "over" else (middle, high)
            )
        return Fitted(self._name, self._best, self._beyond)

    def _try(self, low: int, high: int) -> str:
        """Judge the largest valid value in (low, high]. Groups and heads leave gaps between valid ones."""
        for step in range(high, max(low, high - _WIDEST_GAP), -1):
            value = step / _STEPS_IN_ONE if self._is_float else step
            circuit = self._prober.run(parameters={self._name: value})
            if circuit is None:
                return "over"
            if circuit.failed:
                continue
            trial = Trial(value, circuit.params, circuit.macs)
            if self._best and any(
                getattr(trial, each) < getattr(self._best, each)
                for each in self._budget
            ):
                raise UsageError(
                    f"the net gets smaller as {self._name} grows, so a budget does not limit it"
                )
            if any(getattr(trial, each) > most for each, most in self._budget.items()):
                self._beyond = trial
                return "over"
            self._best = trial
            return "fits"
        return "none valid" if high - low <= _WIDEST_GAP else "over"
