"""The forms of the rotary position encoding, which `Attention` and `rope` share."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from archdsl.diagnostics.words import counted
from archdsl.layers.arguments import optional, positive
from archdsl.layers.base import Layer, Misfit, spec_text
from archdsl.layers.tensor import Tensor, differ
from archdsl.symbols import known, same


def _numbers(value: Any) -> Any:
    try:
        if isinstance(value, tuple) and value:
            return tuple(map(positive, value))
    except ValueError:
        pass
    raise ValueError("a list of numbers above 0")


MaybeNumbers = Annotated[tuple[float, ...] | None, optional(_numbers)]
Scaling = Literal["linear", "llama3", "yarn", "longrope"]

_NEEDED = {
    "linear": (),
    "llama3": ("length",),
    "yarn": ("length",),
    "longrope": ("length", "short", "long"),
}
_USED_BY = {
    "length": ("llama3", "yarn", "longrope"),
    "ramp": ("llama3", "yarn"),
    "truncate": ("yarn",),
    "short": ("longrope",),
    "long": ("longrope",),
}


class Rotary(NamedTuple):
    """The options that the reference of `Attention` describes, without their prefix."""

    base: Any
    features: Any = None
    interleaved: Any = False
    scaling: Scaling = "linear"
    factor: Any = 1
    length: Any = None
    ramp: Any = None
    truncate: Any = True
    short: Any = None
    long: Any = None
    gain: Any = None

    @classmethod
    def of(cls, layer: Layer, base: Any, prefix: str = "") -> "Rotary":
        return cls(base, *(getattr(layer, prefix + name) for name in cls._fields[1:]))

    def given(self) -> list[str]:
        """The options that are not at their defaults."""
        defaults = self._field_defaults.items()
        return [
            name for name, value in defaults if not same(getattr(self, name), value)
        ]

    def check(self, layer: Layer, features: int, result: Tensor, prefix: str) -> None:
        def refuse(message: str) -> Misfit:
            return Misfit("value", message, result=result)

        scaling = f"{prefix}scaling={spec_text(self.scaling)}"
        for name in _NEEDED[self.scaling]:
            if getattr(self, name) is None:
                raise refuse(f"{scaling} needs `{prefix}{name}`")
        for name in self.given():
            if self.scaling not in _USED_BY.get(name, _NEEDED):
                raise refuse(f"`{prefix}{name}` has no use with {scaling}")
        if self.ramp and (len(self.ramp) != 2 or self.ramp[0] >= self.ramp[1]):
            raise refuse(f"`{prefix}ramp` must be two numbers, the smaller first")
        if self.scaling == "yarn" and self.base <= 1:
            raise refuse(f"{scaling} needs a base above 1")
        if self.scaling == "longrope" and self.length == 1:
            raise refuse(f"{scaling} needs a `{prefix}length` above 1")
        dim = features if self.features is None else self.features
        if known(dim, features) and dim > features:
            raise refuse(
                f"`{prefix}features` is {dim}, but a head has {features} features"
            )
        layer.require_multiple(dim, "features a head", 2, "halves for rope", result)
        for name in ("short", "long"):
            if (factors := getattr(self, name)) and differ(len(factors), dim // 2):
                raise refuse(
                    f"`{prefix}{name}` has {counted(len(factors), 'number')}, "
                    f"but needs one for each of {dim // 2} pairs of features"
                )

    def stretch(self, features: int) -> tuple[Any, ...]:
        """The arguments of the helper that scales the rates, which `scaling` names."""
        if self.scaling == "llama3":
            return self.factor, self.length, *(self.ramp or (1, 4))
        if self.scaling == "yarn":
            return self.factor, *self._yarn_pairs(features)
        return self.length, self.short, self.long

    def _yarn_pairs(self, features: int) -> tuple[float, float]:
        """The numbers of the pairs that turn as often in `length` as the ramp's two ends say."""
        dim = features if self.features is None else self.features
        last, first = (
            dim / 2 * math.log(self.length / (2 * math.pi * turns), self.base)
            for turns in self.ramp or (1, 32)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        return first, last + 0.001 if first == last else last

    def amplitude(self) -> Any:
        """What the rotated features are multiplied by."""
        if self.gain is not None:
            return self.gain
        if self.scaling in ("linear", "llama3") or self.factor <= 1:
            return 1
        if self.scaling == "yarn":
            return 1 + 0.1 * math.log(self.factor)
        return math.sqrt(1 + math.log(self.factor, self.length))
