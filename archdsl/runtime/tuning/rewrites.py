"""Rewrites for inference. Each keeps the program's results, and can be applied alone."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fusion

from archdsl.graph import Node, Opaque, Value
from archdsl.layers.activation import GELU, Activation
from archdsl.layers.base import called_with
from archdsl.layers.merge import Add
from archdsl.layers.noise import Dropouts
from archdsl.runtime import precision
from archdsl.runtime.modules import Held, module_for
from archdsl.runtime.tuning.fused import Fused
from archdsl.runtime.tuning.lrn import BandedLRN
from archdsl.runtime.tuning.program import Constant, Program, with_experts


def drop_dropout(program: Program) -> None:
    graph, modules = program
    for node in graph:
        # One that replaces a pool stays, since the graph's later shapes are those with the pool.
        is_identity = type(modules[node]) is nn.Identity and node.x == node.tensor
        if is_identity or isinstance(node.layer, Dropouts):
            graph.bypass(node)


def fold_constants(program: Program) -> None:
    """Compute once what depends on no input. A layer that is given such a weight gets it as its own."""
    graph, modules = program
    values: dict[Value, Tensor] = {}
    for node in graph:
        inputs = list(node.inputs)
        if not _is_repeatable(node):
            continue
        if all(each in values for each in inputs):
            with torch.no_grad(), precision.full():
                values[node.output] = called_with(
                    modules[node], [values[each] for each in inputs], node.input_names
                )
            modules[node], node.input_names = Held(values[node.output]), ()
            node.layer, node.expert = Constant(), None
            graph.set_inputs(node, [])
        elif node.input_names == ("weight",) and inputs[-1] in values:
            _give_weight(program, node, values[inputs[-1]])
        # Freed at once, since each step towards a weight is as large as it.
        for each in values.keys() & inputs:
            if each.producer and not graph.users(each):
                graph.remove(each.producer)
                del values[each], modules[each.producer]


def _is_repeatable(node: Node) -> bool:
    return all(
        each.layer.is_built_in() and each.kind != "Noise"
        for each in with_experts([node])
    )


def _give_weight(program: Program, node: Node, weight: Tensor) -> None:
    graph, modules = program
    weights = modules[node].state_dict() | {"weight": weight.contiguous()}
    graph.set_inputs(node, node.inputs[:-1])
    node.input_names = ()
    modules[node] = module_for(node, weights).requires_grad_(False)


def spell_out_padding(layer: nn.Module) -> None:
    """The faster kernels take numbers, which `same` has if each side gets as many cells."""
    if isinstance(layer, nn.modules.conv._ConvNd) and layer.padding == "same":
        totals = [d * (k - 1) for k, d in zip(layer.kernel_size, layer.dilation)]
        if not any(total % 2 for total in totals):
            layer.padding = tuple(total // 2 for total in totals)


def fold_batch_norm(program: Program) -> bool:
    """Let the layer before each batch norm do its scaling and shifting. Says whether any could."""
    graph, modules = program
    folded = False
    for node in graph:
        user = graph.only_user(node.output)
        if isinstance(node.layer, Opaque) or not (user and user.kind == "BN"):
            continue
        layer, norm = modules[node], modules[user]
        if (
            not isinstance(norm, _BatchNorm)
            or norm.running_mean is None
            or not norm.affine
        ):
            continue
        if isinstance(layer, nn.Linear):
            modules[node] = fusion.fuse_linear_bn_eval(layer, norm)
        elif isinstance(layer, nn.modules.conv._ConvNd) and not (
            layer.transposed and layer.groups > 1
        ):
            modules[node] = fusion.fuse_conv_bn_eval(
                layer, norm, transpose=layer.transposed
            )
        else:
            continue
        graph.bypass(user)
        folded = True
    return folded


def band_lrn(program: Program) -> None:
    graph, modules = program
    for node in graph:
        if node.kind == "LRN" and node.x.rank == 2:
            modules[node] = BandedLRN(node.x.features, modules[node])


def fuse(program: Program, may_meet_nan: bool = False) -> None:
    """Join each convolution or linear layer with the sum and the activation that only it feeds.

    With `may_meet_nan` the activations go unnamed, so that every kernel leaves them to PyTorch.
    """
    graph, modules = program
    for node in graph:
        is_own_weight = (
            node.kind in ("Conv", "ConvT", "Linear") and not node.input_names
        )
        if not is_own_weight or isinstance(modules[node], Fused):
            continue
        modules[node] = fused = Fused(modules[node])
        if (user := graph.only_user(node.output)) and _is_plain_sum(user):
            # The other branch may come later, so the layer moves to where the sum was.
            (other,) = (value for value in user.inputs if value is not node.output)
            graph.set_inputs(user, [node.inputs[0], other])
            graph.remove(node)
            fused.adds, modules[user], user.layer, node = True, fused, node.layer, user
        if (user := graph.only_user(node.output)) and isinstance(
            user.layer, Activation
        ):
            fused.activation = modules[user]
            fused.activation_name = "other" if may_meet_nan else _activation_name(user)
            graph.bypass(user)


def _activation_name(node: Node) -> str:
    if isinstance(node.layer, GELU) and node.layer.approx == "tanh":
        return "gelu_tanh"
    return "other" if node.layer.arguments() or node.weights else node.kind.lower()


def _is_plain_sum(node: Node) -> bool:
    layer = node.layer
    return (
        isinstance(layer, Add)
        and layer.operator == "+"
        and not layer.broadcast
        and len(node.inputs) == 2
    )


def channels_last(program: Program) -> None:
    """Convolutions give their output the layout of their weight, so the maps follow."""
    for module in map(program.modules.get, program.graph):
        layer = module.layer if isinstance(module, Fused) else module
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | BandedLRN):
            layer.to(memory_format=torch.channels_last)
