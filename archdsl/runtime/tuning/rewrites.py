"""Rewrites for inference. Each keeps the program's results, and can be applied alone."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fusion

from archdsl.runtime.tuning.kernels import BandedLRN
from archdsl.runtime.tuning.program import Program


def drop_dropout(program: Program) -> None:
    for op in program:
        if op.kind in ("DO", "DropPath") or type(op.module) is nn.Identity:
            program.bypass(op)


def fold_batch_norm(program: Program) -> None:
    """In inference a batch norm scales and shifts each feature, as the layer before it can do itself."""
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


def band_lrn(program: Program) -> None:
    for op in program:
        if op.node and op.kind == "LRN" and op.node.x.rank == 2:
            op.module = BandedLRN(op.node.x.features, op.module)


def channels_last(program: Program) -> None:
    """Convolutions give their output the layout of their weight, so the maps follow."""
    for op in program:
        if isinstance(op.module, nn.Conv2d | nn.ConvTranspose2d | BandedLRN):
            op.module.to(memory_format=torch.channels_last)


INFERENCE = (drop_dropout, fold_batch_norm, band_lrn, channels_last)
