"""One symbol of the block diagram: a box for a layer, a block, an input or an output."""

import re
from collections.abc import Hashable
from dataclasses import field

from archdsl.analysis.outline import shortened, sizes_text
from archdsl.diagnostics import NOWHERE, Span
from archdsl.diagnostics.words import as_call
from archdsl.layers import Tensor
from archdsl.records import record

OPERATORS = {"Add": "+", "Res": "+", "Sub": "−", "Mul": "×"}
_LONGEST_DETAIL = 44


@record
class Symbol:
    title: str
    fill: str
    tensor: Tensor
    sources: list["Symbol"] = field(default_factory=list)
    roles: dict[int, str] = field(default_factory=dict)
    """The names that sources are passed by, by their places."""
    span: Span = NOWHERE
    details: list[str] = field(default_factory=list)
    """What follows the layer within its box, such as a norm and an activation."""
    name: str = ""
    others: list[Tensor] = field(default_factory=list)
    """The further tensors of an equation that gives several."""
    times: int = 1
    faulty: bool = False
    signature: Hashable = None
    """Equal for neighbours that fold into one box."""
    follows: bool = False
    takes_followers: bool = False
    """A norm, activation or dropout `follows`: it is shown within the box of a layer that takes it."""

    @property
    def caption(self) -> str:
        text = " · ".join(filter(None, [self.name, " → ".join(self.details)]))
        return shortened(text, _LONGEST_DETAIL)

    @property
    def sizes(self) -> str:
        return sizes_text([self.tensor, *self.others])

    @property
    def is_operator(self) -> bool:
        return self.title in OPERATORS.values()


def short_call(name: str, arguments: str) -> str:
    rounded = re.sub(
        r"\d+\.\d{5,}", lambda number: f"{float(number[0]):.4g}", arguments
    )
    return shortened(as_call(name, rounded), _LONGEST_DETAIL)
