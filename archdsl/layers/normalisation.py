"""Norms. Each acts on the feature axis, wherever that is."""

from math import prod
from typing import Annotated, Any

from archdsl.layers.arguments import (
    Count,
    Flag,
    Initialiser,
    MaybePositive,
    Number,
    Positive,
    optional,
    probability,
)
from archdsl.layers.axis_maps import AxisMap, per_position
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor
from archdsl.symbols import known

Momentum = Annotated[float | None, optional(probability)]


class LRN(Layer):
    """Local response normalisation as the AlexNet paper defines it: `a / (k + alpha·Σa²)^beta`.

    The sum runs over `n` neighbouring channels. PyTorch's `alpha` is `n` times this one.
    """

    is_per_position = True
    reads_plain_as = Layout.FIRST
    positional = ("n",)
    aliases = ("RN", "LocalResponseNorm")

    n: Count = 5
    k: Positive = 2
    alpha: Positive = 1e-4
    beta: Number = 0.75

    def check(self, x: Tensor) -> None:
        self.require_map(x)

    def also_keeps(self, x: Tensor) -> int:
        return 3 * prod(x.shape)

    def scratch(self, x: Tensor) -> int:
        return 2 * prod(x.shape)

    def module(self, x: Tensor) -> Module:
        return Module(
            "LocalResponseNorm", self.n, k=self.k, alpha=self.alpha, beta=self.beta
        )


class Norm(Layer):
    eps: Positive = 1e-5
    affine: Flag = True
    init: Initialiser = None

    @property
    def has_weights(self) -> bool:
        return self.affine is not False or type(self).buffers is not Layer.buffers

    def check(self, x: Tensor) -> None:
        if self.init and self.init.needs_matrix:
            message = (
                f"{self.init} needs a matrix, and the weight of {self.kind} is a vector"
            )
            raise Misfit("value", message, "use init=zeros or init=normal(std)", x)

    def _has_bias(self) -> bool:
        return True

    def weights(self, x: Tensor) -> dict[str, Shape]:
        names = ["weight", "bias"] if self._has_bias() else ["weight"]
        return dict.fromkeys(names if self.affine else [], (x.features,))

    def _module(self, target: str, *arguments: Any, **keywords: Any) -> Module:
        eps = unless(self.argument_fields["eps"].default, self.eps)
        return Module(target, *arguments, eps=eps, **keywords).starting(self.init)


class RunningNorm(Norm):
    reads_plain_as = Layout.FIRST
    momentum: Momentum = 0.1
    track_running_stats: Flag = True

    def check(self, x: Tensor) -> None:
        super().check(x)
        if x.is_map:
            self.require_map(x)

    def buffers(self, x: Tensor) -> dict[str, Shape]:
        if not self.track_running_stats:
            return {}
        return {
            "running_mean": (x.features,),
            "running_var": (x.features,),
            "num_batches_tracked": (),
        }

    def _running_module(self, name: str, x: Tensor, default: bool) -> Module:
        last = x.layout is Layout.LAST
        return self._module(
            f"FeaturesLast{name}" if last else f"nn.{name}{max(x.rank, 1)}d",
            x.features,
            momentum=unless(0.1, self.momentum),
            affine=unless(default, self.affine),
            track_running_stats=unless(default, self.track_running_stats),
        )

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        """As in inference, where running statistics make the positions independent."""
        return [per_position(x)] if self.track_running_stats else []


class BN(RunningNorm):
    """Batch normalisation, with PyTorch's options. `momentum=none` weighs all batches equally."""

    aliases = ("BatchNorm",)

    def module(self, x: Tensor) -> Module:
        return self._running_module("BatchNorm", x, default=True)


class InstanceNorm(RunningNorm):
    """Normalises each feature of each sample over its positions, with PyTorch's options."""

    stem = "norm"

    affine: Flag = False
    track_running_stats: Flag = False

    def check(self, x: Tensor) -> None:
        super().check(x)
        if known(x.positions) and x.positions == 1:
            message = (
                f"InstanceNorm needs two positions or more, and {x.describe()} has one"
            )
            raise Misfit("too-small", message, result=x)

    def module(self, x: Tensor) -> Module:
        return self._running_module("InstanceNorm", x, default=False)


class GN(Norm):
    """Group normalisation: the features are split into `groups`, each normalised over all positions."""

    reads_plain_as = Layout.FIRST
    positional = ("groups",)
    aliases = ("GroupNorm",)

    groups: Count

    def check(self, x: Tensor) -> None:
        super().check(x)
        self.require_multiple(x.features, "features", self.groups, "groups", x)
        if known(x.shape, self.groups) and x.features * x.positions == self.groups:
            message = (
                f"each of the {self.groups} groups of GN would hold one value of {x}"
            )
            raise Misfit("too-small", message, "use fewer groups", x)

    def module(self, x: Tensor) -> Module:
        target = "FeaturesLastGroupNorm" if x.layout is Layout.LAST else "nn.GroupNorm"
        return self._module(
            target, self.groups, x.features, affine=unless(True, self.affine)
        )


class LN(Norm):
    """Layer normalisation over the features of each position. `affine` is PyTorch's `elementwise_affine`."""

    is_per_position = True
    reads_plain_as = Layout.LAST
    aliases = ("LayerNorm",)

    bias: Flag = True

    def _has_bias(self) -> bool:
        return self.bias

    def module(self, x: Tensor) -> Module:
        return self._module(
            "ChannelsFirstLayerNorm" if x.is_map else "nn.LayerNorm",
            x.features,
            elementwise_affine=unless(True, self.affine),
            bias=unless(True, self.bias),
        )


class RMSNorm(Norm):
    """Divides the features of each position by their root mean square. `eps=none` is the dtype's epsilon.

    It then multiplies by `offset + weight`, which starts at 1. Gemma has `offset=1`.
    """

    is_per_position = True
    reads_plain_as = Layout.LAST
    stem = "norm"

    eps: MaybePositive = None  # type: ignore[assignment]
    offset: Number = 0

    def check(self, x: Tensor) -> None:
        super().check(x)
        if self.offset and not self.affine:
            message = (
                "`offset` is added to the weight, and with affine=false there is none"
            )
            raise Misfit("value", message, "leave out one of them", x)

    def _has_bias(self) -> bool:
        return False

    def module(self, x: Tensor) -> Module:
        if self.offset:
            dim = unless(-1, 1 if x.is_map else -1)
            return self._module(
                "OffsetRMSNorm", x.features, offset=self.offset, dim=dim
            )
        target = "ChannelsFirstRMSNorm" if x.is_map else "nn.RMSNorm"
        return self._module(
            target, x.features, elementwise_affine=unless(True, self.affine)
        )


class L2Norm(Layer):
    """Divides the features of each position by their Euclidean length, or by `eps` if that is larger."""

    is_per_position = True
    reads_plain_as = Layout.PLAIN
    stem = "l2_norm"

    eps: Positive = 1e-12

    def check(self, x: Tensor) -> None:
        if not x.shape:
            self.require_layout(x)

    def formula(self, x: Tensor) -> Formula:
        eps = unless(1e-12, self.eps)
        return Formula.call("F.normalize", dim=x.feature_axis, eps=eps)


LAYERS: tuple[type[Layer], ...] = (LRN, BN, LN, RMSNorm, GN, InstanceNorm, L2Norm)
