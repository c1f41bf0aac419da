"""Multi-head attention."""

from typing import Annotated, Any

from archdsl.layers.arguments import (
    Count,
    Flag,
    Initialiser,
    MaybeCount,
    MaybePositive,
    Number,
    Positive,
    Probability,
    shapes_differ,
)
from archdsl.layers.axis_maps import KEYS, AxisMap, broadcast_to
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.fields import Validator
from archdsl.layers.functions.base import fits_into
from archdsl.layers.lowering import Module, unless
from archdsl.layers.rotary import MaybeNumbers, Rotary, Scaling
from archdsl.layers.tensor import Layout, Shape, Tensor, shape_text
from archdsl.symbols import kind_of, same


def _biases(value: Any) -> Any:
    is_letters = isinstance(value, str) and value and set(value) <= set("qkvo")
    if not (is_letters or kind_of(value) is bool):
        raise ValueError('true, false, or the projections that have one, as in "qkv"')
    return value


class Attention(Layer):
    """Multi-head attention over all positions of a features-last tensor.

    Its submodules are `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    | Argument | Meaning |
    |---|---|
    | `head_dim` | The features of a head. By default the heads share out those of the input. |
    | `context`, `kv_heads` | Keys and values come from `context`, and have `kv_heads` heads. |
    | `bias` | `true`, `false`, or the projections that have one: Qwen2 has `"qkv"`. |
    | `mask` | One value for each key, or queries×keys. Keys where it is 0 are ignored. |
    | `window` | A query sees the keys fewer than `window` positions away, its own included. |
    | `scale` | The factor on the scores, by default `1/√head_dim`. |
    | `softcap` | A score `s` becomes `softcap·tanh(s / softcap)`. |
    | `score_bias` | A tensor that is then added: heads×queries×keys, or what broadcasts to that. |
    | `qk_norm` | Each head's queries and keys pass an `RMSNorm`: `q_norm` and `k_norm`. |
    | `norm_eps`, `norm_offset` | The `eps` and `offset` of those norms. |
    | `rope` | The base of a rotary encoding, which comes after that norm. |
    | `rope_features` | Only so many features, at the start of each head, are rotated. |
    | `rope_interleaved` | It pairs neighbouring features, not the two halves. |
    | `rope_gain` | The factor on the rotated features. By default it is the scaling's published one. |

    `rope_scaling` stretches an encoding that was trained on `rope_length` positions to
    `rope_factor` times as many. The `dynamic` and `proportional` scalings of transformers are refused.

    - `"linear"`: every pair of features turns `rope_factor` times slower. It needs no `rope_length`.
    - `"llama3"`: pairs that turn fewer than `rope_ramp[0]` times in `rope_length` positions are
      slowed, and those above `rope_ramp[1]` are not. The default is `[1, 4]`.
    - `"yarn"`: likewise, with `[1, 32]`. The ramp's ends are rounded to whole pairs unless
      `rope_truncate=false`.
    - `"longrope"`: each pair is slowed by its number in `rope_short`, or in `rope_long` if the
      input is longer than `rope_length`.
    """

    reads_plain_as = Layout.LAST
    positional = ("heads",)
    named_inputs = optional_inputs = ("context", "mask", "score_bias")
    stem = "attn"

    heads: Count
    head_dim: MaybeCount = None
    kv_heads: MaybeCount = None
    causal: Flag = False
    window: MaybeCount = None
    scale: MaybePositive = None
    softcap: MaybePositive = None
    qk_norm: Flag = False
    norm_eps: Positive = 1e-6
    norm_offset: Number = 0
    rope: MaybePositive = None
    rope_features: MaybeCount = None
    rope_interleaved: Flag = False
    rope_scaling: Scaling = "linear"
    rope_factor: Positive = 1
    rope_length: MaybeCount = None
    rope_ramp: MaybeNumbers = None
    rope_truncate: Flag = True
    rope_short: MaybeNumbers = None
    rope_long: MaybeNumbers = None
    rope_gain: MaybePositive = None
    bias: Annotated[bool | str, Validator(_biases)] = True
    dropout: Probability = 0
    init: Initialiser = None

    @property
    def rotary(self) -> Rotary:
        return Rotary.of(self, self.rope, "rope_")

    def head_features(self, x: Tensor) -> int:
        return x.features // self.heads if self.head_dim is None else self.head_dim

    def check(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        score_bias: Tensor | None = None,
    ) -> None:
        self.require_features_last(x)
        if self.head_dim is None:
            self.require_multiple(x.features, "features", self.heads, "heads", x)
        if self.kv_heads is not None:
            self.require_multiple(
                self.heads, "heads", self.kv_heads, "groups (kv_heads)", x
            )
        keys = context or x
        if keys.layout is not Layout.PLAIN or not keys.rank:
            self.require_features_last(keys)
        scores = (self.heads, x.positions, keys.positions)
        forms = (keys.spatial, scores[1:], (1, keys.positions))
        if mask and all(shapes_differ(mask.shape, form) for form in forms):
            message = f"the mask of Attention is {mask}, not one value for each position of {keys}"
            help = f"give it {shape_text(keys.spatial)} values, or {shape_text(scores[1:])} for queries×keys"
            raise Misfit("shape-mismatch", message, help, x)
        if score_bias and not fits_into(score_bias.shape, scores):
            message = f"`score_bias` is {score_bias}, but heads×queries×keys is {shape_text(scores)}"
            raise Misfit("shape-mismatch", message, result=x)
        if context and (
            self.rope is not None or self.window is not None or self.causal
        ):
            message = (
                "`causal`, `window` and `rope` compare positions in one sequence, "
                "so they cannot take a context"
            )
            raise Misfit("value", message, result=x)
        if self.rope is not None:
            self.rotary.check(self, self.head_features(x), x, "rope_")
        elif options := self.rotary.given():
            message = f"`rope_{options[0]}` has no use without `rope`"
            raise Misfit("value", message, "give the base, as in rope=10_000", x)

    def _projections(self, x: Tensor, context: Tensor | None) -> dict[str, Shape]:
        inner = self._inner_features(x)
        keys = inner if self.kv_heads is None else self.head_features(x) * self.kv_heads
        shared = keys, (context or x).features
        return {
            "q_proj": (inner, x.features),
            "k_proj": shared,
            "v_proj": shared,
            "o_proj": (x.features, inner),
        }

    def _inner_features(self, x: Tensor) -> int:
        return x.features if self.head_dim is None else self.head_dim * self.heads

    def _has_bias(self, projection: str) -> bool:
        return projection[0] in self.bias if isinstance(self.bias, str) else self.bias

    def weights(
        self, x: Tensor, context: Tensor | None = None, **_: Tensor
    ) -> dict[str, Shape]:
        weights = {}
        for name, shape in self._projections(x, context).items():
            weights[f"{name}.weight"] = shape
            if self._has_bias(name):
                weights[f"{name}.bias"] = shape[:1]
        if self.qk_norm:
            weights["q_norm.weight"] = weights["k_norm.weight"] = (
                self.head_features(x),
            )
        return weights

    def macs(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> int:
        queries, keys = x.positions, (context or x).positions
        inner = self._inner_features(x)
        out, fan_in = self._projections(x, context)["k_proj"]
        return 2 * (queries * inner * (x.features + keys) + keys * out * fan_in)

    def also_keeps(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> int:
        """Queries, keys, values and the heads' results. The fused kernel keeps no scores."""
        shapes, length = self._projections(x, context), (context or x).positions
        both = x.positions * shapes["q_proj"][0] + length * shapes["k_proj"][0]
        scores = 0 if self.softcap is None else self.heads * x.positions * length
        return (3 if self.qk_norm else 2) * both + 2 * scores

    def axis_maps(self, x: Tensor, **named: Tensor) -> list[AxisMap]:
        if x.rank > 1:
            return []
        maps: list[AxisMap] = [(0, None)]
        for name, given in named.items():
            if name == "context":
                maps.append((KEYS, None) if given.rank == 1 else ())
            else:
                maps.append(broadcast_to(given.shape, (None, 0, KEYS)))
        return maps

    def footprint(self, x: Tensor, **_: Tensor) -> None:
        return None

    def arithmetic(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> str:
        terms = [
            f"({fan_in}+1)×{out}" if self._has_bias(name) else f"{fan_in}×{out}"
            for name, (out, fan_in) in self._projections(x, context).items()
        ]
        terms += [str(self.head_features(x))] * (2 if self.qk_norm else 0)
        return " + ".join(
            term if terms.count(term) == 1 else f"{terms.count(term)}×{term}"
            for term in dict.fromkeys(terms)
        )

    def module(self, x: Tensor, context: Tensor | None = None, **_: Tensor) -> Module:
        return Module(
            "MultiHeadAttention",
            x.features,
            self.heads,
            head_size=unless(None, self.head_dim),
            kv_heads=unless(None, self.kv_heads),
            context_dim=unless(None, context.features if context else None),
            causal=unless(False, self.causal),
            window=unless(None, self.window),
            scale=unless(None, self.scale),
            softcap=unless(None, self.softcap),
            **self._norm_options(),
            **self._rotary_options(self.head_features(x)),
            **self._bias_options(),
            dropout=unless(0, self.dropout),
        ).starting(self.init)

    def _norm_options(self) -> dict[str, Any]:
        if not self.qk_norm:
            return {}
        return {"norm_eps": self.norm_eps, "norm_offset": unless(0, self.norm_offset)}

    def _rotary_options(self, features: int) -> dict[str, Any]:
        rotary = self.rotary
        gain = rotary.amplitude()
        dim = (
            features
            if rotary.features is None and not same(gain, 1)
            else rotary.features
        )
        options = {
            "rope": unless(None, rotary.base),
            "rope_dim": unless(None, dim),
            "rope_gain": unless(1, gain),
            "interleaved": unless(False, rotary.interleaved),
        }
        if rotary.scaling == "linear":
            return options | {"rope_factor": unless(1, rotary.factor)}
        return options | {rotary.scaling: rotary.stretch(features)}

    def _bias_options(self) -> dict[str, Any]:
        if not isinstance(self.bias, str):
            return {"bias": unless(True, self.bias)}
        missing = tuple(f"{name}_proj" for name in "qkvo" if name not in self.bias)
        return {"without_bias": unless((), missing)}


LAYERS: tuple[type[Layer], ...] = (Attention,)
