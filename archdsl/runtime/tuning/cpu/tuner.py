"""Choose a program's kernels for one size of input, and again for each size that calls settle on."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archdsl.layers.base import called_with
from archdsl.runtime import examples, precision
from archdsl.runtime.progress import progress_bar
from archdsl.runtime.tuning.choices import Choices, describe_failure, largest_error
from archdsl.runtime.tuning.cpu import guard, selection, sharing, slicing
from archdsl.runtime.tuning.optimized import TOLERANCE, Converting, Tuning
from archdsl.runtime.tuning.program import Program
from archdsl.runtime.tuning.runner import as_module
from archdsl.runtime.tuning.traced import Nest

Inputs = tuple[Tensor, ...]

_CALLS_TO_SETTLE = 3
_MOST_OTHER_SIZES = 4
# Each size has its own arrangement of the weights.
_BYTES_FOR_OTHER_SIZES = 4 << 30


class Rewritten(NamedTuple):
    """A program that is ready for its kernels."""

    program: Program
    nest: Nest | None
    """The form of a traced model's output. Its program holds for one batch size only."""
    may_make_nan: bool


class Kernels:
    """A net on the kernels that were the fastest for one size of input."""

    def __init__(self, rewritten: Rewritten, layers: nn.Module, inputs: Inputs) -> None:
        self.layers, self._nest = layers, rewritten.nest
        self.engine: Any = None
        """Runs the whole net at once, on the inputs that it `takes`."""
        self._shapes = [x.shape for x in inputs]
        is_traced = rewritten.nest is not None
        self._first_fixed_axis = (
            0 if is_traced else 1 if rewritten.program.graph.reads_sizes else None
        )

    def holds_for(self, inputs: Inputs) -> bool:
        axis = self._first_fixed_axis
        return axis is None or all(
            x.shape[axis:] == shape[axis:] for x, shape in zip(inputs, self._shapes)
        )

    def __call__(self, inputs: Inputs) -> Any:
        on_engine = self.engine and self.engine.takes(inputs)
        output = self.engine(inputs) if on_engine else self.layers(*inputs)
        return self._nest.filled(examples.results(output)) if self._nest else output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "engine": None}


def tune(
    rewritten: Rewritten, exact: Converting, inputs: Inputs, tuning: Tuning
) -> Kernels:
    """Chooses the kernels for a net. `exact` is the net on PyTorch's own operations."""
    program, dtype = _copy_for(rewritten.program, exact.converted(inputs)), exact.dtype
    layers = [
        (node.kind, node.layer.arguments(), node.shape, repr(program.modules[node]))
        for node in program.graph
    ]
    make_engine = _engine(rewritten, exact, inputs, tuning)
    batch, choices = len(inputs[0]), Choices()
    sharing.preactivate(program)
    sharing.append_in_place(program)
    sliced, samples = slicing.plan(program, batch, dtype)
    selector = selection.Selector(choices, dtype, rewritten.may_make_nan)
    for node in progress_bar(program.graph.nodes, "Tuning", unit="layer"):
        given = samples if node in sliced else batch
        program.modules[node] = selector.fastest(node, program.modules[node], given)
    tuning.layers = dict(Counter(selector.chosen))
    module = as_module(program, sliced, partial(slicing.Sliced, samples=samples))
    kernels = Kernels(rewritten, Converting(module, exact.own_dtype, dtype), inputs)

    def run(engine: Any) -> Any:
        kernels.engine = engine
        return kernels(inputs)

    if make_engine:
        engines = {"PyTorch": lambda: None, "OpenVINO": make_engine}
        job = layers, [x.shape for x in inputs], dtype
        tuning.engine, kernels.engine = choices.fastest(
            job, engines, run, TOLERANCE[dtype] / 2, settle=True
        )
    tuning.left_out += choices.failures.values()
    choices.save()
    return kernels


def _copy_for(program: Program, inputs: Inputs) -> Program:
    """A copy whose graph has the shapes that these inputs give."""
    graph, modules = twin = program.copy()
    if all(x.shape[1:] == value.shape for x, value in zip(inputs, graph.inputs)):
        return twin
    values = {value: x[:2] for value, x in zip(graph.inputs, inputs)}
    for node in graph:
        given = [values[each] for each in node.inputs]
        values[node.output] = called_with(modules[node], given, node.input_names)
    for value, x in values.items():
        if value.tensor.is_batched:
            copies = len(x) // len(values[graph.inputs[0]])
            value.tensor = value.tensor._replace(
                shape=tuple(x.shape[1:]), batch=(copies,)
            )
    return twin


