"""Check a net against a checkpoint's `config.json`, which holds what tensors' shapes cannot show.

A map lists its family's settings. They name layers as the checkpoint does, so they hold for
any spec that takes those tensors.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from archdsl.diagnostics.words import abridged, listed
from archdsl.graph import Graph, Node
from archdsl.layers.base import spec_text
from archdsl.runtime.weights.patterns import is_named
from archdsl.runtime.weights.sources import Config

_ACTIVATIONS = {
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


class ActivationSetting(_Setting):
    """The setting names the activation that must follow certain layers."""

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
    """The setting limits how far attention looks, so it must cover the longest input."""

    check: Literal["window"]

    def conflicts(self, config: Config, net: Loaded) -> Iterator[str]:
        said, window = self.read(config)
        lengths = [n.x.positions for n in net.graph.nodes if n.kind == "Attention"]
        if isinstance(longest := config.get("max_position_embeddings"), int):
            lengths.append(longest)
        if isinstance(window, int) and window < max(lengths, default=0):
            yield f"{said}: Attention has no window, so it differs on longer inputs"


Setting = (
    ArgumentSetting | ActivationSetting | TyingSetting | FixedSetting | WindowSetting
)


def _names(nodes: list[Node]) -> str:
    return listed(abridged([node.module for node in nodes], 1))
