"""PyTorch's functions and modules as the language's layers.

Importing a file of this package adds its readers to the table.
"""

from archdsl.runtime.tracing.readers import combining, weighted, weightless
from archdsl.runtime.tracing.readers.modules import read_module
from archdsl.runtime.tracing.readers.table import read_function

__all__ = ["combining", "read_function", "read_module", "weighted", "weightless"]
