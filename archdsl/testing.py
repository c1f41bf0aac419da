"""Test a layer's rules against the module that it builds."""

from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from archdsl.analysis.report import Report
from archdsl.api import check, load
from archdsl.runtime import examples


def check_layer(layer: str, *inputs: str | Sequence[int], macs: bool = True) -> None:
    """Raise `AssertionError` unless the checker and PyTorch agree on a layer, for each input.

    >>> check_layer("Conv(8, 3, s=2)", (3, 9, 9), "[4, 20]")

    They must agree on the output's shape, the names and shapes of the weights and buffers,
    and the MACs. Pass `macs=False` if `torch.utils.flop_counter` cannot count the layer's.
    """
    if not inputs:
        raise ValueError("give at least one input shape")
    for shape in inputs:
        text = f"{shape if isinstance(shape, str) else list(shape)} → {layer}"
        report = check(text=text)
        model = load(text=text).eval()
        given = examples.example_inputs(report.flat, 2, *examples.placement(model))
        with torch.no_grad():
            outputs = [tuple(y.shape[1:]) for y in examples.results(model(*given))]
        _compare(text, "the output", report.outputs, outputs)
        built = {
            name: tuple(tensor.shape) for name, tensor in model.state_dict().items()
        }
        _compare(text, "the weights and buffers", report.flat.state_shapes, built)
        if macs:
            counted = counted_macs(load(text=text, device="meta"), report)
            _compare(text, "the MACs", report.macs, counted)


def counted_macs(model: torch.nn.Module, report: Report) -> int:
    """Half the FLOPs that PyTorch counts for one sample. The model should be on the meta device."""
    inputs = examples.example_inputs(
        report.flat, 2, torch.device("meta"), torch.float32
    )
    with FlopCounterMode(display=False) as counter:
        model.eval()(*inputs)
    return int(counter.get_total_flops()) // 4


def _compare(text: str, what: str, declared: object, found: object) -> None:
    if declared != found:
        raise AssertionError(
            f"{text}: for {what} the layer declares {declared}, but its module has {found}"
        )
