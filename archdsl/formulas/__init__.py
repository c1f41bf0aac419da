"""A net's costs as formulas in its parameters and the sizes of its input."""

from archdsl.formulas.deriving import Costs, derive

__all__ = ["Costs", "derive"]
