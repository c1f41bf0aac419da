"""Take weights from a live module with other names, and prove the match by its outputs."""

import copy
import inspect
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph
from archdsl.layers.experts import MoE
from archdsl.runtime import examples
from archdsl.runtime.tracing import BATCH
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.matching import Attempt, Matcher
from archdsl.runtime.weights.offers import OfferTracer
from archdsl.runtime.weights.patterns import is_named

_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}
_POSITIONS_PER_EXPERT = 32
_CANNOT_RUN = (
    RuntimeError,
    TypeError,
    ValueError,
    AssertionError,
    LookupError,
    AttributeError,
)


class Match(NamedTuple):
    """The tensors that running a source found, and whether the outputs prove them right."""

    tensors: dict[str, Tensor]
    """By the model's names; what found no place there is under the source's."""
    error: float
    proven: bool


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _tolerance(source: nn.Module) -> float:
    return _TOLERANCE.get(examples.placement(source)[1], 1e-4)


def is_close(error: float, source: nn.Module) -> bool:
    return error <= _tolerance(source)


def _batch(graph: Graph) -> int:
    """Large enough for a mixture to use all its experts, unless its gate is very uneven."""
    needs = (
        math.ceil(
            _POSITIONS_PER_EXPERT
            * node.layer.experts
            / (node.layer.top_k * node.x.positions)
        )
        for node in graph
        if isinstance(node.layer, MoE)
    )
    return max([BATCH, *needs])


def _call(source: nn.Module, graph: Graph, *inputs: Tensor) -> Any:
    """Run the source. Inputs go by name where it has their names, and else in order."""
    given = {each.name: x for each, x in zip(graph.inputs, inputs)}
    parameters = [
        name
        for name, each in inspect.signature(source.forward).parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    named = {name: given.pop(name) for name in parameters if name in given}
    free = [name for name in parameters if name not in named]
    if len(inputs) == 1 or not named or len(free) < len(given):
        return source(*inputs)
    return source(**named, **dict(zip(free, given.values())))


class _Expected:
    """The source's outputs, and which of them each of the net's must equal."""

    def __init__(self, graph: Graph, output: Any) -> None:
        if hasattr(output, "_asdict"):
            output = output._asdict()
        named = output if isinstance(output, Mapping) else {}
        self._options = {
            name: examples.results(named[name])
            for name in graph.outputs
            if name in named
        }
        claimed = {id(each) for tensors in self._options.values() for each in tensors}
        free = [each for each in examples.results(output) if id(each) not in claimed]
        batch = _batch(graph)
        by_shape: dict[Any, list[str]] = {}
        for name, end in graph.outputs.items():
            if name not in self._options:
                by_shape.setdefault((batch, *end.tensor.shape), []).append(name)
        self.unclear: list[str] = []
        """Outputs of one shape, which the source has under other names."""
        for shape, names in by_shape.items():
            tensors = [each for each in free if each.shape == shape]
            if named and names[1:] and tensors[1:]:
                self.unclear += names
            # They pair up in order, and the source may return more than the net does.
            spare = len(tensors) - len(names)
            for place, name in enumerate(names):
                self._options[name] = tensors[place : place + spare + 1]
        self._names = list(graph.outputs)

    @property
    def is_complete(self) -> bool:
        return all(self._options.values())

    def errors(self, outputs: list[Tensor]) -> dict[str, float]:
        return {
            name: min(
                (examples.relative_error(found, each) for each in self._options[name]),
                default=float("inf"),
            )
            for name, found in zip(self._names, outputs)
        }


def error_with(
    tensors: Mapping[str, Tensor], model: nn.Module, graph: Graph, source: nn.Module
) -> float | None:
    """How far the model with these tensors is from the source; None if the two cannot be compared."""
    device, dtype = examples.placement(source)
    inputs = examples.example_inputs(graph, _batch(graph), device, dtype)
    buffers = {
        name: each.to(device, dtype if each.is_floating_point() else None)
        for name, each in model.named_buffers()
    }
    state = buffers | {name: tensors[name] for name, _ in model.named_parameters()}
    state |= {name: tensors[name] for name in buffers if name in tensors}
    try:
        with _evaluating(source), _evaluating(model), examples.comparable():
            expected = _Expected(graph, _call(source, graph, *map(torch.clone, inputs)))
            found = torch.func.functional_call(model, state, inputs)
    except _CANNOT_RUN:
        return None
    errors = expected.errors(examples.results(found))
    return max(errors.values()) if expected.is_complete else None


def match(
    model: nn.Module, graph: Graph, source: nn.Module, skip: Collection[str]
) -> Match:
    """Pairs a model's weights with those of another module, by what the two compute.

    Neither module is changed.
    """
    device, dtype = examples.placement(source)
    tolerance = _tolerance(source)
    inputs = examples.example_inputs(graph, _batch(graph), device, dtype)
    try:
        with _evaluating(source), examples.comparable():
            tracer = OfferTracer(source)
            trace = tracer.run(graph.inputs, inputs, partial(_call, source, graph))
            offers = tracer.offers()
    except _CANNOT_RUN as error:
        shapes = ", ".join(str(each.tensor) for each in graph.inputs)
        raise WeightsError(
            f"the source has other names, and to be matched must run on the net's input, {shapes}: {error}"
        ) from error
    expected = _Expected(graph, trace.returned)
    if expected.unclear:
        raise WeightsError(
            f"the outputs {listed(expected.unclear)} have one shape and the source has other names "
            "for them, so they could be crossed; name them as the source does"
        )

    scratch = copy.deepcopy(model).to(device, dtype).eval()
    for buffer in scratch.buffers():
        # A Buffer that finds no tensor is reported as missing, and must not stop the run.
        if buffer.is_floating_point():
            buffer.nan_to_num_(0, math.inf, -math.inf)
    gaps = [
        node
        for node in graph.nodes
        if (names := node.weights or node.buffers)
        and all(is_named(node.key(name), skip) for name in names)
    ]
    matcher = Matcher(
        scratch,
        inputs,
        graph,
        trace.graph,
        [each for each in offers if not is_named(f"{each.name}.weight", skip)],
        [each for each in tracer.singles() if not is_named(each.name, skip)],
        {node.module for node in gaps},
        10 * tolerance,
    )

    # Past a skipped layer values cannot agree. Everywhere else, what comes into each layer must.
    unproven = graph.downstream(gaps)
    provable = {node.module for node in graph if node not in unproven}

    def faults(attempt: Attempt) -> int:
        errors = expected.errors(attempt.outputs)
        # Counting from the first wrong output on lets the search put them right in turn.
        wrong = dropwhile(
            lambda name: (
                errors[name] <= tolerance or graph.outputs[name].producer in unproven
            ),
            errors,
        )
        missed = sum(
            name in provable or name.rpartition(".")[0] in provable
            for name, _ in attempt.misses
        )
        return len(list(wrong)) + (missed if gaps else 0)

    attempt = matcher.search(faults)
    if attempt.idle:
        raise WeightsError(
            f"no position of a random batch reaches {listed(abridged(attempt.idle, 2))}, "
            "so running the source cannot match every expert; give a map= for its names"
        )
    taken = {each.data_ptr() for each in attempt.tensors.values()}
    spare = {
        f"{offer.name}.{role} (of the source)": tensor
        for offer in matcher.offers
        if offer.is_needed and offer not in attempt.used
        for role, tensor in offer.tensors.items()
        if tensor.data_ptr() not in taken
    }
    error_found = max(expected.errors(attempt.outputs).values())
    return Match(attempt.tensors | spare, error_found, not faults(attempt))
