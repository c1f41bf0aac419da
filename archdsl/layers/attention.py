"""Multi-head attention."""

from archdsl.layers.arguments import (
    Count,
    Flag,
    Initialiser,
    MaybeCount,
    MaybePositive,
    Probability,
)
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Module, unless
from archdsl.layers.tensor import Layout, Shape, Tensor, differ


class Attention(Layer):
    """Multi-head attention over all positions of a features-last tensor.

    Keys and values come from `context` if it is given, and have `kv_heads` heads. Keys where
    `mask` is 0 are ignored. `rope` is the base of a rotary encoding that pairs the two halves
    of a head. Its submodules are `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    """

    reads_plain_as = Layout.LAST
    positional = ("heads",)
    named_inputs = optional_inputs = ("context", "mask")
    stem = "attn"

    heads: Count
    kv_heads: MaybeCount = None
    causal: Flag = False
    rope: MaybePositive = None
    bias: Flag = True
    dropout: Probability = 0
    init: Initialiser = None

    def check(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> None:
        self.require_features_last(x)
        self.require_multiple(x.features, "features", self.heads, "heads", x)
        if self.kv_heads is not None:
            self.require_multiple(
                self.heads, "heads", self.kv_heads, "groups (kv_heads)", x
            )
        if self.rope is not None:
            self.require_multiple(
                x.features // self.heads, "features a head", 2, "halves for rope", x
            )
        keys = context or x
        self.require_features_last(keys)
        if mask and (
            len(mask.shape) != keys.rank or any(map(differ, mask.shape, keys.spatial))
        ):
            message = f"the mask of Attention is {mask}, not one value for each position of {keys}"
            raise Misfit("shape-mismatch", message, result=x)
        if context and (self.rope is not None or self.causal):
            message = "`causal` and `rope` compare positions in one sequence, so they cannot take a context"
            raise Misfit("value", message, result=x)

    def _projections(self, x: Tensor, context: Tensor | None) -> dict[str, Shape]:
        width = x.features
        shared = (
            width // self.heads * (self.kv_heads or self.heads),
            (context or x).features,
        )
        return {
            "q_proj": (width, width),
            "k_proj": shared,
            "v_proj": shared,
            "o_proj": (width, width),
        }

    def weights(
        self, x: Tensor, context: Tensor | None = None, **_: Tensor
    ) -> dict[str, Shape]:
        weights = {}
        for name, shape in self._projections(x, context).items():
            weights[f"{name}.weight"] = shape
            if self.bias:
                weights[f"{name}.bias"] = shape[:1]
        return weights

    def macs(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> int:
        queries, keys = x.positions, (context or x).positions
        out, fan_in = self._projections(x, context)["k_proj"]
        return 2 * (
            queries * x.features**2 + keys * out * fan_in + queries * keys * x.features
        )

    def also_keeps(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> int:
        """Queries, keys, values and the heads' results. The fused kernel keeps no scores."""
        keys = (context or x).positions * self._projections(x, context)["k_proj"][0]
        return 2 * (x.positions * x.features + keys)

    def footprint(self, x: Tensor, **_: Tensor) -> None:
        return None

    def arithmetic(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> str:
        terms = [
            f"({fan_in}+1)×{out}" if self.bias else f"{fan_in}×{out}"
            for out, fan_in in self._projections(x, context).values()
        ]
        return (
            f"4×{terms[0]}" if terms[0] == terms[1] else f"2×{terms[0]} + 2×{terms[1]}"
        )

    def module(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> Module:
        return Module(
            "MultiHeadAttention",
            x.features,
            self.heads,
            kv_heads=unless(None, self.kv_heads),
            context_dim=unless(None, context.features if context else None),
            causal=unless(False, self.causal),
            rope=unless(None, self.rope),
            bias=unless(True, self.bias),
            dropout=unless(0, self.dropout),
        ).starting(self.init)


LAYERS: tuple[type[Layer], ...] = (Attention,)
