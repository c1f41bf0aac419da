"""Say from which tensor a spec reads each size that the model has computed with."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from archdsl.graph import Node, Region, Value
from archdsl.layers.arguments import per_axis
from archdsl.layers.resize import Up
from archdsl.runtime.tracing import Trace
from archdsl.runtime.tracing.editing import rewrite, shared_region
from archdsl.runtime.tracing.sizes import Dim, numbers_in, symbolic
from archdsl.symbols import same, variables_of

Place = tuple[Value, int]
"""A tensor and one of its axes."""


class Measurements:
    """A size that no tensor has any more is computed from those that it came from."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph = trace, trace.graph
        self._holders: dict[Any, list[Place]] = defaultdict(list)
        self._places: dict[Node, dict[Any, Place]] = {}
        for value in self._graph.inputs:
            self._note(value)
        for node in self._graph:
            self._resize_like(node)
            forms = tuple(
                each.expression for each in numbers_in(trace.arguments.get(node))
            )
            if dims := list(self._held(forms)):
                self._places[node] = {
                    dim.key: self._nearest(node, self._holders[dim.key]) for dim in dims
                }
            self._note(node.output)

    def _note(self, value: Value) -> None:
        for axis, size in enumerate(symbolic(self._trace.dims[value])):
            if isinstance(size, Dim):
                self._holders[size.key].append((value, axis))

    def _held(self, form: Any) -> Iterator[Dim]:
        """The sizes that give an expression, each of which some tensor has."""
        for dim in variables_of(form):
            assert isinstance(dim, Dim)
            yield from [dim] if self._holders[dim.key] else self._held(dim.form)

    def place(self, node: Node, dim: Dim) -> Place | None:
        return self._places.get(node, {}).get(dim.key)

    def values_for(self, node: Node) -> list[Value]:
        values = {value for value, _ in self._places.get(node, {}).values()}
        return sorted(values, key=lambda value: value.name)

    def _nearest(self, node: Node, places: list[Place]) -> Place:
        """Best is what enters the innermost module, since a tensor that leaves a module undoes its block."""
        around: list[Region | None] = [*node.regions(), None]

        def merit(place: Place) -> tuple[bool, int, bool]:
            value = place[0]
            users, source = self._graph.users(value), value.producer
            is_exposed = source is None or shared_region([source, *users]) in around
            level = min(
                around.index(shared_region([node, n])) for n in [*users, source] if n
            )
            enters = (
                source is None or around.index(shared_region([node, source])) > level
            )
            return is_exposed, -level, enters

        return max(places[:8] + places[::-1][:64], key=merit)

    def _resize_like(self, node: Node) -> None:
        arguments = self._trace.arguments.get(node, {})
        if (
            node.kind != "Up"
            or node in self._trace.each
            or not numbers_in(arguments.get("size"))
        ):
            return
        sizes = symbolic(per_axis(arguments["size"], len(node.shape) - 1))
        if places := list(self._maps_of(sizes)):
            options = {name: arguments[name] for name in ("mode", "align_corners")}
            like = self._nearest(node, places)[0]
            rewrite(self._trace, node, Up, node.inputs, {"like": like}, **options)

    def _maps_of(self, sizes: tuple[Any, ...]) -> Iterator[Place]:
        for value, axis in self._holders[getattr(sizes[0], "key", None)]:
            if value.tensor.is_map and same(
                symbolic(self._trace.dims[value][1:]), sizes
            ):
                yield value, axis
