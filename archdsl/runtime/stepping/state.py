"""What a stepwise form remembers. Its first run has any number of positions, and each later run has one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from archdsl.helpers.recurrent import final_states
from archdsl.helpers.scan import matrix_scan, scan

Function = Callable[..., Tensor]


class Clock:
    """The positions of the input that the running call brings."""

    def __init__(self) -> None:
        self.start = self.stop = 0

    def rows(self, lead: int) -> tuple[int, int]:
        """The first of a value's new positions, and their number."""
        first = self.start and self.start + lead
        return first, self.stop + lead - first


class History:
    """Gives its input after up to `keep` earlier positions. It copies those only when its room is full."""

    def __init__(self, dim: int, keep: float = math.inf) -> None:
        self._dim, self._keep = dim, keep
        self._room: Tensor | None = None
        self._used = 0

    def __call__(self, x: Tensor) -> Tensor:
        dim, room, new = self._dim, self._room, x.size(self._dim)
        old = int(min(self._used, self._keep))
        if room is None or self._used + new > room.size(dim):
            shape = list(x.shape)
            shape[dim] = 2 * (old + new)
            self._room = larger = x.new_empty(shape)
            if room is not None:
                larger.narrow(dim, 0, old).copy_(
                    room.narrow(dim, self._used - old, old)
                )
            room, self._used = larger, old
        room.narrow(dim, self._used, new).copy_(x)
        self._used += new
        return room.narrow(dim, self._used - old - new, old + new)


class Once:
    """A function whose input is the same at every call."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._result: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._result is None:
            self._result = self._function(x)
        return self._result


class RunningTotal:
    def __init__(self, cumsum: Function, dim: int) -> None:
        self._cumsum, self._dim = cumsum, dim
        self._total: Tensor | int = 0

    def __call__(self, x: Tensor) -> Tensor:
        # A total in 16 bits would soon stop growing.
        wide = x.double() if x.is_floating_point() and x.itemsize < 4 else x
        y = self._cumsum(wide) + self._total
        self._total = y.narrow(self._dim, -1, 1).clone()
        return y.to(x.dtype) if x.is_floating_point() else y


class RunningScan:
    def __init__(self) -> None:
        self._state: Tensor | None = None

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        wide = b.to(torch.promote_types(b.dtype, torch.float32))
        states = scan(a, wide) if self._state is None else wide.addcmul(a, self._state)
        self._state = states[:, -1:].clone()
        return states.to(b.dtype)


class RunningMatrixScan:
    def __init__(self) -> None:
        self._state: Tensor | None = None

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        wide = b.to(torch.promote_types(b.dtype, torch.float32))
        a = a.to(wide.dtype)
        states = matrix_scan(a, wide) if self._state is None else a @ self._state + wide
        self._state = states[:, -1:].clone()
        return states.to(b.dtype)


class RunningRNN:
    def __init__(self, rnn: Any, gives_last: bool) -> None:
        plain = next(
            each for each in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(rnn, each)
        )
        self._rnn, self._forward, self._gives_last = rnn, plain.forward, gives_last
        self._state: list[Tensor] = []

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            y, self._state = self._run(x)
        else:
            kept = mask.flatten(1)[..., None] != 0
            y = torch.cat(list(map(self._masked, x.split(1, 1), kept.split(1, 1))), 1)
        return (
            final_states(self._rnn, self._state[0]).clone() if self._gives_last else y
        )

    def _run(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        old: Any = (
            tuple(self._state) if self._state[1:] else next(iter(self._state), None)
        )
        y, state = self._forward(self._rnn, x, old)
        return y, list(state) if isinstance(state, tuple) else [state]

    def _masked(self, x: Tensor, is_kept: Tensor) -> Tensor:
        y, state = self._run(x)
        old = self._state or list(map(torch.zeros_like, state))
        self._state = [torch.where(is_kept[:, 0], *pair) for pair in zip(state, old)]
        return y.masked_fill(~is_kept, 0)
