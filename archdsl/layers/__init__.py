"""The layers, each defined once: arguments, size rule, weights, MACs and PyTorch form.

Nothing here imports torch.
"""

from archdsl.layers.base import Layer, Misfit
from archdsl.layers.lowering import Formula, Module
from archdsl.layers.tensor import DType, Layout, Shape, Tensor

__all__ = ["DType", "Formula", "Layer", "Layout", "Misfit", "Module", "Shape", "Tensor"]
