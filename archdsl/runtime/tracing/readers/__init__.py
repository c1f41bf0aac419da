"""PyTorch's functions and modules as the language's layers and functions.

Importing a file of this package adds its readers to the table.
"""

from archdsl.runtime.tracing.readers import (
    arithmetic,
    axes,
    decompositions,
    indexing,
    moves,
    products,
    sources,
    weighted,
    weightless,
)
from archdsl.runtime.tracing.readers.modules import read_module
from archdsl.runtime.tracing.readers.table import DECOMPOSITIONS, read_function

__all__ = [
    "DECOMPOSITIONS",
    "arithmetic",
    "axes",
    "decompositions",
    "indexing",
    "moves",
    "products",
    "read_function",
    "read_module",
    "sources",
    "weighted",
    "weightless",
]
