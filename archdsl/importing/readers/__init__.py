"""PyTorch's functions as the language's layers. Importing a module here adds its readers to the table."""

from archdsl.importing.readers import combining, weighted, weightless
from archdsl.importing.readers.table import READERS
from archdsl.importing.readers.weighted import read_module

__all__ = ["READERS", "combining", "read_module", "weighted", "weightless"]
