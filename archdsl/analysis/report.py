"""Everything that checking finds out about one net."""

from collections.abc import Callable
from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from archdsl import limits
from archdsl.analysis.expectations import Outcome
from archdsl.analysis.flattening import Places, Unchecked, flatten
from archdsl.analysis.formats import Format
from archdsl.analysis.lints import warnings_for
from archdsl.analysis.locate import Target
from archdsl.analysis.memory import Load, Memory, estimate
from archdsl.analysis.outline import equation_text, is_conversion, origin
from archdsl.analysis.overrides import Overrides
from archdsl.analysis.receptive import ALL, UNKNOWN, receptive_fields
from archdsl.analysis.size_trace import size_trace
from archdsl.analysis.table import pasted, table
from archdsl.diagnostics import Diagnostic, SpecError, distinct
from archdsl.evaluate import plan
from archdsl.graph import Graph, Node
from archdsl.layers import Shape
from archdsl.memo import Memos
from archdsl.records import record
from archdsl.wiring.circuit import Instance

if TYPE_CHECKING:
    import networkx as nx

    from archdsl.analysis.caching import Cache

_NODE_DATA = ("kind", "shape", "params", "macs", "layer")


@record
class Report:
    """The result of checking a net. Shapes have no batch axis; MACs are for one sample.

    `params` and `macs` are None if a fault has left some sizes unknown.
    """

    name: str
    faults: list[Diagnostic] = field(default_factory=list)
    """The errors, perhaps still without their fixes."""
    circuit: Instance | None = None
    """None if the spec could not be read as far as the net."""
    target: Target | None = None
    overrides: Overrides = field(default_factory=Overrides)
    given_input: plan.Part | None = None
    overridden: tuple[str, ...] = ()
    """The names of the overridden parameters, and `input` if that is."""
    expectations: list[Outcome] = field(default_factory=list)
    memos: Memos = field(default_factory=Memos)
    """The caches of its check, which the search for fixes reuses."""
    find_fixes: Callable[[], None] | None = None
    as_html: "Callable[[Report], str] | None" = None
    """How Jupyter shows it. That takes a picture, which is a later stage's work."""

    @cached_property
    def errors(self) -> list[Diagnostic]:
        """The errors with their fixes. Finding those is slow, so it waits until this is read."""
        if self.find_fixes:
            self.find_fixes()
        return self.faults

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """The errors and the warnings. Warnings are looked for only when this is first read."""
        if self.circuit is None:
            return self.errors
        graph = self.flat if self.complete else None
        return distinct([*self.errors, *warnings_for(self.circuit.defined, graph)])

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def complete(self) -> bool:
        """Whether every size is known, as it is when the only error is an `expect`."""
        return self.circuit is not None and not self.circuit.failed

    @cached_property
    @limits.deep
    def params(self) -> int | None:
        return self.circuit.params if self.circuit and self.complete else None

    @cached_property
    @limits.deep
    def active_params(self) -> int | None:
        """The parameters that one position uses: all but those of the experts that it does not go to."""
        if self.circuit is None or self.params is None:
            return None
        return self.params - self.circuit.idle_params

    @cached_property
    @limits.deep
    def macs(self) -> int | None:
        return self.circuit.macs if self.circuit and self.complete else None

    @property
    def inputs(self) -> list[Shape]:
        return (
            [wire.tensor.shape for wire in self.circuit.inputs] if self.circuit else []
        )

    @property
    def outputs(self) -> list[Shape]:
        return (
            [wire.tensor.shape for wire in self.circuit.outputs.values()]
            if self.circuit and self.complete
            else []
        )

    @cached_property
    @limits.deep
    def _flattened(self) -> tuple[Graph, Places]:
        return flatten(self.circuit) if self.circuit else (Graph(), {})

    @property
    def flat(self) -> Graph:
        return self._flattened[0]

    @property
    def places(self) -> Places:
        return self._flattened[1]

    @cached_property
    def layers(self) -> list[Node]:
        """Each run of a layer, and each operation of an equation."""
        return [
            node
            for node in self.flat
            if not (isinstance(node.layer, Unchecked) or is_conversion(node))
        ]

    @cached_property
    def graph(self) -> "nx.DiGraph[str]":
        """The layers by name, each with its `kind`, `shape`, `params`, `macs` and `layer`."""
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph()
        for node in self.layers:
            graph.add_node(
                node.name, **{each: getattr(node, each) for each in _NODE_DATA}
            )
            graph.add_edges_from(
                (source.name, node.name, {"shape": source.shape})
                for source in map(origin, node.inputs)
                if source.name in graph
            )
        return graph

    @cached_property
    def sizes(self) -> list[int]:
        """The first spatial axis each time it changes: `[227, 55, 27, 13, 6]`."""
        return size_trace(next(iter(self.flat.outputs.values()), None))

    def sound_circuit(self) -> Instance:
        """Raises `SpecError` unless the net is free of errors."""
        if self.circuit is None or not self.ok:
            raise SpecError(self.errors)
        return self.circuit

    def memory(
        self, batch: int, dtype: str = "float32", optimizer: str = "adam"
    ) -> Memory:
        """An estimate in bytes: `weights`, `activations` in inference, and a step of `training`."""
        if not self.complete:
            raise SpecError(self.errors)
        return estimate(self.flat, Load(batch, dtype, optimizer).checked())

    def cache(self, batch: int = 1, dtype: str = "float32") -> "Cache | None":
        """The bytes that a causal net keeps to generate: `per_token` of a sequence, and `at_length`."""
        found, size = self._cache_in_values, Load(batch, dtype).checked().float_bytes
        return found and found._replace(
            per_token=size * found.per_token, at_length=batch * size * found.at_length
        )

    @cached_property
    def _cache_in_values(self) -> "Cache | None":
        from archdsl.analysis.caching import cache_of

        return cache_of(self.flat)

    def to_json(self, batch: int | Load | None = None) -> dict[str, Any]:
        layers, extra = [_layer_json(node) for node in self.layers], {}
        if batch and self.complete:
            load = batch if isinstance(batch, Load) else Load(batch)
            cache = self.cache(*load[:2])
            extra["memory"] = {
                **load._asdict(),
                **self.memory(*load)._asdict(),
                "cache": cache and cache._asdict(),
            }
            fields = receptive_fields(self.flat)
            for layer, node in zip(layers, self.layers):
                field = fields.get(node.output, UNKNOWN)
                layer["receptive_field"] = None if field == ALL else field
        return {
            "name": self.name,
            "ok": self.ok,
            "inputs": [source.json_shape for source in self.flat.inputs],
            "outputs": [list(shape) for shape in self.outputs],
            "params": self.params,
            "active_params": self.active_params,
            "buffers": self.flat.buffers if self.complete else None,
            "macs": self.macs,
            "sizes": self.sizes,
            "expect": [
                {"text": outcome.text, "status": outcome.status}
                for outcome in self.expectations
            ],
            "layers": layers,
            **extra,
        }

    def written(self, format: Format) -> str:
        """The report's table as Markdown, CSV or LaTeX."""
        self.sound_circuit()
        return pasted(self, format)

    def __str__(self) -> str:
        return "\n\n".join(
            [*([table(self)] if self.complete else []), *map(str, self.diagnostics)]
        )

    def _repr_html_(self) -> str | None:
        return self.as_html(self) if self.as_html else None

    def __repr__(self) -> str:
        state = (
            f"{self.params:,} parameters" if self.ok else f"{len(self.faults)} errors"
        )
        return f"<Report {self.name}: {state}>"


def _layer_json(node: Node) -> dict[str, Any]:
    found = node.to_json() | {"inputs": [origin(each).name for each in node.inputs]}
    if node.equation:
        found["equation"] = equation_text(node.equation.span.text)
    return found
