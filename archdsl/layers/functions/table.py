"""The functions of tensors by name."""

from archdsl.layers.functions import (
    axes,
    fourier,
    maths,
    products,
    reductions,
    sequences,
    sources,
)

GROUPS = {
    "Each value": maths,
    "Reductions": reductions,
    "Along an axis": axes,
    "Products": products,
    "Frequencies": fourier,
    "Sequences": sequences,
    "Made from nothing": sources,
}
FUNCTIONS = {
    function.name: function for group in GROUPS.values() for function in group.FUNCTIONS
}
