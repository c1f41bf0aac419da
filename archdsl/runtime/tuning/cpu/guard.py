"""Keep NaN away from kernels that would hide it.

oneDNN's fused ReLU and many of OpenVINO's operations turn NaN into an ordinary number. So they
get only moderate inputs, and only in nets that cannot make NaN from those.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.graph import Node, Opaque
from archdsl.runtime import examples
from archdsl.runtime.modules import Held
from archdsl.runtime.tuning.cpu.domains import may_leave_a_domain
from archdsl.runtime.tuning.program import Program, with_experts
from archdsl.runtime.tuning.traced import Nest

_LARGEST_INPUT = 2.0**20


class Guarded:
    """A net's tuned CPU kernels, for the inputs on which they can be trusted."""

    def __init__(self, layers: nn.Module, nest: Nest | None = None) -> None:
        """`nest` is the form of a traced model's output."""
        self.layers, self.nest = layers, nest
        self.engine: Any = None
        """Runs the whole net at once, on the inputs that it `takes`."""

    def takes(self, inputs: tuple[Tensor, ...]) -> bool:
        return all(x.is_cpu and _is_moderate(x) for x in inputs)

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        on_engine = self.engine and self.engine.takes(inputs)
        output = self.engine(inputs) if on_engine else self.layers(*inputs)
        return self.nest.filled(examples.results(output)) if self.nest else output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "engine": None}


def _is_moderate(x: Tensor) -> bool:
    if not x.is_floating_point():
        return True
    # NumPy stays on one thread. PyTorch's would spin afterwards, and slow OpenVINO's.
    values = (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)
    # Both are NaN if any value is.
    return (
        float(values.min()) >= -_LARGEST_INPUT and float(values.max()) <= _LARGEST_INPUT
    )


def may_make_nan(
    model: nn.Module, program: Program, inputs: tuple[Tensor, ...], dtype: torch.dtype
) -> bool:
    """Whether NaN could arise inside the net from inputs that `Guarded` takes."""
    graph, modules = program
    if dtype is torch.float16 or any(
        graph.users(node.output) and _is_foreign(node, modules[node]) for node in graph
    ):
        return True
    constants = {
        node.output: module.value
        for node in graph
        if isinstance(module := modules[node], Held)
    }
    if may_leave_a_domain(graph, constants):
        return True
    largest = (
        x[:2] * _LARGEST_INPUT if x.is_floating_point() else x[:2] for x in inputs
    )
    try:
        with examples.comparable():
            outputs = examples.results(model(*largest))
    except (IndexError, RuntimeError):
        # It looks something up by its input's values, so this says nothing.
        return True
    # One input does not reach every weight: an embedding has a row for each token.
    tensors = (*outputs, *model.parameters(), *constants.values())
    return not all(each.sum().isfinite() for each in tensors)


def _is_foreign(node: Node, module: nn.Module) -> bool:
    """Whether it runs the user's own code, which may make NaN from any value."""
    if not isinstance(node.layer, Opaque):
        return not all(each.layer.is_built_in() for each in with_experts([node]))
    return not all(
        type(part).__module__.startswith("torch.nn.") for part in module.modules()
    )
