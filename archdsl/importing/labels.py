"""Which of a model's own names a spec can use."""

import keyword

from archdsl.evaluate.functions import BUILT_INS
from archdsl.layers import registry
from archdsl.layers.functions.table import FUNCTIONS
from archdsl.wiring import naming

_RESERVED = (
    frozenset(
        ["x", "cin", "net", "block", "let", "default", "where", "expect", "shape"]
    )
    | naming.MODULE_ATTRIBUTES
    | naming.SEQUENTIAL_ATTRIBUTES
)


def usable(name: str) -> str:
    """The name if it can be a label, or else nothing. A label does not hide a function of tensors."""
    is_built_in = (
        name in registry.NAMES or name in BUILT_INS
    ) and name not in FUNCTIONS
    is_plain = name.isascii() and name.isidentifier() and name[0].islower()
    is_free = not (
        is_built_in or keyword.iskeyword(name) or name in _RESERVED - {"block", "net"}
    )
    return name if is_plain and is_free else ""


def free_of_functions(name: str) -> str:
    """A made-up name in usable form; empty if it could be taken for a built-in function."""
    return "" if name in FUNCTIONS or name in _RESERVED else usable(name)
