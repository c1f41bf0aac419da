"""The instructions of one call of a stepwise form, in order."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from archdsl.analysis.causality import Timeline
from archdsl.graph import Node, Value
from archdsl.layers.attention import Attention
from archdsl.layers.axis_maps import Last
from archdsl.runtime.stepping.state import Clock, Function, History
from archdsl.runtime.stepping.steps import StepMaker
from archdsl.runtime.tuning.program import Program


class Instruction(NamedTuple):
    function: Function
    inputs: list[Hashable]
    output: Hashable
    is_repeated: bool
    """Whether later calls run it too."""


class Schedule:
    """The instructions that compute one step, in running order.

    With `last_only`, each output has only its last position, and nothing else is computed for it.
    """

    def __init__(
        self,
        program: Program,
        timeline: Timeline,
        length: int,
        like: Tensor,
        last_only: bool,
    ) -> None:
        self.clock, self._timeline = Clock(), timeline
        self._instructions: dict[Hashable, Instruction] = {}
        graph, modules = program
        maker = StepMaker(timeline, self.clock, length, like)
        steps = {node: maker.step(node, modules[node]) for node in graph}
        ending: set[Node] = set()
        for node in reversed(graph.nodes) if last_only else ():
            if (
                steps[node].is_plain
                and self._needs_only_its_rows(node)
                and ending.issuperset(graph.users(node.output))
            ):
                ending.add(node)
        for node in graph:
            inputs = [
                self._last(x, ending) if node in ending else self._operand(node, at)
                for at, x in enumerate(node.inputs)
            ]
            is_repeated = (
                node.output in timeline.streams or node.output in timeline.latest
            )
            self._add(
                Instruction(steps[node].function, inputs, node.output, is_repeated)
            )
        self._outputs = {
            name: self._last(y, ending) if last_only else y
            for name, y in graph.outputs.items()
        }
        every = list(self._instructions.values())
        later = [each for each in every if each.is_repeated]
        read = {*self._outputs.values(), *(x for each in later for x in each.inputs)}
        self._lasting = read - {each.output for each in later} - timeline.streams.keys()
        self._first, self._later = self._with_ends(every), self._with_ends(later)
        self._kept: dict[Hashable, Tensor] = {}

    def run(self, inputs: Mapping[Value, Tensor], count: int) -> dict[str, Tensor]:
        clock, values = self.clock, dict(self._kept)
        values.update(inputs.items())
        clock.start, clock.stop = clock.stop, clock.stop + count
        for (function, given, output, _), ended in (
            self._later if clock.start else self._first
        ):
            values[output] = function(*[values[x] for x in given])
            for x in ended:
                del values[x]
        if not clock.start:
            self._kept = {x: values[x] for x in self._lasting}
        # A copy, since an output may be a view of what is kept.
        return {name: values[y].clone() for name, y in self._outputs.items()}

    def _with_ends(
        self, instructions: Iterable[Instruction]
    ) -> list[tuple[Instruction, set[Hashable]]]:
        """Each instruction, with the values that nothing after it needs."""
        needed, result = {*self._lasting, *self._outputs.values()}, []
        for each in reversed(list(instructions)):
            result.append((each, set(each.inputs) - needed))
            needed.update(each.inputs)
        return result[::-1]

    def _add(self, instruction: Instruction) -> Hashable:
        return self._instructions.setdefault(instruction.output, instruction).output

    def _needs_only_its_rows(self, node: Node) -> bool:
        timeline = self._timeline
        return (
            timeline.rows.get(node.output, -1) >= 0
            and not timeline.streams[node.output].axes[1:]
            and node not in timeline.keys
            and all(timeline.rows.get(x, 0) >= 0 for x in node.inputs)
            and all(
                timeline.fixed_axes(node, at) == (None, None)
                for at in range(len(node.inputs))
            )
        )

    def _last(self, x: Value, ending: set[Node]) -> Hashable:
        if x.producer in ending or x not in self._timeline.rows:
            return x
        last = partial(
            Tensor.narrow, dim=self._timeline.rows[x] + 1, start=-1, length=1
        )
        return self._add(Instruction(last, [x], (x, Last), True))

    def _operand(self, node: Node, at: int) -> Hashable:
        """A node's input, with the rows of this call and the keys so far."""
        timeline, x = self._timeline, node.inputs[at]
        found: Hashable = x
        if node.output not in timeline.streams:
            return x
        if timeline.gives_keys(node, at) and not _caches_itself(node, at):
            history = History(timeline.rows[x] + 1)
            found = self._add(Instruction(history, [x], (x, History), True))
        lead = timeline.streams[node.output].lead
        for axis, cut in zip(timeline.fixed_axes(node, at), (self._rows, self._keys)):
            if axis is not None and not (
                cut == self._keys and _caches_itself(node, at)
            ):
                function = partial(cut, axis + x.tensor.is_batched, lead)
                key = found, cut, axis, lead
                found = self._add(Instruction(function, [found], key, True))
        return found

    def _rows(self, dim: int, lead: int, x: Tensor) -> Tensor:
        return x.narrow(dim, *self.clock.rows(lead))

    def _keys(self, dim: int, lead: int, x: Tensor) -> Tensor:
        return x.narrow(dim, 0, self.clock.stop + lead)


def _caches_itself(node: Node, at: int) -> bool:
    """An `Attention` keeps the projections of a context, and not the context."""
    names = ("x", *node.input_names)
    return isinstance(node.layer, Attention) and names[at] == "context"
