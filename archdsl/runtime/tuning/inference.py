"""The form for inference: rewrite a copy of the model, and check it against the original."""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.diagnostics import UsageError
from archdsl.graph import Graph, Value
from archdsl.layers import DType
from archdsl.runtime import examples, precision
from archdsl.runtime.building import Origin, require_values
from archdsl.runtime.tuning import cuda, rewrites
from archdsl.runtime.tuning.choices import describe_failure, largest_error
from archdsl.runtime.tuning.cpu import guard
from archdsl.runtime.tuning.cpu.tuner import BySize, Rewritten
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.runtime.tuning.optimized import TOLERANCE, Converting, Optimized, Tuning
from archdsl.runtime.tuning.program import Program, program_of
from archdsl.runtime.tuning.runner import as_module
from archdsl.runtime.tuning.traced import Nest, run_as_they_are, traced_program


def for_inference(
    model: nn.Module, origin: Origin | Graph, batch: int, dtype: torch.dtype
) -> Optimized:
    """The optimised form of a model.

    For a model that is not from `load`, `origin` is a graph of its inputs, and the model is traced.
    """
    device, own_dtype = examples.placement(model)
    snapshot = copy.deepcopy(model).eval().requires_grad_(False)
    if isinstance(origin, Graph):
        program, nest = traced_program(copy.deepcopy(snapshot), origin, batch)
    else:
        program, nest = program_of(snapshot, origin), None
        require_values(snapshot, origin.graph)
    inputs, expected = _example(snapshot, program.graph, batch)
    tuning = Tuning(left_out=run_as_they_are(program))
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
    ):
        rewritten, folded = _rewrite(program, nest, snapshot, inputs, dtype)
        # Such a graph holds for one size of input. Other calls must run the model's own Python.
        is_traced = isinstance(origin, Graph) or program.graph.reads_sizes
        net = snapshot.to(dtype) if is_traced else as_module(program)
        exact = Converting(net, own_dtype, dtype)
        named = {value.name: x for value, x in zip(program.graph.inputs, inputs)}
        fast = Optimized(exact, named, folded and not is_traced, tuning)
        if isinstance(origin, Origin) and any(
            x.tensor.rank == 1 for x in origin.graph.inputs
        ):
            # The stepwise form starts from it. It is no submodule, since the program has its weights.
            vars(fast)["plain"] = snapshot.to(dtype)
        if device.type == "cpu":
            with precision.full_on_cpu():
                retrace = partial(_retraced, exact, origin)
                fast.shortcut = BySize(rewritten, retrace, exact, inputs, tuning)
        with examples.comparable():
            paths = (fast, exact) if fast.shortcut else (exact,)
            tuning.error = max(largest_error(path(*inputs), expected) for path in paths)
        if not tuning.error <= TOLERANCE[dtype]:
            cause = (
                "the model does more than its graph shows, or has changed since it was loaded"
                if dtype is own_dtype
                else f"the net needs more precision than {dtype} has"
            )
            raise UsageError(
                f"the optimised model is off by {tuning.error:.2g}, so it is not returned; perhaps {cause}"
            )
        if device.type == "cuda":
            # It will run with TF32 if that is on, as the plain model does.
            with examples.SteadyNoise():
                tuning.error = largest_error(fast(*inputs), expected)
            if any(node.expert for node in program.graph):
                tuning.left_out.append(f"the CUDA graph, as {guard.FIXED_ROUTES}")
            else:
                _capture(fast, inputs)
    return fast


def _retraced(
    exact: Converting, origin: Origin | Graph, inputs: tuple[Tensor, ...]
) -> Rewritten:
    """The program for other sizes, of a model whose own code `exact` runs."""
    graph = origin if isinstance(origin, Graph) else origin.graph
    tensors = {
        value.name: value.tensor._replace(shape=tuple(x.shape[1:]))
        for value, x in zip(graph.inputs, inputs)
    }
    shared = {id(x): x for x in exact.parameters()}
    model = copy.deepcopy(exact.net, shared)
    if isinstance(origin, Graph):
        sources = Graph(Value(x, None, name) for name, x in tensors.items())
        program, nest = traced_program(model, sources, len(inputs[0]))
    else:
        program, nest = program_of(model, origin.for_inputs(tensors)), None
    return _rewrite(program, nest, model, exact.converted(inputs), exact.dtype)[0]


def _example(
    model: nn.Module, graph: Graph, batch: int
) -> tuple[tuple[Tensor, ...], Any]:
    """Inputs, and the model's output for them."""
    inputs = examples.example_inputs(graph, batch, *examples.placement(model))
    with examples.comparable():
        with suppress(IndexError, RuntimeError):
            expected = model(*inputs)
            if not any(y.isnan().any() for y in examples.results(expected)):
                return inputs, expected
        # NaN would agree with anything. Roots, logarithms and means over a mask want positive numbers.
        inputs = tuple(
            x.sigmoid() if x.is_floating_point() else x.clamp(min=x.max().sign())
            for x in inputs
        )
        return inputs, model(*inputs)


def _rewrite(
    program: Program,
    nest: Nest | None,
    model: nn.Module,
    inputs: tuple[Tensor, ...],
    dtype: torch.dtype,
) -> tuple[Rewritten, bool]:
    """Rewrites a program for speed, and says whether a batch norm was folded."""
    device, _ = examples.placement(model)
    rewrites.drop_dropout(program)
    rewrites.fold_constants(program)
    may_make_nan = device.type == "cpu" and guard.may_make_nan(
        model, program, inputs, dtype
    )
    for module in program.modules.values():
        module.apply(rewrites.spell_out_padding)
    folded = rewrites.fold_batch_norm(program)
    rewrites.band_lrn(program)
    rewrites.fuse(program, may_make_nan)
    for node in program.graph:
        if node.inputs or node.tensor.dtype is DType.FLOAT:
            program.modules[node].to(device, dtype)
    if device.type in channels_last_devices(model):
        rewrites.channels_last(program)
    return Rewritten(program, nest, may_make_nan), folded


def _capture(fast: Optimized, inputs: tuple[Tensor, ...]) -> None:
    """Give the model a CUDA graph, if one can be captured and gives the same results."""

    def seeded(call: Callable[[], Any]) -> Any:
        with torch.cuda.device(inputs[0].device):
            torch.cuda.manual_seed(0)
        return call()

    # It is tested on other inputs than it was captured with, to catch one that ignores them.
    others = tuple(x.flip(-1) if x.dim() > 1 else x.roll(1) for x in inputs)
    expected = seeded(lambda: fast.program(*others))
    try:
        graph = cuda.CapturedGraph(fast.program, inputs)
        error = largest_error(seeded(lambda: graph(others)), expected)
    except RuntimeError as raised:
        failure = describe_failure("the CUDA graph", raised)
    else:
        if error <= TOLERANCE[fast.program.dtype]:
            fast.shortcut, fast.tuning.engine = graph, "a CUDA graph"
            fast.tuning.error += error
            return
        failure = f"the CUDA graph, which is off by {error:.2g}"
    fast.tuning.left_out.append(failure)
    logging.getLogger("archdsl").warning("optimize leaves out %s", failure)
