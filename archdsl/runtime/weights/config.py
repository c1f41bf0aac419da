"""Check a net against a checkpoint's `config.json`, which holds what tensors' shapes cannot show.

A map lists its family's settings. They name layers as the checkpoint does, so they hold for
any spec that takes those tensors.
"""

import copy
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph, Node
from archdsl.layers.attention import Attention
from archdsl.layers.base import spec_text
from archdsl.layers.functions.conversions import Conversion
from archdsl.layers.functions.elementwise import Operator
from archdsl.layers.linear import Affine
from archdsl.runtime.weights.experts import with_expert_graphs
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
_MOVES = ("ChannelsFirst", "ChannelsLast", "Rearrange", "[]", "split")
NO_COUNTERPART = "no layer of archdsl does that"
_LAYER_NUMBER = re.compile(r"(?<![^.])([0-9]+)\.")

Value = bool | int | float | str


class Loaded:
    """A net, and the checkpoint's name for each of its tensors that the checkpoint has."""

    def __init__(self, graph: Graph, origins: Mapping[str, str]) -> None:
        self.graph, self._origins = graph, origins
        self._first_parts = {origins[name]: name for name in reversed(list(origins))}
        self.unchecked: dict[str, None] = {}
        """The reasons why some settings could not be compared with it."""
        # A mixture's experts are all written alike, so the first stands for them.
        self._graphs = {
            node: each
            for each in with_expert_graphs(graph, first_only=True)
            for node in each
        }

    def _names(self, node: Node) -> list[str]:
        return [
            node.key(name) for name in node.weights if not name.startswith("experts.")
        ]

    def origins(self, node: Node) -> list[str]:
        return [
            self._origins[name] for name in self._names(node) if name in self._origins
        ]

    def layers(self, patterns: list[str]) -> list[Node]:
        """The nodes that take tensors from the checkpoint's layers of these names, at any depth."""
        patterns = [*patterns, *(f"**.{pattern}" for pattern in patterns)]
        return [
            node
            for node in self._graphs
            if any(is_named(name, patterns) for name in self.origins(node))
        ]

    def users(self, node: Node) -> list[Node]:
        """The nodes that take its values, past any that only move them."""
        found = []
        for user in self._graphs[node].users(node.output):
            found += self.users(user) if _only_moves(user) else [user]
        return found

    def heads(self, embedding: Node) -> list[Node]:
        """The last layers, if they give a score for each of the embedding's tokens."""
        return [
            node
            for node in self.graph
            if node.kind == "Linear"
            and node.shape[-1] == embedding.weights.get("weight", (0,))[0]
            and not any(each.weights for each in self.graph.downstream([node]) - {node})
        ]

    def attention(self) -> dict[Node, Attention]:
        return {
            node: node.layer
            for node in self.graph.nodes
            if isinstance(node.layer, Attention) and self.origins(node)
        }

    def is_first_part(self, node: Node) -> bool:
        """False for a layer that takes a later part of a tensor which the map splits."""
        return any(
            self._first_parts[name] in self._names(node) for name in self.origins(node)
        )

    def numbers(self) -> dict[str, int]:
        """For each tensor in a stack of layers, the number that its layer has in the checkpoint."""
        return {
            name: int(found[1])
            for name, origin in self._origins.items()
            if (found := _LAYER_NUMBER.search(origin))
        }

    def of_type(self, layer_type: str, config: Config) -> "Loaded":
        """Only the tensors of the layers that have this entry in the config's `layer_types`."""
        types = config["layer_types"]
        kept = {
            name: self._origins[name]
            for name, number in self.numbers().items()
            if types[number : number + 1] == [layer_type]
        }
        part = copy.copy(self)
        part._origins = kept
        return part


def _only_moves(node: Node) -> bool:
    return node.kind in _MOVES or isinstance(node.layer, Conversion)


class ConfigValue(BaseModel):
    """A value in `config.json`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    keys: list[str] = []
    """Its spellings in `config.json`, of which the first that is there counts. Dots go into objects."""
    default: Value | None = None
    nullable: bool = False
    """Whether `null` means none. Otherwise it means the default."""

    def read(self, config: Config) -> tuple[str, Any]:
        """Words that say where a setting is from, and its value."""
        for key in self.keys:
            value: Any = config
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None or (self.nullable and key in config):
                return f"{key} is {json.dumps(value)}", value
        if not self.keys:
            return "in this family", self.default
        return f"{self.keys[-1]} is {json.dumps(self.default)} by default", self.default


class Setting(ConfigValue):
    """An entry that the net must agree with."""

    check: str
    layer_type: Literal["full_attention", "sliding_attention"] | None = None
    """If given, it holds only for the layers of this type."""

    @property
    def subject(self) -> object:
        """A map's setting replaces those of its base that have the same subject."""
        return self.check


