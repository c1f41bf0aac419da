"""Fourier transforms of real signals, with complex numbers as pairs."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """PyTorch has no general FFT for 16-bit floats."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rfft(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The spectrum, with its real and imaginary parts along a new last axis."""
    return torch.view_as_real(torch.fft.rfftn(widened(x), dim=dims)).to(x.dtype)


def irfft(x: Tensor, n: int, dims: tuple[int, ...]) -> Tensor:
    """The inverse of `rfft`, with `n` values along the last of `dims`."""
    spectrum = torch.view_as_complex(
        widened(x).clone(memory_format=torch.contiguous_format)
    )
    sizes = [spectrum.size(dim) for dim in dims[:-1]] + [n]
    return torch.fft.irfftn(spectrum, sizes, dims).to(x.dtype)
