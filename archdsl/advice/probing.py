"""Run one net again and again with other inputs or parameters, as cheaply as can be."""

from typing import Any

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.plan import Argument
from archdsl.layers import Tensor
from archdsl.memo import Memo
from archdsl.records import record
from archdsl.symbols import opaque
from archdsl.wiring.builder import Builder
from archdsl.wiring.circuit import Instance, Nest, Use, Wire, all_steps
from archdsl.wiring.wirer import Wirer


@record
class _Rounds(Nest):
    """One round of a repeat, which stands for `times` equal ones."""

    times: int

    @property
    def params(self) -> int:
        return self.times * super().params

    @property
    def macs(self) -> int:
        return self.times * super().macs


class _TotallingBuilder(Builder):
    """A probe needs only totals, so a repeat ends at the first round that gets what the last one did."""

    def series(self, part: plan.Series, x: Wire) -> Wire:
        if not isinstance(part, plan.Repeat) or part.uses_labels:
            return super().series(part, x)
        evaluator, last = self.wirer.evaluator, None
        evaluator.spend(part.count, part.span)
        for left in range(part.count, 0, -1):
            size, spent = self.size, evaluator.steps
            with self.collecting() as steps:
                y = self.place(part.part, x)
            times = left if not self.failed and x.tensor == last else 1
            self.steps.append(_Rounds(part.span, [x], y, steps, times))
            evaluator.spend((times - 1) * (evaluator.steps - spent), part.span)
            self.grow((times - 1) * (self.size - size), part.span)
            last, x = x.tensor, y
            if self.failed or times == left:
                break
        return x


class _TotallingWirer(Wirer):
    builder = _TotallingBuilder
    # Checks need every layer, so they must not be handed these instances.
    earlier = Memo(2_000)


def _has_problem(instance: Instance, seen: set[Instance]) -> bool:
    seen.add(instance)
    return any(
        step.problem
        or (
            isinstance(step, Use)
            and step.instance not in seen
            and _has_problem(step.instance, seen)
        )
        for step in all_steps(instance.steps)
    )


class Prober:
    """Blocks that get the same sizes as in an earlier run are not opened again."""

    def __init__(self, report: Report) -> None:
        assert report.circuit is not None
        self._report, self._circuit = report, report.circuit
        self._wirer = _TotallingWirer(Evaluator())
        self.inputs = [wire.tensor for wire in report.circuit.inputs]
        self.met_limit = False
        """Whether the last run ended at one of archdsl's limits."""

    @limits.deep
    def run(
        self,
        inputs: list[Tensor] | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> Instance | None:
        """The net's circuit, with or without faults; None if a fault leaves it without one."""
        net, evaluator = self._circuit.defined, self._wirer.evaluator
        span = net.node.name.span
        kept = {
            name: value
            for name, value in self._circuit.arguments.items()
            if name in self._report.overridden
        }
        arguments = {
            name: Argument(value, span)
            for name, value in (kept | (parameters or {})).items()
        }
        given = self._report.given_input if inputs is None else self._input_part(inputs)
        evaluator.steps, self.met_limit = 0, False
        try:
            return self._wirer.net(net, evaluator.bind(net, arguments, span), given)
        except Fault as fault:
            self.met_limit = fault.diagnostic.code == "limit"
        except RecursionError:
            self.met_limit = True
        return None

    @limits.deep
    def fails_at_any_size(self) -> bool:
        """Whether a fault remains when the first input's spatial sizes are left unknown."""
        unknown = {axis: opaque() for axis in range(self.inputs[0].rank)}
        circuit = self.run(self.resized(unknown))
        return circuit is None or _has_problem(circuit, set())

    def _input_part(self, inputs: list[Tensor]) -> plan.Part:
        wires = self._circuit.inputs
        claims = [
            plan.Claim(wire.span, x.shape, x.layout) for wire, x in zip(wires, inputs)
        ]
        if len(claims) == 1:
            return claims[0]
        named = (
            (plan.Label(wire.name or "", wire.span), claim)
            for wire, claim in zip(wires, claims)
        )
        return plan.Inputs(wires[0].span, tuple(named))

    def resized(self, sizes: dict[int, int], of: Tensor | None = None) -> list[Tensor]:
        """The inputs with new sizes on some axes. Those of one size, as ids and a mask, change together."""
        old = (of or self.inputs[0]).spatial
        new = [sizes.get(axis, size) for axis, size in enumerate(old)]
        return [x.resized(spatial=new) if x.spatial == old else x for x in self.inputs]
