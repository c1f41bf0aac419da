"""Linear layers and convolutions as paired matrix products. Importing this needs the `fast` extra."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, inf, pi, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from archdsl.runtime.tuning.cpu import buffers, compiling
from archdsl.runtime.tuning.cpu.paired_kernels import (
    CHUNK,
    COEFFICIENTS,
    FACTS,
    ROWS,
    SLAB,
    Division,
    Weights,
    product,
)
from archdsl.runtime.tuning.cpu.vectors import LANES, WIDE
from archdsl.runtime.tuning.fused import Fused, Preactivated, Prepared

is_forked = compiling.is_forked

_TANH_GELU = 2 * sqrt(2 / pi)
# A minimax fit of logit(Φ(x)) / x, which gives GELU within 1e-7.
_GELU = (
    3.5676757e-9,
    -2.6523838e-7,
    7.916313e-6,
    -1.1035968e-4,
    -6.649741e-5,
    0.07266854,
    1.5957688,
)
_CLAMPS = {"none": (-inf, inf), "relu": (0.0, inf), "relu6": (0.0, 6.0)}
_POLYNOMIALS = {
    "silu": (1.0,),
    "gelu": _GELU,
    "gelu_tanh": (0.044715 * _TANH_GELU, _TANH_GELU),
}
_ACTIVATIONS = {*_CLAMPS, *_POLYNOMIALS}
_SMALL_WEIGHT = 1 / 32
"""The size below which a scaled weight begins to count as a gap."""
_LEAST_OVERLAP = 8
_BLOCK_FLOATS = 1 << 16
_SHARES = 4
_PART_FLOATS = 1 << 18
_LEAST_BLOCK, _MOST_BLOCK = 12 * ROWS, 32 * ROWS


class Matrix:
    """A weight of [outputs, terms] with its bias, as the kernel reads them."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        before: tuple[Tensor, Tensor] | None = None,
        activation: str = "none",
    ) -> None:
        """With a gain and a shift `before`, each term's input is relu(gain · x + shift)."""
        outputs, depth = weight.shape
        # A term's share of the weights moves to its input, so that inputs in other units meet as equals.
        parts = weight.split(max(_PART_FLOATS // depth // WIDE, 1) * WIDE)
        squares = (_normalised(part)[1].square_().sum(0) for part in parts)
        sizes = (sum(squares, torch.zeros(depth)) / outputs).sqrt()
        signs = torch.tensor([1.0, -1.0]).repeat(LANES // 2)
        terms = torch.arange(depth)
        divisors = sizes.where(sizes != 0, 1) * signs[terms % LANES].where(
            terms % CHUNK < LANES, 1
        )
        panels, facts = buffers.empty(ceil(outputs / WIDE), depth, WIDE), []
        for part, target in zip(parts, panels.split(ceil(len(parts[0]) / WIDE))):
            scales, even = _normalised(part / divisors)
            target.copy_(_panels(even).mT)
            chunks = even[:, : depth // CHUNK * CHUNK].unflatten(1, (-1, 3, LANES))
            pairs = (chunks[:, :, 0] * chunks[:, :, 1]).sum((1, 2))
            gaps = (
                depth
                - even.square_().clamp_(max=_SMALL_WEIGHT**2).sum(1) / _SMALL_WEIGHT**2
            )
            facts.append(torch.stack([scales, pairs, gaps * (scales != 0)], 1))
        columns = torch.cat(facts)
        # A row must have more values that count than a column has gaps, for some of them to meet.
        needs = _panels(2 * columns[:, 2] + _LEAST_OVERLAP).amax(1)
        columns[:, 2] = 0 if bias is None else bias.detach()
        gains, shifts = before or (1, 0)
        polynomial = _POLYNOMIALS.get(activation, ())
        self._held = (
            panels,
            _panels(columns).mT.contiguous(),
            needs,
            F.pad(sizes * gains, (0, WIDE)),
            F.pad(sizes * shifts, (0, WIDE)),
            signs,
            weight.new_tensor((0,) * (COEFFICIENTS - len(polynomial)) + polynomial),
        )
        addresses = [each.data_ptr() for each in self._held]
        bounds = 0.0 if before else -inf, *_CLAMPS.get(activation, _CLAMPS["none"])
        self._weights = Weights._make([*addresses, *bounds, depth, outputs])

    def times(
        self,
        x: Tensor,
        rows: "Rows",
        residual: Tensor | None = None,
    ) -> Tensor:
        """The product of `x` and the weights. `residual` is contiguous, and of the result's shape."""
        weights = self._weights
        y = buffers.empty(*rows.shape, weights.outputs)
        threads = compiling.threads()
        block, splits, size = _division(len(rows.starts), *weights[-2:], threads)
        scratch = buffers.empty(LANES + threads * size)
        product(
            Division(threads, block, splits, scratch.data_ptr(), size),
            x.data_ptr(),
            rows.starts,
            rows.runs,
            weights,
            0 if residual is None else residual.data_ptr(),
            y.data_ptr(),
        )
        return y


def _normalised(x: Tensor) -> tuple[Tensor, Tensor]:
    """The root mean square of each row, and the rows divided by it."""
    norms = torch.linalg.vector_norm(x, dim=1, dtype=torch.float64)
    sizes = (norms / sqrt(x.size(1))).float()
    return sizes, x / sizes.where(sizes != 0, 1)[:, None]


def _panels(x: Tensor) -> Tensor:
    if len(x) % WIDE:
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, -len(x) % WIDE))
    return x.reshape(len(x) // WIDE, WIDE, *x.shape[1:])


@lru_cache(256)
def _division(
    rows: int, depth: int, outputs: int, threads: int
) -> tuple[int, int, int]:
    """The rows of a block, the shares of the panels, and the scratch floats for each thread."""
    padded = ceil(depth / SLAB) * SLAB
    # Each block reads all the weights, so it has enough rows to hide that; small ones stay in cache.
    most = min(max(_BLOCK_FLOATS // padded, _LEAST_BLOCK), _MOST_BLOCK)
    blocks, splits = ceil(rows / most), 1
    if rows < min(outputs, 2 * threads * _LEAST_BLOCK):
        # Few rows: every thread packs them all, and the threads share out the panels.
        splits = min(ceil(outputs / WIDE), _SHARES * threads)
    else:
        blocks = ceil(blocks / threads) * threads
    block = ceil(rows / blocks / ROWS) * ROWS
    size = block * (padded + WIDE + FACTS) + padded + 2 * WIDE
    return block, splits, ceil(size / LANES) * LANES


class Rows(NamedTuple):
    """Where the rows of a product lie in its input, in floats."""

    shape: tuple[int, ...]
    starts: NDArray[np.int64]
    runs: NDArray[np.int64]

    @classmethod
    def of(cls, x: Tensor, window: Sequence[tuple[int, int, int]] = ()) -> "Rows":
        """The rows of features-last `x`, for a window's size, stride and dilation on each axis after the
        batch.
        """
        sizes, strides = list(x.shape[:-1]), list(x.stride()[:-1])
        taps, steps = [], []
        for axis, (size, stride, dilation) in enumerate(window, 1):
            taps.append(size)
            steps.append(strides[axis] * dilation)
            sizes[axis] = max(
                (sizes[axis] - (size - 1) * dilation - 1) // stride + 1, 0
            )
            strides[axis] *= stride
        if steps and steps[-1] == x.size(-1):
            # The cells along the last axis touch, and so make one run.
            taps[-1] = 1
        return cls(tuple(sizes), _offsets(sizes, strides), _offsets(taps, steps))


def _offsets(sizes: Sequence[int], strides: Sequence[int]) -> NDArray[np.int64]:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides):
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    return offsets


class _Geometry(NamedTuple):
    """What follows from an input's shape and strides."""

    layout: object
    rows: Rows
    shape: tuple[int, ...]


class Paired(Prepared):
    plain: Fused | Preactivated

    def __init__(self, plain: Fused | Preactivated) -> None:
        super().__init__(plain)
        layer: Any = self.fused.layer
        self.outputs, self.features = layer.weight.shape[:2]
        self.window: list[tuple[int, int, int]] = []
        self.padding: tuple[int, ...] = ()
        if not isinstance(layer, nn.Linear):
            self.window = list(zip(layer.kernel_size, layer.stride, layer.dilation))
            sides = (n for each in reversed(layer.padding) for n in (each, each))
            self.padding = (0, 0, *sides) if any(layer.padding) else ()
        self.activates = self.fused.activation_name in _ACTIVATIONS
        self._last: _Geometry | None = None

    @property
    def fused(self) -> Fused:
        fused: Fused = (
            self.plain.layer if isinstance(self.plain, Preactivated) else self.plain
        )
        return fused

    @staticmethod
    def suits(fused: Fused) -> bool:
        layer: Any = fused.layer
        is_conv = (
            type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and not isinstance(layer.padding, str)
        )
        return (
            is_conv or type(layer) is nn.Linear
        ) and layer.weight.dtype is torch.float32

    def prepare(self) -> Matrix:
        layer: Any = self.fused.layer
        weight, before = layer.weight.detach().movedim(1, -1).flatten(1), None
        if isinstance(self.plain, Preactivated):
            taps, (gain, shift) = (
                prod(layer.weight.shape[2:]),
                self.plain.gain_and_shift(),
            )
            before = gain.repeat(taps), shift.repeat(taps)
        return Matrix(weight, layer.bias, before, self.fused.activation_name)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        window = self.window
        is_shaped = x.dim() == len(window) + 2 if window else x.dim() > 0
        if not (is_shaped and x.is_cpu and x.dtype is torch.float32) or is_forked():
            return self.plain(x, residual)
        cells = x.movedim(1, -1) if window else x
        if self.padding:
            cells = F.pad(cells, self.padding)
        if cells.stride(-1) != 1:
            cells = cells.contiguous()
        layout, call = (cells.shape, cells.stride()), self._last
        if not call or call.layout != layout:
            rows = Rows.of(cells, window)
            if cells.size(-1) != self.features or not len(rows.starts):
                return self.plain(x, residual)
            self._last = call = _Geometry(layout, rows, (*rows.shape, self.outputs))
        added = residual
        if added is not None:
            added = (added.movedim(1, -1) if window else added).contiguous()
            if (added.shape, added.dtype, added.is_cpu) != (
                call.shape,
                torch.float32,
                True,
            ):
                return self.plain(x, residual)
        y = self.prepared.times(cells, call.rows, added)
        y = y.movedim(-1, 1) if window else y
        return y if self.activates else self.fused.activate(y)