class ArgumentSetting(Setting):
    """Certain layers must be of one kind, and have the setting as an argument."""

    check: Literal["argument"]
    layers: list[str]
    kind: str
    argument: str
    tolerance: float = 0

    @property
    def subject(self) -> object:
        return self.kind, self.argument

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wrong = []
        for node in net.layers(self.layers):
            if self._is_written_out(node):
                net.unchecked[f"{self.kind} is written as an equation"] = None
            elif node.kind != self.kind or not self._agree(
                getattr(node.layer, self.argument, None), value
            ):
                wrong.append(node)
        if wrong:
            wanted = f"{self.kind}({self.argument}={spec_text(value)})"
            found = f"{wrong[0].kind}({wrong[0].layer.arguments()})".removesuffix("()")
            yield f"{said}: set {wanted} for {names_of(wrong)}, now {found}"

    def _is_written_out(self, node: Node) -> bool:
        is_compound = self.kind in ("Attention", "MoE")
        return node.kind != self.kind and (is_compound or node.kind == "Param")

    def _agree(self, found: Any, value: Any) -> bool:
        if isinstance(found, int | float) and isinstance(value, int | float):
            return abs(found - value) <= self.tolerance
        return bool(found == value)


class ParameterSetting(Setting):
    """The setting is used in an equation: a parameter of the blocks around certain layers must equal it."""

    check: Literal["parameter"]
    layers: list[str]
    parameter: str
    unless: Value | None = None
    """A value of the setting that says nothing."""

    @property
    def subject(self) -> object:
        return self.check, self.parameter

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wrong = {}
        for node in net.layers(self.layers):
            blocks = [x for x in node.regions() if self.parameter in x.parameters]
            if not blocks:
                net.unchecked[f"no block has the parameter {self.parameter}"] = None
            for each in blocks:
                if each.parameters[self.parameter] != value:
                    wrong[each.title] = each.parameters[self.parameter]
        if wrong and value != self.unless:
            block, found = next(iter(wrong.items()))
            yield f"{said}: set {self.parameter}={spec_text(value)} for {block}, now {spec_text(found)}"


class ActivationSetting(Setting):
    """The setting names the activation, a layer or a block, that must follow certain layers."""

    check: Literal["activation"]
    layers: list[str]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        wanted = _ACTIVATIONS.get(str(value))
        wrong = [
            node
            for node in net.layers(self.layers)
            if net.is_first_part(node)
            and not any(
                f"{user.kind}({user.layer.arguments()})".removesuffix("()") == wanted
                or any(region.title == wanted for region in user.regions())
                for user in net.users(node)
            )
        ]
        if wrong:
            advice = f"put {wanted} after {names_of(wrong)}"
            yield f"{said}: {advice if wanted else NO_COUNTERPART}"


class TyingSetting(Setting):
    """The setting says whether the output layer shares the weight of the embedding in `layers`."""

    check: Literal["tying"]
    layers: list[str]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, is_tied = self.read(config)
        for embedding in net.layers(self.layers):
            for node in net.graph:
                if not is_tied and node.tied_to == embedding.module:
                    yield f"{said}: remove tie= from {node.module}"
            for node in net.heads(embedding) if is_tied else ():
                is_loose = not (node.tied_to or net.origins(node))
                if is_loose and node.weights == embedding.weights:
                    yield f"{said}: set tie={embedding.module} for {node.module}"


class LogitCapSetting(Setting):
    """The setting is a soft cap on the scores for the tokens of the embedding in `layers`."""

    check: Literal["logit_cap"]
    layers: list[str]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, cap = self.read(config)
        if not isinstance(cap, int | float | None):
            yield f"{said}: {NO_COUNTERPART}"
            return
        for embedding in net.layers(self.layers):
            for head in net.heads(embedding):
                tanhs = [n for n in net.graph.downstream([head]) if n.kind == "Tanh"]
                if cap is None and tanhs:
                    yield f"{said}: remove the cap after {head.module}"
                elif cap is not None and not any(_caps(n, cap, net) for n in tanhs):
                    cap_text = spec_text(cap)
                    wanted = f"{cap_text} * tanh({head.module} / {cap_text})"
                    yield f"{said}: end with {wanted}"


def _caps(tanh: Node, cap: float, net: Loaded) -> bool:
    inner = _factor(tanh.inputs[0].producer)
    outer = [_factor(user) for user in net.users(tanh)] or [1]
    return math.isclose(inner * cap, 1) and all(math.isclose(x, cap) for x in outer)


def _factor(node: Node | None) -> float:
    """The number that a node multiplies by; 1 if it does something else."""
    match node.layer if node else None:
        case Affine(mul=int() | float() as number, add=0):
            return number
        case Operator(symbol="*", left=left, right=right):
            return float(left or right or 1)
        case Operator(symbol="/", right=int() | float() as divisor):
            return 1 / divisor
    return 1


class FixedSetting(Setting):
    """archdsl can compute the setting's default alone."""

    check: Literal["only"]

    @property
    def subject(self) -> object:
        return self.keys

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, value = self.read(config)
        if value != self.default:
            yield f"{said}: {NO_COUNTERPART}"


def names_of(nodes: list[Node]) -> str:
    return listed(abridged([node.module for node in nodes], 1))
