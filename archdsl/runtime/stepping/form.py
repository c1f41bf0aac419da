"""The stepwise form of a causal model, which takes a sequence piece by piece."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.analysis.causality import Leak, Timeline
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import counted, listed
from archdsl.graph import Graph, Node, Value
from archdsl.layers.axis_maps import Cut
from archdsl.runtime import examples
from archdsl.runtime.building import Origin, origin_of, require_values
from archdsl.runtime.stepping.schedule import Schedule
from archdsl.runtime.tuning import rewrites
from archdsl.runtime.tuning.cpu import selection
from archdsl.runtime.tuning.optimized import TOLERANCE, Optimized
from archdsl.runtime.tuning.program import program_of


def stepwise(
    model: nn.Module, length: int, inputs: Mapping[str, Tensor] | None = None
) -> "Stepwise":
    """A function from the next positions of a batch of sequences to the model's outputs for them.

    It keeps what later positions need, and takes up to `length` in all. `inputs` are those that are known
    from the start, such as an encoder's. The model must be causal in the others.
    """
    return Stepwise(model, length, inputs or {})


def loaded_model(model: nn.Module) -> tuple[nn.Module, Origin]:
    """The model that `load` built, and its origin. An optimised model has a copy of its own."""
    plain = vars(model).get("plain") if isinstance(model, Optimized) else model
    origin = origin_of(plain) if isinstance(plain, nn.Module) else None
    if plain is None or origin is None:
        raise UsageError(
            "this needs a model from archdsl.load; archdsl.from_module gives the spec of your own"
        )
    return plain, origin


def open_inputs(graph: Graph, given: Mapping[str, Tensor]) -> list[Value]:
    """The inputs that are not given."""
    names = [x.name for x in graph.inputs]
    if unknown := given.keys() - set(names):
        raise UsageError(f"the model has no input {min(unknown)}, but {listed(names)}")
    sequences = [x for x in graph.inputs if x.name not in given]
    if not sequences:
        raise UsageError(
            "`inputs` has all of the model's inputs; leave out the sequence"
        )
    for x in sequences:
        if not x.tensor.rank:
            raise UsageError(
                f"the input {x.name} has no positions, so give it in `inputs`"
            )
    return sequences


class Stepwise:
    """Runs a causal model on a few new positions at a time.

    It shares the model's weights, runs in evaluation mode, and serves one batch of sequences.
    """

    def __init__(
        self,
        model: nn.Module,
        length: int,
        given: Mapping[str, Tensor],
        last_only: bool = False,
    ) -> None:
        if type(length) is not int or length < 1:
            raise UsageError(
                f"length must be a whole number of 1 or more, not {length!r}"
            )
        plain, origin = loaded_model(model)
        require_values(plain, origin.graph)
        shared = {id(x): x for x in (*plain.parameters(), *plain.buffers())}
        self._model = copy.deepcopy(plain, shared).eval()
        open_inputs(origin.graph, given)
        # An axis of one position could not be told from one that broadcasts.
        program = program_of(self._model, _origin_for(origin, max(length, 2), given))
        rewrites.drop_dropout(program)
        self._graph, self._length, self._last_only = program.graph, length, last_only
        self._sequences = open_inputs(self._graph, given)
        self._given = {x: given[x.name] for x in self._graph.inputs if x.name in given}
        try:
            self._timeline = Timeline(self._graph, self._sequences)
        except Leak as leak:
            raise UsageError("; ".join(filter(None, [str(leak), leak.help]))) from None
        device, self._dtype = examples.placement(self._model)
        with torch.no_grad():
            selection.quicken_rows(self._model)
            like = torch.empty(0, device=device, dtype=self._dtype)
            self._schedule = Schedule(program, self._timeline, length, like, last_only)
        self._batch: int | None = None
        self._is_spoilt = False

    @property
    def position(self) -> int:
        """How many positions it has taken."""
        return self._schedule.clock.stop

    @torch.no_grad()
    def __call__(self, *pieces: Tensor) -> Any:
        """The outputs for new positions.

        Pass one piece for each input that is not in `inputs`, in their order.
        """
        dims = [self._timeline.rows[x] + 1 for x in self._sequences]
        if self._is_spoilt:
            raise UsageError("an earlier step failed halfway; make a new stepwise form")
        count, self._is_spoilt = self._count(pieces, dims), True
        if not self.position:
            given = self._given | dict(zip(self._sequences, pieces))
            outputs = self._schedule.run(given, count)
            if count < self._length and self._may_depend_on_length():
                self._compare(outputs, [given[x] for x in self._graph.inputs])
        else:
            singles = zip(*(x.split(1, dim) for x, dim in zip(pieces, dims)))
            runs = [
                self._schedule.run(dict(zip(self._sequences, x)), 1) for x in singles
            ]
            outputs = {name: self._joined(name, runs) for name in runs[0]}
        self._is_spoilt = False
        return outputs.get("", outputs)

    def _count(self, pieces: tuple[Tensor, ...], dims: list[int]) -> int:
        if len(pieces) != len(self._sequences):
            names = listed(x.name for x in self._sequences)
            raise TypeError(f"a step takes a piece of each of these inputs: {names}")
        self._batch = self._batch if self.position else len(pieces[0])
        count = (*pieces[0].shape[dims[0] :], 0)[0]
        for x, piece, dim in zip(self._sequences, pieces, dims):
            wanted: list[object] = [self._batch, *x.shape]
            wanted[dim] = count or "positions"
            if list(piece.shape) != wanted:
                axes = ", ".join(map(str, wanted))
                raise UsageError(
                    f"{x.name} has the shape {list(piece.shape)}, not [{axes}]"
                )
        least = 1 - min(stream.lead for stream in self._timeline.streams.values())
        if self.position + count < least:
            raise UsageError(
                f"this net needs {counted(least, 'position')} to start from"
            )
        if self.position + count > self._length:
            raise UsageError(
                f"this stepwise form was made for {counted(self._length, 'position')}"
            )
        return count

    def _joined(self, name: str, runs: list[dict[str, Tensor]]) -> Tensor:
        rows = self._timeline.rows.get(self._graph.outputs[name])
        if rows is None or not runs[1:]:
            return runs[-1][name]
        return torch.cat([each[name] for each in runs], rows + 1)

    def _may_depend_on_length(self) -> bool:
        def may(node: Node) -> bool:
            is_cut = any(isinstance(x.use, Cut) for x in self._timeline.arrivals(node))
            return (
                is_cut
                or node.kind == "Reshape"
                or "longrope" in vars(node.layer).values()
            )

        return self._graph.reads_sizes or any(map(may, self._graph))

    def _compare(self, outputs: dict[str, Tensor], inputs: list[Tensor]) -> None:
        # A net of one fixed length has nothing to compare with.
        with suppress(RuntimeError, AssertionError):
            expected = examples.results(self._model(*inputs))
            for (name, found), y in zip(outputs.items(), expected):
                rows = self._timeline.rows.get(self._graph.outputs[name])
                if rows is not None and self._last_only:
                    y = y.narrow(rows + 1, -1, 1)
                if examples.relative_error(found, y) > 10 * TOLERANCE[self._dtype]:
                    raise UsageError(
                        f"the net gives other results for its first {self.position} positions once there "
                        f"are {self._length}, so they cannot be kept"
                    )


def _origin_for(origin: Origin, length: int, given: Mapping[str, Tensor]) -> Origin:
    """A net of one fixed length keeps its own graph, and runs on the start of that."""
    tensors = {
        x.name: x.tensor._replace(shape=tuple(given[x.name].shape[1:]))
        if x.name in given
        else x.tensor.resized(spatial=(length, *x.tensor.spatial[1:]))
        for x in origin.graph.inputs
    }
    try:
        return origin.for_inputs(tensors)
    except UsageError:
        if all(
            x.tensor == tensors[x.name]
            if x.name in given
            else x.tensor.spatial[0] >= length
            for x in origin.graph.inputs
        ):
            return origin
        raise
