"""What a built-in name means, for `explain` and for the editor."""

from typing import NamedTuple

from archdsl.layers import reference, registry
from archdsl.layers.functions.table import FUNCTIONS


class Meaning(NamedTuple):
    signature: str
    """Empty for a form of the language, whose text shows how it is written."""
    text: str


def meaning(name: str) -> Meaning | None:
    """A function or form as it is spelled, or else a layer in any letter case."""
    entry = registry.find(name)
    if layer := FUNCTIONS.get(name) or (entry and entry.layer):
        return Meaning(reference.signature(layer), reference.description(layer))
    return Meaning("", reference.FORMS[name]) if name in reference.FORMS else None
