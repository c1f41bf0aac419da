"""Fourier transforms. A spectrum has its real and imaginary parts along a last axis of 2."""

from archdsl.layers.arguments import Count
from archdsl.layers.axis_maps import AxisMap, kept
from archdsl.layers.functions.base import Axes, FloatFunction, TensorFunction, as_tuple
from archdsl.layers.lowering import Formula
from archdsl.layers.tensor import Tensor, differ


class Fourier(FloatFunction):
    needs_batch = False
    keeps = "nothing"

    axis: Axes

    def with_last_size(self, signal: Tensor, size: int) -> Tensor:
        """With another size along the last of the transformed axes."""
        at = self.positions(signal, self.axis)[-1]
        return signal.reshaped((*signal.shape[:at], size, *signal.shape[at + 1 :]))


class RealFFT(Fourier):
    """The Fourier transform along each axis given, unscaled, as in NumPy.

    Of `n` frequencies along the last of those axes it keeps `n // 2 + 1`, since the others mirror them.
    A new last axis holds the real and the imaginary part.
    """

    name = "rfft"

    def check(self, x: Tensor) -> None:
        self.positions(x, self.axis)

    def output(self, x: Tensor) -> Tensor:
        size = x.shape[self.positions(x, self.axis)[-1]]
        return x.reshaped((*self.with_last_size(x, size // 2 + 1).shape, 2))

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        return [kept(x, self.positions(x, self.axis))]

    def formula(self, x: Tensor) -> Formula:
        return Formula("rfft({0}, dims={dims})", dims=self.dim(x, as_tuple(self.axis)))


class InverseRealFFT(Fourier):
    """The inverse of `rfft`, with `n` values along the last axis given. `axis` counts the result's axes.

    Along that axis, high frequencies that are missing count as 0, and surplus ones are dropped.
    """

    name = "irfft"
    positional = ("n",)

    n: Count

    def check(self, x: Tensor) -> None:
        if len(x.shape) < 2 or differ(x.shape[-1], 2):
            rule = "its last axis must hold a real and an imaginary part"
            raise self.mismatch([x], rule, "join them with stack(re, im, axis=-1)")
        self.positions(_one_part(x), self.axis)

    def output(self, x: Tensor) -> Tensor:
        return self.with_last_size(_one_part(x), self.n)

    def axis_maps(self, x: Tensor) -> list[AxisMap]:
        part = _one_part(x)
        return [(*kept(part, self.positions(part, self.axis)), None)]

    def formula(self, x: Tensor) -> Formula:
        dims = self.dim(x, as_tuple(self.axis))
        return Formula("irfft({0}, {n}, dims={dims})", n=self.n, dims=dims)


def _one_part(spectrum: Tensor) -> Tensor:
    return spectrum.reshaped(spectrum.shape[:-1])


FUNCTIONS: tuple[type[TensorFunction], ...] = (RealFFT, InverseRealFFT)
