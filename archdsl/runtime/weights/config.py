"""Check a net against a checkpoint's `config.json`, which holds what tensors' shapes cannot show.

A map lists its family's settings. They name layers as the checkpoint does, so they hold for
any spec that takes those tensors.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph, Node
from archdsl.layers.attention import Attention
from archdsl.layers.base import spec_text
from archdsl.layers.rotary import Rotary
from archdsl.runtime.weights.patterns import is_named
from archdsl.runtime.weights.sources import Config

_ACTIVATIONS = {
    "gated-gelu": 'GELU(approx="tanh")',
    "gated-relu": "ReLU",
    "gated-silu": "SiLU",
    "gelu": "GELU",
    "gelu_python": "GELU",
    "gelu_new": 'GELU(approx="tanh")',
    "gelu_fast": 'GELU(approx="tanh")',
    "gelu_accurate": 'GELU(approx="tanh")',
    "gelu_python_tanh": 'GELU(approx="tanh")',
    "gelu_pytorch_tanh": 'GELU(approx="tanh")',
    "hardswish": "Hardswish",
    "leaky_relu": "LeakyReLU",
    "mish": "Mish",
    "quick_gelu": "QuickGELU",
    "relu": "ReLU",
    "relu6": "ReLU6",
    "sigmoid": "Sigmoid",
    "silu": "SiLU",
    "swish": "SiLU",
    "tanh": "Tanh",
}
_NO_COUNTERPART = "no layer of archdsl does that"

Value = bool | int | float | str


class Loaded:
    """A net, and the checkpoint's name for each of its tensors that the checkpoint has."""

    def __init__(self, graph: Graph, origins: Mapping[str, str]) -> None:
        self.graph, self._origins = graph, origins

    def origins(self, node: Node) -> list[str]:
        names = (f"{node.module}.{name}" for name in node.weights)
        return [self._origins[name] for name in names if name in self._origins]

    def layers(self, patterns: list[str]) -> list[Node]:
        """Those that take tensors from the checkpoint's layers of these names, at any depth."""
        patterns = [*patterns, *(f"**.{pattern}" for pattern in patterns)]
        return [
            node
            for node in self.graph.nodes
            if any(is_named(name, patterns) for name in self.origins(node))
        ]

    def attention(self) -> dict[Node, Attention]:
        nodes = self.graph.nodes
        return {node: node.layer for node in nodes if isinstance(node.layer, Attention)}


