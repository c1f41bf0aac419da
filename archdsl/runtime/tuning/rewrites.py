"""Rewrites for inference. Each keeps the program's results, and can be applied alone."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fusion

from archdsl.layers.activation import Activation
from archdsl.layers.merge import Add
from archdsl.runtime.tuning.fused import Fused
from archdsl.runtime.tuning.lrn import BandedLRN
from archdsl.runtime.tuning.program import Op, Program


def drop_dropout(program: Program) -> None:
    for op in program:
        if op.kind in ("DO", "DropPath") or type(op.module) is nn.Identity:
            program.bypass(op)


def spell_out_padding(layer: nn.Module) -> None:
    """The faster kernels take numbers, which `same` has if each side gets as many cells."""
    if isinstance(layer, nn.Conv2d) and layer.padding == "same":
        totals = [d * (k - 1) for k, d in zip(layer.kernel_size, layer.dilation)]
        if not any(total % 2 for total in totals):
            layer.padding = tuple(total // 2 for total in totals)


def fold_batch_norm(program: Program) -> bool:
    """Let the layer before each batch norm do its scaling and shifting. Says whether any could."""
    folded = False
    for op in program:
        user = program.only_user(op)
        if not (op.node and user and user.kind == "BN"):
            continue
        layer, norm = op.module, user.module
        if (
            not isinstance(norm, _BatchNorm)
            or norm.running_mean is None
            or not norm.affine
        ):
            continue
        if isinstance(layer, nn.Linear):
            op.module = fusion.fuse_linear_bn_eval(layer, norm)
        elif isinstance(layer, nn.modules.conv._ConvNd) and not (
            layer.transposed and layer.groups > 1
        ):
            op.module = fusion.fuse_conv_bn_eval(
                layer, norm, transpose=layer.transposed
            )
        else:
            continue
        program.bypass(user)
        folded = True
    return folded


def band_lrn(program: Program) -> None:
    for op in program:
        if op.node and op.kind == "LRN" and op.node.x.rank == 2:
            op.module = BandedLRN(op.node.x.features, op.module)


def fuse(program: Program, may_meet_nan: bool = False) -> None:
    """Join each convolution or linear layer with the sum and the activation that only it feeds.

    With `may_meet_nan` the activations go unnamed, so that every kernel leaves them to PyTorch.
    """
    for op in program:
        if (
            op.kind not in ("Conv", "ConvT", "Linear")
            or op.module is None
            or isinstance(op.module, Fused)
        ):
            continue
        op.module = fused = Fused(op.module)
        if (user := program.only_user(op)) and _is_plain_sum(user):
            # The other branch may come later, so the layer moves to where the sum was.
            (other,) = (source for source in user.inputs if source is not op)
            fused.adds, user.module, user.node = True, fused, op.node
            program.bypass(op)
            user.inputs, op = [op.inputs[0], other], user
        if (
            (user := program.only_user(op))
            and user.node
            and isinstance(user.node.layer, Activation)
        ):
            named = not (
                may_meet_nan or user.node.layer.arguments() or user.node.weights
            )
            fused.activation, fused.activation_name = (
                user.module,
                user.kind.lower() if named else "other",
            )
            program.bypass(user)


def _is_plain_sum(op: Op) -> bool:
    layer = op.node.layer if op.node else None
    return (
        isinstance(layer, Add)
        and layer.operator == "+"
        and not layer.broadcast
        and len(op.inputs) == 2
    )


def channels_last(program: Program) -> None:
    """Convolutions give their output the layout of their weight, so the maps follow."""
    for op in program:
        layer = op.module.layer if isinstance(op.module, Fused) else op.module
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | BandedLRN):
            layer.to(memory_format=torch.channels_last)