def _engine(
    rewritten: Rewritten, exact: Converting, inputs: Inputs, tuning: Tuning
) -> Callable[[], Any] | None:
    if missing := selection.missing_extras():
        tuning.left_out.append(f"{missing}, from the `fast` extra")
    engine, graph = selection.optional("engine"), rewritten.program.graph
    if engine is None or exact.dtype not in (torch.float32, torch.bfloat16):
        return None
    if reason := guard.unfit_for_engine(graph, rewritten.may_make_nan):
        tuning.left_out.append(f"the OpenVINO engine, as {reason}")
        return None
    return partial(engine.Engine, exact.net, graph, inputs, exact.dtype)


class BySize:
    """The shortcut on the CPU. A size that comes several times running gets kernels of its own."""

    def __init__(
        self,
        rewritten: Rewritten,
        retrace: Callable[[Inputs], Rewritten],
        exact: Converting,
        inputs: Inputs,
        tuning: Tuning,
    ) -> None:
        """`retrace` gives the program for inputs that `rewritten` does not hold for."""
        self.first = tune(rewritten, exact, inputs, tuning)
        self._tuned: dict[object, Kernels | None] = {_sizes(inputs): self.first}
        weights = sum(x.nbytes for x in exact.parameters())
        self._room = min(_MOST_OTHER_SIZES, _BYTES_FOR_OTHER_SIZES // (2 * weights + 1))
        self._rewritten, self._retrace = rewritten, retrace
        self._exact, self._examples = exact, inputs
        self._last: tuple[object, int] = None, 0
        self._lock = threading.Lock()

    def takes(self, inputs: Inputs) -> bool:
        return all(map(guard.is_moderate, inputs))

    def __call__(self, inputs: Inputs) -> Any:
        """The outputs; None if the plain model has to answer."""
        sizes = _sizes(inputs)
        if self._room and sizes not in self._tuned:
            self._note(sizes, inputs)
        if kernels := self._tuned.get(sizes):
            self._last = sizes, 0
            return kernels(inputs)
        return self.first(inputs) if self.first.holds_for(inputs) else None

    def _note(self, sizes: object, inputs: Inputs) -> None:
        calls = self._last[1] + 1 if self._last[0] == sizes else 1
        self._last = sizes, calls
        # Other threads go on with the kernels that there are.
        if calls >= _CALLS_TO_SETTLE and self._lock.acquire(blocking=False):
            try:
                self._tuned[sizes] = self._tune_for(inputs)
            finally:
                self._lock.release()

    def _tune_for(self, given: Inputs) -> Kernels | None:
        """The call that sets this off has an answer without it, so nothing here may fail the call."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            precision.full_on_cpu(),
        ):
            # The caller's values may be too plain to show a fault, and the examples' are known to suit.
            inputs = tuple(map(_resized, self._examples, given))
            try:
                with examples.comparable():
                    expected = self._exact(*inputs)
            except Exception:  # noqa: BLE001
                return None
            self._room -= 1
            try:
                holds = self.first.holds_for(inputs)
                rewritten = self._rewritten if holds else self._retrace(inputs)
                kernels = tune(rewritten, self._exact, inputs, Tuning())
                with examples.comparable():
                    error = largest_error(kernels(inputs), expected)
            except Exception as raised:  # noqa: BLE001
                what = f"tuning for the shape {list(inputs[0].shape)}"
                logging.getLogger("archdsl").warning(
                    "optimize leaves out %s", describe_failure(what, raised)
                )
                return None
        return kernels if error <= TOLERANCE[self._exact.dtype] else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy tunes for no further size."""
        return {"first": self.first, "_tuned": self._tuned, "_room": 0}


def _sizes(inputs: Inputs) -> object:
    return tuple([x.shape for x in inputs])


def _resized(example: Tensor, like: Tensor) -> Tensor:
    repeated = example.flatten().repeat(like.numel() // example.numel() + 1)
    return repeated[: like.numel()].view(like.shape)
