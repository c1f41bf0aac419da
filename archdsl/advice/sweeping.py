"""Count a net's parameters at many input sizes, in one pass over its graph.

Each value holds a column of tensors, one for each size. A deep net has few distinct columns, and
a column has few distinct tensors once a stride has divided them, so few layers are asked anything.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from archdsl.advice.probing import Prober
from archdsl.analysis.report import Report
from archdsl.diagnostics import NOWHERE, Fault
from archdsl.evaluate.equations import call_of
from archdsl.graph import Node, Value
from archdsl.layers import Tensor
from archdsl.records import record
from archdsl.symbols import Undecided
from archdsl.wiring import applying
from archdsl.wiring.circuit import Wire, all_instances

Case = list[Tensor]
"""A tensor for each of the net's inputs."""


@record
class _Column:
    """One value in every case, the net's own first. It is None after a layer that has failed."""

    tensors: tuple[Tensor | None, ...]


class _Fit(NamedTuple):
    """What a layer makes of one case."""

    output: Tensor | None = None
    params: int = 0
    weights: object = None


class Sweeper:
    """Cases at which the spec might be wired into another graph are left to a `Prober`."""

    def __init__(self, report: Report) -> None:
        self._report, self.prober = report, Prober(report, stops_at_a_fault=True)
        self._graph = report.flat if _has_fixed_graph(report) else None

    def params(self, cases: Sequence[Case]) -> list[int | None]:
        """The parameter count in each case; None where the net has a fault."""
        found = self._swept(cases)
        return [
            found[number] if number in found else self._probed(case)
            for number, case in enumerate(cases)
        ]

    def _probed(self, case: Case) -> int | None:
        circuit = self.prober.run(case)
        return circuit.params if circuit and not circuit.failed else None

    def _swept(self, cases: Sequence[Case]) -> dict[int, int | None]:
        if self._graph is None or self._report.params is None:
            return {}
        sweep = _Sweep(self._report, [self.prober.inputs, *cases])
        totals = [self._report.params] * len(cases)
        for key, runs in sweep.runs.items():
            own, *others = sweep.fits[key]
            totals = [
                total + runs * (fit.params - own.params)
                for total, fit in zip(totals, others)
            ]
        return {
            number - 1: None if number in sweep.failed else total
            for number, total in enumerate(totals, 1)
            if number not in sweep.rewired
        }


def _has_fixed_graph(report: Report) -> bool:
    """Whether the graph says all that the spec demands of the input's size."""
    return (
        report.complete
        and not report.flat.reads_sizes
        and not any(each.has_claims for each in all_instances([report.circuit]))
        and not any(node.expert for node in report.flat)
    )


class _Sweep:
    """One pass. Case 0 has the inputs that the graph was made for."""

    def __init__(self, report: Report, cases: list[Case]) -> None:
        graph, self._memos = report.flat, report.memos
        self.failed: set[int] = set()
        self.rewired: set[int] = set()
        """The cases at which the graph may not hold."""
        self.fits: dict[object, list[_Fit]] = {}
        """By layer and input columns."""
        self.runs: Counter[object] = Counter()
        self._shares_weights = any(n.tied_to or not n.is_first_run for n in graph)
        self._interned: dict[tuple[Tensor | None, ...], _Column] = {}

        columns: dict[Value, _Column] = dict(
            zip(graph.inputs, map(self._column, zip(*cases)))
        )
        outputs: dict[object, _Column] = {}
        for node in graph:
            inputs = [columns[value] for value in node.inputs]
            key = (id(node.layer), node.input_names, *inputs)
            if key not in outputs:
                fits = self.fits[key] = self._fits(node, inputs, len(cases))
                outputs[key] = self._column(tuple(fit.output for fit in fits))
            self.runs[key] += 1
            columns[node.output] = outputs[key]

        # A block's arguments may come from the features of its input.
        blocks = (each for each in graph.contents() if each and each.kind == "block")
        for column in {columns[x] for block in blocks for _, x in block.inputs}:
            features = [x and x.features for x in column.tensors]
            self.rewired.update(
                number
                for number, count in enumerate(features)
                if count not in (None, features[0])
            )

    def _column(self, tensors: tuple[Tensor | None, ...]) -> _Column:
        return self._interned.setdefault(tensors, _Column(tensors))

    def _fits(self, node: Node, inputs: list[_Column], count: int) -> list[_Fit]:
        rows = list(zip(*(column.tensors for column in inputs))) or [()] * count
        distinct = {row: self._fit(node, row) for row in dict.fromkeys(rows)}
        fits = [distinct[row] for row in rows]
        for number, fit in enumerate(fits):
            if fit.output is None:
                self.failed.add(number)
            elif _form(fit.output) != _form(node.tensor) or (
                self._shares_weights and fit.weights != fits[0].weights
            ):
                self.rewired.add(number)
        return fits

    def _fit(self, node: Node, row: tuple[Tensor | None, ...]) -> _Fit:
        wires = [Wire(x, NOWHERE) for x in row if x is not None]
        if len(wires) < len(row):
            return _Fit()
        call = call_of(type(node.layer), NOWHERE)
        step = applying.step_of(node.layer, call, wires, node.input_names)
        try:
            applying.infer(step, self._memos)
        except (Fault, Undecided):
            return _Fit()
        assert step.cost
        return _Fit(step.output.tensor, step.cost.params, step.cost.weights)


def _form(x: Tensor) -> object:
    """What decides the conversions that follow a tensor."""
    return x.layout, x.dtype, x.batch, len(x.shape)
