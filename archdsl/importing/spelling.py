"""Values and layer calls as the text of a spec."""

from collections.abc import Mapping
from typing import Any

from archdsl.evaluate.calls import looks_like_a_width
from archdsl.graph import Node
from archdsl.layers import Layer, Layout, Tensor, registry
from archdsl.layers.base import spec_text
from archdsl.layers.rearrange import WILDCARD
from archdsl.layers.tensor import shape_text


class Name(str):
    """Text that is printed as it is, without quotes."""


def arguments_of(layer: Layer) -> dict[str, Any]:
    """Those that it was made with, in the order that it declares them."""
    return {name: value for name, value in layer if name in layer.model_fields_set}


def node_text(node: Node) -> str:
    is_plain = len(node.inputs) == 1 and node.kind in registry.NAMES
    return layer_text(node.kind, arguments_of(node.layer)) if is_plain else node.kind


def value_text(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.layout is not Layout.FIRST:
            return f"{'Seq' if value.layout is Layout.LAST else 'Ids'}({', '.join(map(str, value.shape))})"
        return (
            shape_text(value.shape)
            if value.rank == 2
            and WILDCARD not in value.shape
            and min(value.spatial) > 4
            else str(list(value.shape))
        )
    if (
        isinstance(value, float)
        and 0 < value < 0.01
        and float(short := f"{value:.0e}") == value
    ):
        return short.replace("e-0", "e-")
    return str(value) if isinstance(value, Name) else spec_text(value)


def arguments_text(
    kind: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> list[str]:
    """The arguments that differ from the layer's defaults and from the file's."""
    entry = registry.find(kind)
    assert entry is not None
    fields = entry.layer.model_fields
    texts: list[str] = []
    for name, value in arguments.items():
        if name in entry.layer.named_inputs:
            texts.append(f"{name}={value}")
        elif value != (defaults or {}).get(name, fields[name].default):
            first = entry.layer.positional[len(texts) : len(texts) + 1] == (name,)
            out = arguments.get("out")
            is_large = (
                name == "k"
                and isinstance(value, int)
                and looks_like_a_width(value, out if isinstance(out, int) else 0)
            )
            by_position = (
                first
                and not is_large
                and (fields[name].is_required() or not texts or kind == "Slice")
            )
            texts.append(
                value_text(value)
                if by_position and all("=" not in text for text in texts)
                else f"{name}={value_text(value)}"
            )
    return texts


def layer_text(
    kind: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> str:
    texts = arguments_text(kind, arguments, defaults)
    return f"{kind}({', '.join(texts)})" if texts else kind
