"""The form for inference: rewrite a copy of the model, and check it against the original."""

import copy
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from archdsl.diagnostics import UsageError
from archdsl.graph import Graph, Node
from archdsl.layers import DType
from archdsl.runtime import examples, precision
from archdsl.runtime.building import Origin, require_values
from archdsl.runtime.tuning import cuda, rewrites
from archdsl.runtime.tuning.choices import Choices, describe_failure, largest_error
from archdsl.runtime.tuning.cpu import guard, selection, slicing
from archdsl.runtime.tuning.layout import channels_last_devices
from archdsl.runtime.tuning.optimized import Converting, Optimized, Tuning
from archdsl.runtime.tuning.program import Program, program_of
from archdsl.runtime.tuning.runner import as_module
from archdsl.runtime.tuning.traced import Nest, run_as_they_are, traced_program

TOLERANCE = {
    torch.float32: 1e-4,
    torch.float64: 1e-4,
    torch.bfloat16: 0.05,
    torch.float16: 0.01,
}
_STEPS = ("floor", "ceil", "round", "//", "%")
_FIXED_ROUTES = "a mixture chooses its experts anew for each input"


def for_inference(
    model: nn.Module, origin: Origin | Graph, batch: int, dtype: torch.dtype
) -> Optimized:
    """For a model that is not from `load`, `origin` is a graph of its inputs, and the model is traced."""
    device, own_dtype = examples.placement(model)
    snapshot = copy.deepcopy(model).eval().requires_grad_(False)
    if isinstance(origin, Graph):
        program, nest = traced_program(copy.deepcopy(snapshot), origin, batch)
    else:
        program, nest = program_of(snapshot, origin), None
        require_values(snapshot, origin.graph)
    inputs, expected = _example(snapshot, program.graph, batch)
    rewrites.drop_dropout(program)
    rewrites.fold_constants(program)
    on_cpu = device.type == "cpu"
    may_make_nan = on_cpu and guard.may_make_nan(snapshot, program, inputs, dtype)

    for module in program.modules.values():
        module.apply(rewrites.spell_out_padding)
    folded = rewrites.fold_batch_norm(program)
    tuning = Tuning(left_out=run_as_they_are(program))
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
    ):
        engine = (
            _engine(model, program, inputs, dtype, may_make_nan, tuning)
            if on_cpu
            else None
        )
        _lay_out(program, snapshot, dtype, may_make_nan)
        # Such a graph holds for one size of input. Other calls must run the model's own Python.
        is_traced = isinstance(origin, Graph) or program.graph.reads_sizes
        net = snapshot.to(dtype) if is_traced else as_module(program)
        exact = Converting(net, own_dtype, dtype)
        named = {value.name: x for value, x in zip(program.graph.inputs, inputs)}
        fast = Optimized(exact, named, folded and not is_traced, tuning)
        fast.fixes_sizes = is_traced
        if isinstance(origin, Origin) and any(
            x.tensor.rank == 1 for x in origin.graph.inputs
        ):
            # The stepwise form starts from it. It is no submodule, since the program has its weights.
            vars(fast)["plain"] = snapshot.to(dtype)
        fast.only_batch = batch if isinstance(origin, Graph) else None
        if on_cpu:
            with precision.full():
                _tune_for_cpu(fast, program, inputs, engine, nest)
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
                tuning.left_out.append(f"the CUDA graph, as {_FIXED_ROUTES}")
            else:
                _capture(fast, inputs)
    return fast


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


def _lay_out(
    program: Program, model: nn.Module, dtype: torch.dtype, may_make_nan: bool
) -> None:
    device, _ = examples.placement(model)
    rewrites.band_lrn(program)
    rewrites.fuse(program, may_make_nan)
    for node in program.graph:
        if node.inputs or node.tensor.dtype is DType.FLOAT:
            program.modules[node].to(device, dtype)
    if device.type in channels_last_devices(model):
        rewrites.channels_last(program)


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


def _tune_for_cpu(
    fast: Optimized,
    program: Program,
    inputs: tuple[Tensor, ...],
    make_engine: Callable[[], Any] | None,
    nest: Nest | None,
) -> None:
    batch, choices, tuning = len(inputs[0]), Choices(), fast.tuning
    own_dtype, dtype = fast.program.own_dtype, fast.program.dtype
    layers = [
        (node.kind, node.layer.arguments(), node.shape, repr(program.modules[node]))
        for node in program.graph
    ]
    sliced, samples = slicing.plan(program, batch, dtype)

    ways: Counter[str] = Counter()
    for node in tqdm(
        program.graph.nodes, "Tuning", unit="layer", delay=2, leave=False, disable=None
    ):
        ways.update(
            selection.select(
                program, node, samples if node in sliced else batch, dtype, choices
            )
        )
    tuning.layers = dict(ways)
    module = as_module(program, sliced, partial(slicing.Sliced, samples=samples))
    fast.shortcut = kernels = guard.Guarded(Converting(module, own_dtype, dtype), nest)

    def run(engine: Any) -> Any:
        kernels.engine = engine
        return fast(*inputs)

    if make_engine:
        engines = {"PyTorch": lambda: None, "OpenVINO": make_engine}
        job = layers, [x.shape for x in inputs], dtype
        tuning.engine, kernels.engine = choices.fastest(
            job, engines, run, TOLERANCE[dtype] / 2, settle=True
        )
    tuning.left_out += choices.failures.values()
    choices.save()


def _engine(
    model: nn.Module,
    program: Program,
    inputs: tuple[Tensor, ...],
    dtype: torch.dtype,
    may_make_nan: bool,
    tuning: Tuning,
) -> Callable[[], Any] | None:
    if missing := selection.missing_extras():
        tuning.left_out.append(f"{missing}, from the `fast` extra")
    engine = selection.optional("engine")
    if engine is None or dtype not in (torch.float32, torch.bfloat16):
        return None
    reason = (
        "it would hide a NaN that arises inside this net"
        if may_make_nan
        else next(filter(None, map(_unfit_for_engine, program.graph)), None)
    )
    if reason:
        tuning.left_out.append(f"the OpenVINO engine, as {reason}")
        return None
    return partial(engine.Engine, model, list(program.graph.outputs), inputs, dtype)


def _unfit_for_engine(node: Node) -> str | None:
    """Why a conversion that is right on one input could be wrong on another."""
    if not node.layer.is_built_in():
        return f"{node.module} is your own code, of which it would see only one run"
    if node.expert:
        return _FIXED_ROUTES
    varying = [
        each for each in node.inputs if not each.producer or each.producer.inputs
    ]
    if any(value.tensor.dtype is DType.INTEGER for value in varying):
        return "it would not refuse a token id that is out of range"
    if node.inputs and (not node.tensor.dtype.is_float or node.kind in _STEPS):
        return "it may round, or break ties, in another way"
    return "it would draw other noise" if node.kind == "Noise" else None
