"""Layers that make tokens, mark their places, or pick one."""

from typing import Annotated, Literal

from archdsl.layers.arguments import (
    Count,
    Initialiser,
    Integer,
    MaybeCount,
    optional,
    whole,
)
from archdsl.layers.axis_maps import AxisMap, Last, Running, Sliding, kept
from archdsl.layers.base import Layer, Misfit
from archdsl.layers.functions.base import require_places
from archdsl.layers.lowering import Formula, Module, unless
from archdsl.layers.tensor import DType, Layout, Shape, Tensor, differ
from archdsl.symbols import known


class Embed(Layer):
    """A learned vector of `dim` features for each of `vocab` token ids.

    The vector of the id `padding_idx` starts as zeros, and looking it up does not train it.
    """

    reads_plain_as = Layout.PLAIN
    needs_batch = False
    positional = ("vocab", "dim")
    takes_ids = True

    vocab: Count
    dim: Count
    padding_idx: Annotated[int | None, optional(whole(0))] = None
    init: Initialiser = None

    def check(self, x: Tensor) -> None:
        if x.dtype is not DType.INTEGER:
            message = f"Embed needs token ids, but gets {x.describe()}"
            raise Misfit("layout", message, "start the net with Ids(length=…)")
        require_places(self.kind, x, self.vocab, f"its {self.vocab} ids")
        if self.padding_idx is None:
            return
        if known(self.padding_idx, self.vocab) and self.padding_idx >= self.vocab:
            message = f"padding_idx={self.padding_idx} is outside the {self.vocab} ids, which count from 0"
            raise Misfit("value", message, result=self.output(x))
        if self.init:
            message = "`init` would overwrite the zeros of `padding_idx`"
            raise Misfit("value", message, "leave out one of them", self.output(x))

    def output(self, x: Tensor) -> Tensor:
        return Tensor((*x.shape, self.dim), Layout.LAST)

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (self.vocab, self.dim)}

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x)]

    def module(self, x: Tensor) -> Module:
        return Module(
            "nn.Embedding",
            self.vocab,
            self.dim,
            padding_idx=unless(None, self.padding_idx),
        ).starting(self.init)


class PosEmbed(Layer):
    """Adds a learned vector to each of up to `max_len` positions; by default, as many as arrive.

    After `Tokens` a position is a place in the map, so no other length is accepted.
    """

    reads_plain_as = Layout.LAST
    positional = ("max_len",)
    stem = "pos_embed"
    keeps = "nothing"

    max_len: MaybeCount = None
    init: Initialiser = None

    def _length(self, x: Tensor) -> int:
        return x.positions if self.max_len is None else self.max_len

    def check(self, x: Tensor) -> None:
        self.require_features_last(x, ranks=[1])
        length = self._length(x)
        if differ(length, x.positions) and (x.patches or x.positions > length):
            message = f"PosEmbed holds {length} positions, but gets {x.positions}"
            raise Misfit(
                "shape-mismatch", message, "leave out its length to follow the input", x
            )

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (self._length(x), x.features)}

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(Running(0), None)]

    def module(self, x: Tensor) -> Module:
        exact = unless(False, x.patches)
        return Module(
            "PositionEmbedding", self._length(x), x.features, exact=exact
        ).starting(self.init)


class Sinusoid(Layer):
    """Adds the Transformer's fixed encoding of each position to tokens of `dim` features.

    With `of="value"` it turns a time step, a vector of one number, into `dim` features:
    the sines, then the cosines.
    """

    reads_plain_as = Layout.LAST
    positional = ("dim",)

    dim: MaybeCount = None
    of: Literal["position", "value"] = "position"

    def check(self, x: Tensor) -> None:
        if self.of == "position":
            self.require_features_last(x, ranks=[1])
            if self.dim is not None and differ(self.dim, x.features):
                message = f"Sinusoid adds {self.dim} features to tokens that have {x.features}"
                raise Misfit(
                    "shape-mismatch",
                    message,
                    "leave out its size to follow the input",
                    x,
                )
        elif self.dim is None:
            raise Misfit(
                "value",
                'Sinusoid(of="value") needs its size',
                'write Sinusoid(128, of="value")',
            )
        elif not x.is_vector or differ(x.features, 1):
            message = (
                f'Sinusoid(of="value") needs a time step, [1], but gets {x.describe()}'
            )
            raise Misfit("layout", message, result=self.output(x))
        result = self.output(x)
        self.require_multiple(
            result.features, "features", 2, "halves, for sines and cosines", result
        )

    def output(self, x: Tensor) -> Tensor:
        return x if self.of == "position" or self.dim is None else Tensor((self.dim,))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(Running(0), None)] if self.of == "position" else []

    def formula(self, x: Tensor) -> Formula:
        if self.of == "position":
            return Formula("add_sinusoids({0})")
        return Formula("encode_time_step({0}, {dim})", dim=self.dim)


class ClassToken(Layer):
    """Puts one learned token before the others."""

    reads_plain_as = Layout.LAST
    stem = "class_token"
    keeps = "nothing"

    init: Initialiser = None

    def check(self, x: Tensor) -> None:
        self.require_features_last(x, ranks=[1])

    def output(self, x: Tensor) -> Tensor:
        return x.resized(spatial=[x.positions + 1])

    def weights(self, x: Tensor) -> dict[str, Shape]:
        return {"weight": (1, x.features)}

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(Sliding(0, before=1), None)]

    def module(self, x: Tensor) -> Module:
        return Module("PrependToken", x.features).starting(self.init)


class Select(Layer):
    """Takes token `i` as a vector. `-1` is the last."""

    reads_plain_as = Layout.LAST
    positional = ("i",)
    keeps = "nothing"
    is_view = True

    i: Integer

    def check(self, x: Tensor) -> None:
        self.require_features_last(x, ranks=[1])
        if known(self.i, x.positions) and not -x.positions <= self.i < x.positions:
            message = f"Select({self.i}) is outside the {x.positions} tokens, which count from 0"
            raise Misfit("shape-mismatch", message, result=self.output(x))

    def output(self, x: Tensor) -> Tensor:
        return Tensor((x.features,))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [(Last() if self.i == -1 else None, 0)]

    def formula(self, x: Tensor) -> Formula:
        return Formula("{0}[:, {i}]", i=self.i)


LAYERS: tuple[type[Layer], ...] = (Embed, PosEmbed, Sinusoid, ClassToken, Select)
