"""A mixture of experts."""

from math import prod

from archdsl import limits
from archdsl.layers.arguments import Count, Flag, Initialiser
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor
from archdsl.symbols import known


class MoE(Layer):
    """A mixture of `experts` copies of `expert`, which is a block or a chain that works on a vector.

    `gate`, a `Linear` without bias, and a softmax give each position a share for each expert. The
    result is the sum of its best `top_k` experts, weighted by their shares, which `normalise` first
    scales to add up to 1. Only those experts run, and only they count as MACs and as active
    parameters. The copies are `experts.0`, `experts.1` and so on. `init` is the gate's.
    """

    is_per_position = True
    leading_arguments = ("expert",)
    positional = ("experts", "top_k")
    stem = "moe"
    reads_plain_as = Layout.LAST

    experts: Count
    top_k: Count
    normalise: Flag = True
    init: Initialiser = None

    def check(self, x: Tensor) -> None:
        if not x.is_vector:
            self.require_features_last(x)
        if known(self.experts) and self.experts > limits.EXPERTS:
            message = (
                f"MoE has {self.experts:,} experts: the limit is {limits.EXPERTS:,}"
            )
            raise Misfit("limit", message)
        if known(self.experts, self.top_k) and self.top_k > self.experts:
            message = f"MoE cannot choose {self.top_k} of {self.experts} experts"
            raise Misfit("value", message)

    def weights(self, x: Tensor) -> dict[str, Shape]:
        """The gate's. Wiring adds those of the experts, and their MACs."""
        return {"gate.weight": (self.experts, x.features)}

    def for_each_expert(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """The keys of all the experts, given those of one."""
        return {
            f"experts.{number}.{key}": shape
            for number in range(self.experts)
            for key, shape in shapes.items()
        }

    def macs(self, x: Tensor) -> int:
        return prod(x.shape) * self.experts

    def also_keeps(self, x: Tensor) -> int:
        return 2 * self.top_k * prod(x.shape)

    def gate(self, x: Tensor) -> Module:
        return Module("nn.Linear", x.features, self.experts, bias=False).starting(
            self.init
        )

    def module(self, x: Tensor) -> Module:
        """The module's call without its first arguments, the gate and the experts."""
        return Module(
            "MixtureOfExperts", top_k=self.top_k, normalise=unless(True, self.normalise)
        )


LAYERS: tuple[type[Layer], ...] = (MoE,)
