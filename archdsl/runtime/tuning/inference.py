"""The form for inference: rewrite a copy of the model, and check it against the original."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from archdsl.diagnostics import UsageError
from archdsl.runtime import examples
from archdsl.runtime.building import Origin
from archdsl.runtime.tuning import rewrites
from archdsl.runtime.tuning.choices import Choices
from archdsl.runtime.tuning.cpu import selection, slicing
from archdsl.runtime.tuning.program import Program, program_of
from archdsl.runtime.tuning.runner import CapturedGraph, Optimized, Tuning, as_module

TOLERANCE = {
    torch.float32: 1e-4,
    torch.float64: 1e-4,
    torch.bfloat16: 0.25,
    torch.float16: 0.05,
}


def for_inference(
    model: nn.Module, origin: Origin, batch: int, dtype: torch.dtype
) -> Optimized:
    device, own_dtype = examples.placement(model)
    snapshot = copy.deepcopy(model).eval().requires_grad_(False)
    program = program_of(snapshot, origin)
    inputs = examples.example_inputs(origin.graph, batch, device, own_dtype)
    with examples.comparable():
        expected = examples.results(snapshot(*inputs))

    def error_of(fast: Optimized) -> float:
        with examples.comparable():
            return max(
                map(examples.relative_error, examples.results(fast(*inputs)), expected)
            )

    snapshot.apply(rewrites.spell_out_padding)
    rewrites.drop_dropout(program)
    rewrites.fold_batch_norm(program)
    tuning = Tuning()
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
    ):
        if device.type == "cpu":
            fast = _on_cpu(program, inputs, dtype, own_dtype, tuning)
        else:
            _lay_out(program, device, dtype)
            fast = Optimized(
                as_module(program), list(program.inputs), dtype, own_dtype, tuning
            )
        tuning.error = error_of(fast)
        if not tuning.error <= TOLERANCE[dtype]:
            cause = (
                "the model has been changed since it was loaded"
                if dtype is own_dtype
                else f"the net needs more precision than {dtype} has"
            )
            raise UsageError(
                f"the optimised model is off by {tuning.error:.2g}, so it is not returned; perhaps {cause}"
            )
        if device.type == "cuda":
            fast.whole = CapturedGraph(fast.run, inputs)
            tuning.engine = "a CUDA graph"
    return fast


def _lay_out(program: Program, device: torch.device, dtype: torch.dtype) -> None:
    rewrites.band_lrn(program)
    rewrites.fuse(program)
    for op in program:
        assert op.module is not None
        op.module.to(device, dtype)
    rewrites.channels_last(program)


def _on_cpu(
    program: Program,
    inputs: tuple[Tensor, ...],
    dtype: torch.dtype,
    own_dtype: torch.dtype,
    tuning: Tuning,
) -> Optimized:
    batch, choices = len(inputs[0]), Choices()
    job = (
        [
            (
                op.kind,
                op.node and (op.node.layer.arguments(), op.node.shape),
                repr(op.module),
            )
            for op in program
        ],
        batch,
        dtype,
    )
    make_engine = _engine(program, inputs, dtype, tuning)
    _lay_out(program, inputs[0].device, dtype)
    sliced, samples = slicing.plan(program, batch, dtype)

    ways: Counter[str] = Counter()
    for op in tqdm(
        list(program), "Tuning", unit="layer", delay=2, leave=False, disable=None
    ):
        ways.update(
            selection.select(op, samples if op in sliced else batch, dtype, choices)
        )
    tuning.layers = dict(ways)
    module = as_module(program, sliced, partial(slicing.Sliced, samples=samples))
    fast = Optimized(module, list(program.inputs), dtype, own_dtype, tuning)

    def run(whole: Any) -> Any:
        fast.whole = whole
        return fast(*inputs)

    if make_engine:
        engines: dict[str, Callable[[], Any]] = {
            "PyTorch": lambda: None,
            "OpenVINO": make_engine,
        }
        tuning.engine, fast.whole = choices.fastest(
            job, engines, run, TOLERANCE[dtype] / 2, settle=True
        )
    choices.save()
    return fast


def _engine(
    program: Program, inputs: tuple[Tensor, ...], dtype: torch.dtype, tuning: Tuning
) -> Callable[[], Any] | None:
    if missing := selection.missing_extras():
        tuning.left_out.append(f"{missing}, from the `fast` extra")
    engine = selection.optional("engine")
    if engine is None or dtype not in (torch.float32, torch.bfloat16):
        return None
    try:
        model = engine.translate(program, inputs)
    except engine.Unsupported as error:
        tuning.left_out.append(
            f"the OpenVINO engine, as archdsl cannot translate {error} for it"
        )
        return None
    return partial(engine.Engine, model, list(program.outputs), inputs, dtype)
