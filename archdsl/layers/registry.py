"""Every layer by name. Checking, generating code and the docs all read this one table."""

from typing import NamedTuple

from archdsl.layers import (
    activation,
    attention,
    convolution,
    embedding,
    linear,
    merge,
    noise,
    normalisation,
    pooling,
    rearrange,
    recurrent,
    resize,
)
from archdsl.layers.base import Layer

FAMILIES = (
    convolution,
    linear,
    pooling,
    normalisation,
    activation,
    noise,
    rearrange,
    resize,
    embedding,
    attention,
    recurrent,
    merge,
)


class Entry(NamedTuple):
    """What a name stands for: `CNN` is `Conv` with `relu`, and `Dense` is plain `Linear`."""

    layer: type[Layer]
    relu: bool = False

    @property
    def name(self) -> str:
        return self.relu and self.layer.with_relu or self.layer.__name__


LAYERS: list[type[Layer]] = []
NAMES: set[str] = set()
_BY_LOWER_NAME: dict[str, Entry] = {}


def names_of(layer: type[Layer]) -> list[str]:
    return [
        layer.__name__,
        *layer.aliases,
        *([layer.with_relu] if layer.with_relu else []),
    ]


def add(layer: type[Layer]) -> None:
    LAYERS.append(layer)
    for name in names_of(layer):
        NAMES.add(name)
        _BY_LOWER_NAME[name.lower()] = Entry(layer, relu=name == layer.with_relu)


def find(name: str) -> Entry | None:
    """The layer of this name, in any letter case."""
    return _BY_LOWER_NAME.get(name.lower())


for _family in FAMILIES:
    for _layer in _family.LAYERS:
        add(_layer)
