"""The largest value of a parameter that keeps a net within a budget."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from archdsl.advice.probing import Prober
from archdsl.analysis.expectations import Quantity
from archdsl.analysis.report import Report
from archdsl.diagnostics import SpecError, UsageError
from archdsl.diagnostics.render import Paint, plain
from archdsl.diagnostics.words import in_bytes, listed
from archdsl.wiring.circuit import Instance

_OF_THE_INPUT = "batch", "length", "size"
_STEPS_IN_ONE = 100
_WIDEST_GAP = 1024
_LOOK_AHEAD = 16
_DOUBLINGS_OVER = 3
_LARGEST = 2**40


class Trial(NamedTuple):
    value: float
    params: int
    macs: int
    memory: int | None = None
    """In bytes, if the budget is of memory."""


class Fitted(NamedTuple):
    parameter: str
    best: Trial | None
    beyond: Trial | None
    """The next valid value, which is over the budget; None if no larger one is valid."""
    step: float = 1
    """The distance between the values that were tried."""
    usage: str = ""
    """What the memory is for."""

    def to_json(self) -> dict[str, Any]:
        return {
            "parameter": self.parameter,
            "best": self.best and _figures(self.best),
            "beyond": self.beyond and _figures(self.beyond),
        }

    def text(self, paint: Paint = plain) -> str:
        def described(trial: Trial) -> str:
            text = f"{self.parameter}={trial.value}: {trial.params:,} parameters, {trial.macs:,} MACs"
            return (
                text
                if trial.memory is None
                else f"{text}, {in_bytes(trial.memory)} {self.usage}"
            )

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


def _figures(trial: Trial) -> dict[str, float]:
    return {name: value for name, value in trial._asdict().items() if value is not None}


class Usage(NamedTuple):
    """How a net is run within a budget of memory. Without an optimizer that is in inference."""

    batch: int = 1
    dtype: str = "float32"
    optimizer: str | None = None

    def memory(self, report: Report) -> int:
        weights, activations, training = report.memory(
            self.batch, self.dtype, self.optimizer or "sgd"
        )
        if self.optimizer:
            return training
        cache = report.cache(self.batch, self.dtype)
        return weights + activations + (cache.at_length if cache else 0)

    def __str__(self) -> str:
        return (
            f"in training with {self.optimizer}" if self.optimizer else "in inference"
        )


def fit(
    report: Report, name: str, usage: Usage | None = None, **most: float | str | None
) -> Fitted:
    """The largest value of one setting that stays within a budget.

    `most` limits any of `params`, `macs` and `memory`. `name` is a parameter, `batch`, `length` or
    `size`.

    A parameter whose value is a float is varied in hundredths. Raises `UsageError` if the net
    shrinks as the parameter grows, since bisection would then miss values.
    """
    budget = {
        what: (_bytes if what == "memory" else _count)(given)
        for what, given in most.items()
        if given is not None
    }
    if not budget:
        raise UsageError("give a budget of params, macs or memory, such as 5M")
    if report.circuit is None:
        raise SpecError(report.errors)
    numbers = report.circuit.numeric_arguments
    if name not in (*numbers, *_OF_THE_INPUT):
        raise UsageError(
            f"{report.name} has no numeric parameter {name!r}; there is {listed(numbers) or 'none'}. "
            f"You can also vary the {listed(_OF_THE_INPUT, 'or')}"
        )
    own, usage = report.sound_circuit(), usage or Usage()
    prober = Prober(report, stops_at_a_fault=True)
    x = prober.inputs[0]
    if name not in numbers and name != "batch" and not x.rank:
        raise UsageError(
            f"the input of {report.name} has no {name}, since it is {x.describe()}"
        )

    def trial(value: Any) -> Trial | None:
        circuit: Instance | None = own
        if name in numbers:
            circuit = prober.run(parameters={name: value})
        elif value < 1:
            return None
        elif name != "batch":
            axes = range(x.rank) if name == "size" else [0]
            circuit = prober.run(prober.resized(dict.fromkeys(axes, value)))
        if not circuit or circuit.failed:
            return None
        run = (
            usage._replace(batch=value)
            if name == "batch" and name not in numbers
            else usage
        )
        memory = None
        if "memory" in budget:
            memory = run.memory(
                report if circuit is own else Report("", circuit=circuit)
            )
        return Trial(value, circuit.params, circuit.macs, memory)

    start = numbers.get(
        name, usage.batch if name == "batch" or not x.rank else x.spatial[0]
    )
    return (
        _Bisection(trial, prober, name, start, budget).run()._replace(usage=str(usage))
    )


def _bytes(given: float | str) -> int:
    """Memory is sold in powers of 1,024: a card of 24 GB has 24 GiB."""
    written = re.fullmatch(
        r"(\d{1,30}(?:\.\d{1,12})?) ?(?:([KMGT])I?)?B?", str(given).upper()
    )
    if not written:
        raise UsageError(
            f"write an amount of memory such as 24G or 512M, not {given!r}"
        )
    return int(float(written[1]) * 1024 ** " KMGT".index(written[2] or " "))


def _count(given: float | str) -> int:
    quantity = Quantity.read(given if isinstance(given, str) else f"{given:.0f}")
    if quantity is None:
        raise UsageError(f"write a budget such as 5000000, 5M or 1.2G, not {given!r}")
    return quantity.value


class _Bisection:
    """Doubles the value until the net is well over the budget, then bisects. Values are counted in steps."""

    def __init__(
        self,
        trial: Callable[[Any], Trial | None],
        prober: Prober,
        name: str,
        start: float,
        budget: Mapping[str, int],
    ) -> None:
        self._measure = trial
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
        # Costs are mostly near linear. Every other step halves the range, in case they are not.
        for interpolates in cycle([True, False]):
            if high - low <= 1:
                break
            middle = (interpolates and self._crossing(low, high)) or (low + high) // 2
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

    def _crossing(self, low: int, high: int) -> int | None:
        """Where a straight line through two trials meets the budget, strictly between them."""
        under, over = self._trials[low], self._trials.get(high)
        if over is None or self._fits(high):
            return None
        steps = min(
            (high - low) * (most - start) // (end - start)
            for cost, most in self._budget.items()
            for start, end in [(getattr(under, cost), getattr(over, cost))]
            if end > most
        )
        return low + max(int(steps), 1)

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
            self._trials[steps] = self._measure(self._value(steps))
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
