"""Run one net again and again with other inputs or parameters, as cheaply as can be."""

from typing import Any

from archdsl import limits
from archdsl.analysis.report import Report
from archdsl.diagnostics import Fault
from archdsl.evaluate import plan
from archdsl.evaluate.evaluator import Evaluator
from archdsl.evaluate.plan import Argument, Arguments
from archdsl.layers import Tensor
from archdsl.symbols import Undecided, opaque
from archdsl.wiring.builder import Builder
from archdsl.wiring.circuit import Instance, Step, Wire, all_instances, all_steps
from archdsl.wiring.wirer import Wirer


class _FoundFault(Exception):
    pass


class _HastyBuilder(Builder):
    def fail(self, error: Fault | Undecided, step: Step) -> Wire:
        super().fail(error, step)
        raise _FoundFault


class _HastyWirer(Wirer):
    builder = _HastyBuilder


class Prober:
    """Wires a checked net with other values. Blocks whose sizes do not change are reused."""

    def __init__(self, report: Report, stops_at_a_fault: bool = False) -> None:
        """With `stops_at_a_fault`, a run that finds one gives no circuit, and looks for no other."""
        assert report.circuit is not None
        self._report, self._circuit = report, report.circuit
        wirer = _HastyWirer if stops_at_a_fault else Wirer
        self._wirer = wirer(Evaluator(), report.memos)
        self.inputs = [wire.tensor for wire in report.circuit.inputs]
        self.met_limit = False
        """Whether the last run ended at one of archdsl's limits."""

    def run(
        self,
        inputs: list[Tensor] | plan.Part | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> Instance | None:
        """The net's circuit, with or without faults; None if a fault leaves it without one."""
        span = self._circuit.defined.node.name.span
        kept = {
            name: value
            for name, value in self._circuit.arguments.items()
            if name in self._report.overridden
        }
        arguments = {
            name: Argument(value, span)
            for name, value in (kept | (parameters or {})).items()
        }
        given = (
            self._input_part(inputs)
            if isinstance(inputs, list)
            else inputs or self._report.given_input
        )
        self.met_limit = False
        try:
            return self._wired(arguments, given)
        except Fault as fault:
            self.met_limit = fault.diagnostic.code == "limit"
        except _FoundFault:
            pass
        except RecursionError:
            self.met_limit = True
        return None

    @limits.deep
    def _wired(self, arguments: Arguments, given: plan.Part | None) -> Instance:
        net, evaluator = self._circuit.defined, self._wirer.evaluator
        evaluator.steps = 0
        return self._wirer.net(
            net, evaluator.bind(net, arguments, net.node.name.span), given
        )

    def fails_at_any_size(self) -> bool:
        """Whether a fault remains when the first input's spatial sizes are left unknown."""
        unknown = {axis: opaque() for axis in range(self.inputs[0].rank)}
        circuit = self.run(self.resized(unknown))
        return circuit is None or any(
            step.problem
            for each in all_instances([circuit])
            for step in all_steps(each.steps)
        )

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
