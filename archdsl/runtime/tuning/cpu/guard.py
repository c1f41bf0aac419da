"""Keep the faster kernels to the nets and inputs on which they are right.

oneDNN's fused ReLU and many of OpenVINO's operations turn NaN into an ordinary number. So they
get only moderate inputs, and only in nets that cannot make NaN from those.
"""

import torch
from torch import Tensor, nn

from archdsl.graph import Graph, Node, Opaque
from archdsl.layers import DType
from archdsl.runtime import examples
from archdsl.runtime.modules import Held
from archdsl.runtime.tracing.trace import is_from_torch
from archdsl.runtime.tuning.cpu.domains import may_leave_a_domain
from archdsl.runtime.tuning.program import Program, with_experts

_LARGEST_INPUT = 2.0**20
_STEPS = ("floor", "ceil", "round", "//", "%")
FIXED_ROUTES = "a mixture chooses its experts anew for each input"


def is_moderate(x: Tensor) -> bool:
    if not (x.is_cpu and x.is_floating_point()):
        return x.is_cpu
    # NumPy stays on one thread. PyTorch's would spin afterwards, and slow OpenVINO's.
    values = (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)
    # Both are NaN if any value is.
    return (
        float(values.min()) >= -_LARGEST_INPUT and float(values.max()) <= _LARGEST_INPUT
    )


def may_make_nan(
    model: nn.Module, program: Program, inputs: tuple[Tensor, ...], dtype: torch.dtype
) -> bool:
    """Whether NaN could arise inside the net from moderate inputs."""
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
    return not all(is_from_torch(part) for part in module.modules())


def unfit_for_engine(graph: Graph, may_make_nan: bool) -> str | None:
    """Why a conversion that is right on one input could be wrong on another."""
    if may_make_nan:
        return "it would hide a NaN that arises inside this net"
    return next(filter(None, map(_unfit_layer, graph)), None)


def _unfit_layer(node: Node) -> str | None:
    if not node.layer.is_built_in():
        return f"{node.module} is your own code, of which it would see only one run"
    if node.expert:
        return FIXED_ROUTES
    # Integers are then those of the inputs, whose range the engine checks. Comparing them is exact.
    varying = [x for x in node.inputs if not x.producer or x.producer.inputs]
    is_exact = not any(x.tensor.dtype.is_float for x in varying) and (
        node.tensor.dtype is DType.BOOLEAN
        or examples.keeps_ids(node)
        or node.kind == "one_hot"
    )
    if (
        node.inputs
        and not is_exact
        and (not node.tensor.dtype.is_float or node.kind in _STEPS)
    ):
        return "it may round, or break ties, in another way"
    return "it would draw other noise" if node.kind == "Noise" else None
