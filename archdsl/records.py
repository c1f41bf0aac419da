"""The one kind of plain data class that the compiler's trees are made of."""

from dataclasses import dataclass, field
from typing import dataclass_transform


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def record[Class: type](cls: Class) -> Class:
    """A dataclass compared by identity. Generating only `__init__` keeps start-up short."""
    dataclass(eq=False, repr=False)(cls)
    return cls