class _Setting(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    keys: list[str] = []
    """Its spellings in `config.json`, of which the first that is there counts. Dots go into objects."""
    default: Value | None = None

    def read(self, config: Config) -> tuple[str, Any]:
        """Its value, after the words that say where that is from."""
        for key in self.keys:
            value: Any = config
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return f"{key} is {json.dumps(value)}", value
        if not self.keys:
            return "in this family", self.default
        return f"{self.keys[-1]} is {json.dumps(self.default)} by default", self.default


class ArgumentSetting(_Setting):
    """Certain layers must be of one kind, and have the setting as an argument."""

    check: Literal["argument"]
    layers: list[str]
    kind: str
    argument: str
    tolerance: float = 0

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wrong = [
            node
            for node in net.layers(self.layers)
            if node.kind != self.kind
            or not self._agree(getattr(node.layer, self.argument, None), value)
        ]
        if wrong:
            wanted = f"{self.kind}({self.argument}={spec_text(value)})"
            found = f"{wrong[0].kind}({wrong[0].layer.arguments()})".removesuffix("()")
            yield f"{said}: set {wanted} for {_names(wrong)}, now {found}"

    def _agree(self, found: Any, value: Any) -> bool:
        if isinstance(found, int | float) and isinstance(value, int | float):
            return abs(found - value) <= self.tolerance
        return bool(found == value)


class ParameterSetting(_Setting):
    """The setting is used in an equation: a parameter of the blocks around certain layers must equal it."""

    check: Literal["parameter"]
    layers: list[str]
    parameter: str
    unless: Value | None = None
    """A value of the setting that says nothing."""

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wrong = {
            region.title: region.parameters[self.parameter]
            for node in net.layers(self.layers)
            for region in node.regions()
            if region.parameters.get(self.parameter, value) != value
        }
        if wrong and value != self.unless:
            block, found = next(iter(wrong.items()))
            yield f"{said}: set {self.parameter}={spec_text(value)} for {block}, now {spec_text(found)}"


class ActivationSetting(_Setting):
    """The setting names the activation, a layer or a block, that must follow certain layers."""

    check: Literal["activation"]
    layers: list[str]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wanted = _ACTIVATIONS.get(str(value))
        wrong = [
            node
            for node in net.layers(self.layers)
            if not any(
                f"{user.kind}({user.layer.arguments()})".removesuffix("()") == wanted
                or any(region.title == wanted for region in user.regions())
                for user in net.graph.users(node.output)
            )
        ]
        if wrong:
            advice = f"put {wanted} after {_names(wrong)}"
            yield f"{said}: {advice if wanted else _NO_COUNTERPART}"


class TyingSetting(_Setting):
    """The setting says whether the output layer shares the weight of the embedding in `layers`."""

    check: Literal["tying"]
    layers: list[str]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, is_tied = self.read(config)
        for embedding in net.layers(self.layers):
            for node in net.graph.nodes:
                if not is_tied and node.tied_to == embedding.module:
                    yield f"{said}: remove tie= from {node.module}"
                elif (
                    is_tied
                    and not node.tied_to
                    and node.output in net.graph.outputs.values()
                    and node.weights == embedding.weights
                    and not net.origins(node)
                ):
                    yield f"{said}: set tie={embedding.module} for {node.module}"


class FixedSetting(_Setting):
    """archdsl can compute the setting's default alone."""

    check: Literal["only"]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        if value != self.default:
            yield f"{said}: {_NO_COUNTERPART}"


class WindowSetting(_Setting):
    """The setting limits how far attention looks, in the layers that `layer_types` calls sliding."""

    check: Literal["window"]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, window = self.read(config)
        layers = net.attention()
        lengths = [node.x.positions for node in layers]
        if isinstance(trained := config.get("max_position_embeddings"), int):
            lengths.append(trained)
        longest = max(lengths, default=0)
        if not isinstance(window, int) or config.get("use_sliding_window") is False:
            window = None
        kinds = config.get("layer_types")
        kinds = kinds if isinstance(kinds, list) else []
        wrong = defaultdict(list)
        for number, (node, layer) in enumerate(layers.items()):
            wanted = (
                None if kinds[number : number + 1] == ["full_attention"] else window
            )
            # A window that covers the longest input changes nothing.
            if (
                len({min(each or longest, longest) for each in (wanted, layer.window)})
                > 1
            ):
                wrong[wanted].append(node)
        for wanted, nodes in wrong.items():
            yield f"{said}: set Attention(window={spec_text(wanted)}) for {_names(nodes)}"


class RotarySetting(_Setting):
    """The setting is an object that says how much of a head is rotated, and how that is stretched."""

    check: Literal["rotary"]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        given = {**config, **(value if isinstance(value, Mapping) else {})}
        wrong = defaultdict(list)
        for node, layer in net.attention().items():
            features = layer.head_features(node.x)
            if layer.rope is None:
                continue
            try:
                wanted = _rotary(layer.rope, features, given)
                if _effect(wanted, features) == _effect(layer.rotary, features):
                    continue
            except (LookupError, TypeError, ValueError, ArithmeticError):
                yield f"{said}: {_NO_COUNTERPART}"
                return
            options = ", ".join(
                f"rope_{name}={spec_text(getattr(wanted, name))}"
                for name in dict.fromkeys([*wanted.given(), *layer.rotary.given()])
            )
            wrong[options].append(node)
        for options, nodes in wrong.items():
            yield f"{said}: set Attention({options}) for {_names(nodes)}"


def _rotary(base: float, features: int, config: Config) -> Rotary:
    """The options of `Attention` for transformers' settings. Raises if it has none."""
    given: dict[str, Any] = {k: v for k, v in config.items() if v is not None}
    rotated = int(features * given.get("partial_rotary_factor", 1))
    plain = Rotary(base, None if rotated == features else rotated)
    scaling = given.get("rope_type", given.get("type", "default"))
    if scaling in ("default", "linear"):
        return plain._replace(factor=given["factor"]) if scaling == "linear" else plain
    longest = given["max_position_embeddings"]
    length = given.get("original_max_position_embeddings", longest)
    rotary = plain._replace(
        scaling=scaling,
        factor=given.get("factor", longest / length),
        length=length,
        gain=given.get("attention_factor"),
    )
    match scaling:
        case "llama3":
            ramp = given["low_freq_factor"], given["high_freq_factor"]
            return rotary._replace(ramp=None if ramp == (1, 4) else ramp, gain=None)
        case "yarn" if not (given.get("mscale") and given.get("mscale_all_dim")):
            ramp = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            truncate = given.get("truncate", True)
            return rotary._replace(
                ramp=None if ramp == (1, 32) else ramp, truncate=truncate
            )
        case "longrope":
            short, long = tuple(given["short_factor"]), tuple(given["long_factor"])
            return rotary._replace(short=short, long=long)
    raise ValueError(scaling)


def _effect(rotary: Rotary, features: int) -> object:
    """Equal for options that compute the same, however they are spelled."""
    stretch = rotary.factor if rotary.scaling == "linear" else rotary.stretch(features)
    return (
        rotary.features or features,
        rotary.interleaved,
        rotary.scaling,
        stretch,
        rotary.amplitude(),
    )


Setting = (
    ArgumentSetting
    | ParameterSetting
    | ActivationSetting
    | TyingSetting
    | FixedSetting
    | WindowSetting
    | RotarySetting
)


def _names(nodes: list[Node]) -> str:
    return listed(abridged([node.module for node in nodes], 1))
