"""oneDNN's fused kernels with packed weights, through the operators that torch.compile uses.

They are private to PyTorch. So each is tried against the plain layer before it is chosen.
"""

from typing import Any

import torch
from torch import Tensor, nn

from archdsl.runtime.tuning.fused import Fused, Prepared

_OPS = torch.ops.mkldnn
# The name, numbers and algorithm by which oneDNN knows an activation.
_ACTIVATIONS: dict[str, tuple[str, list[float], str]] = {
    "none": ("none", [], ""),
    "relu": ("relu", [], ""),
    "relu6": ("hardtanh", [0, 6], ""),
    "silu": ("swish", [], ""),
    "hardswish": ("hardswish", [], ""),
    "gelu": ("gelu", [], "none"),
}


def _supports(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype is torch.float32
        or (dtype is torch.bfloat16 and _OPS._is_mkldnn_bf16_supported())
        or (dtype is torch.float16 and _OPS._is_mkldnn_fp16_supported())
    )


class Packed(Prepared):
    plain: Fused

    def __init__(self, plain: Fused, shape: tuple[int, ...]) -> None:
        super().__init__(plain)
        self.shape = shape
        self.dtype = plain.layer.weight.dtype

    @staticmethod
    def suits(fused: Fused) -> bool:
        layer: Any = fused.layer
        is_conv = (
            type(layer) in (nn.Conv2d, nn.ConvTranspose2d)
            and layer.padding_mode == "zeros"
            and layer.padding != "same"
        )
        return (is_conv or type(layer) is nn.Linear) and _supports(layer.weight.dtype)

    def prepare(self) -> tuple[Any, ...]:
        """The arguments that follow the input in a call."""
        layer: Any = self.plain.layer
        weight = layer.weight.detach().contiguous()
        if isinstance(layer, nn.Linear):
            return _OPS._reorder_linear_weight(
                weight, torch.Size(self.shape[:-1]).numel()
            ), layer.bias
        extra = [layer.output_padding] if layer.transposed else []
        window = (layer.padding, *extra, layer.stride, layer.dilation, layer.groups)
        pack = (
            _OPS._reorder_convolution_transpose_weight
            if layer.transposed
            else _OPS._reorder_convolution_weight
        )
        return pack(weight, *window, self.shape), layer.bias, *window

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        plain = self.plain
        layer, is_linear = plain.layer, isinstance(plain.layer, nn.Linear)
        same_sizes = (
            x.size(-1) == self.shape[-1] if is_linear else x.shape[1:] == self.shape[1:]
        )
        if not (same_sizes and x.is_cpu and x.dtype is self.dtype and x.numel()):
            return plain.forward(x, residual)
        activation = _ACTIVATIONS.get(plain.activation_name)
        if is_linear:
            run = _OPS._linear_pointwise
        else:
            x = x.contiguous(memory_format=torch.channels_last)
            run = (
                _OPS._convolution_transpose_pointwise
                if layer.transposed
                else _OPS._convolution_pointwise
            )
        if residual is None and activation:
            return run.default(x, *self.prepared, *activation)
        if (
            residual is not None
            and type(layer) is nn.Conv2d
            and plain.activation_name in ("none", "relu")
        ):
            after = "relu" if plain.activation else None
            return run.binary(x, residual, *self.prepared, "add", None, after, [], None)
        y = run.default(x, *self.prepared, *_ACTIVATIONS["none"])
        return plain.activate(y if residual is None else y.add_(residual))


class Unpacked(Packed):
    """A linear layer on its own weight, for where a copy would take longer than it saves."""

    def prepare(self) -> tuple[Any, ...]:
        return self.plain.layer.weight, self.plain.layer.bias
