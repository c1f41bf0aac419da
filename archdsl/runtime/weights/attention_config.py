"""The settings in `config.json` that say what attention computes, beyond one argument's value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from archdsl.analysis.published import keys
from archdsl.layers.base import spec_text
from archdsl.layers.rotary import Rotary
from archdsl.runtime.weights.config import (
    NO_COUNTERPART,
    ConfigValue,
    Loaded,
    Setting,
    names_of,
)
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.sources import Config


class LayerTypes(BaseModel):
    """Which layers have no window, if the config does not list `layer_types`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    full_first: ConfigValue = ConfigValue()
    """So many layers at the start."""
    full_every: ConfigValue = ConfigValue()
    """The last of each so many layers."""

    def read(self, config: Config, depth: int) -> list[str]:
        if isinstance(listed := config.get("layer_types"), list):
            return listed
        first, period = (
            _count(each, config) for each in (self.full_first, self.full_every)
        )
        return [
            "full_attention"
            if number < first or (period and (number + 1) % period == 0)
            else "sliding_attention"
            for number in range(depth)
        ]


def _count(entry: ConfigValue, config: Config) -> int:
    said, value = entry.read(config)
    if not isinstance(value, int | None):
        raise WeightsError(f"in config.json, {said}, which is not a number of layers")
    return value or 0


class WindowSetting(Setting):
    """The setting limits how far attention looks, in the layers that are sliding."""

    check: Literal["window"]
    switch: str | None = None
    """The key of a flag without which no layer has a window."""

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, window = self.read(config)
        if self.switch and not config.get(self.switch):
            said, window = f"{self.switch} is off", None
        layers = net.attention()
        lengths = [node.x.positions for node in layers]
        if isinstance(trained := config.get("max_position_embeddings"), int):
            lengths.append(trained)
        longest = max(lengths, default=0)
        full = net.of_type("full_attention", config).attention()
        wrong = defaultdict(list)
        for node, layer in layers.items():
            wanted = window if isinstance(window, int) and node not in full else None
            # A window that covers the longest input changes nothing.
            if min(wanted or longest, longest) != min(layer.window or longest, longest):
                reason = "a layer's type is full_attention" if node in full else said
                wrong[reason, wanted].append(node)
        for (reason, wanted), nodes in wrong.items():
            yield f"{reason}: set Attention(window={spec_text(wanted)}) for {names_of(nodes)}"


class ScaleSetting(Setting):
    """Scores are divided by the square root of the setting, or without it of a head's features."""

    check: Literal["scale"]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        if not (value is None or (isinstance(value, int | float) and value > 0)):
            yield f"{said}: {NO_COUNTERPART}"
            return
        wanted, wrong = value and value**-0.5, []
        for node, layer in net.attention().items():
            usual = layer.head_features(node.x) ** -0.5
            if not math.isclose(layer.scale or usual, wanted or usual):
                wrong.append(node)
        if wrong:
            yield f"{said}: set Attention(scale={spec_text(wanted)}) for {names_of(wrong)}"


class RotarySetting(Setting):
    """The setting is an object that says how much of a head is rotated, and how that is stretched."""

    check: Literal["rotary"]
    partial: bool = False
    """Whether the family can rotate only a part of each head."""

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        given = keys.with_rotary(config, value if isinstance(value, Mapping) else {})
        if not self.partial and (share := given.get("partial_rotary_factor")) not in (
            None,
            1,
        ):
            yield f"partial_rotary_factor is {share}, but this family rotates whole heads"
            return
        wrong = defaultdict(list)
        for node, layer in net.attention().items():
            features = layer.head_features(node.x)
            if layer.rope is None:
                continue
            try:
                wanted = keys.rotary(layer.rope, features, given)
                if _effect(wanted, features) == _effect(layer.rotary, features):
                    continue
            except (LookupError, TypeError, ValueError, ArithmeticError):
                yield f"{said}: {NO_COUNTERPART}"
                return
            options = ", ".join(
                f"rope_{name}={spec_text(getattr(wanted, name))}"
                for name in dict.fromkeys([*wanted.given(), *layer.rotary.given()])
            )
            wrong[options].append(node)
        for options, nodes in wrong.items():
            yield f"{said}: set Attention({options}) for {names_of(nodes)}"


def _effect(rotary: Rotary, features: int) -> object:
    """A key that is equal for rotary options that compute the same, however they are spelled."""
    stretch = rotary.factor if rotary.scaling == "linear" else rotary.stretch(features)
    return (
        rotary.features or features,
        rotary.interleaved,
        rotary.scaling,
        stretch,
        rotary.amplitude(),
    )
