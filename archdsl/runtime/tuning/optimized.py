"""The module that `optimize` returns for inference."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.runtime.tuning.eager import is_eager
from archdsl.runtime.tuning.traced import ShapeChanged

TOLERANCE = {
    torch.float32: 1e-4,
    torch.float64: 1e-4,
    torch.bfloat16: 0.05,
    torch.float16: 0.01,
}


@dataclass
class Tuning:
    """What `optimize` did."""

    engine: str = "PyTorch"
    """What runs inputs of the shape that it was tuned for."""
    layers: dict[str, int] = field(default_factory=dict)
    """On PyTorch, how many convolutions and linear layers use each kind of kernel."""
    error: float = 0.0
    """The largest difference from the plain model's output, as a share of its largest value."""
    left_out: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        kernels = listed(f"{count} by {name}" for name, count in self.layers.items())
        text = f"Runs on {self.engine}" + (
            f", with layers: {kernels}" if kernels and self.engine == "PyTorch" else ""
        )
        return f"{text}. Relative error {self.error:.1e}." + "".join(
            f" Left out: {each}." for each in self.left_out
        )


class Shortcut(Protocol):
    """A faster way to run the whole net, for some inputs."""

    def takes(self, inputs: tuple[Tensor, ...]) -> bool: ...

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        """The output, or None if it has to leave the call to the plain program after all."""


class Converting(nn.Module):
    """A net that runs in `dtype`, on inputs meant for a model in `own_dtype`."""

    def __init__(
        self, net: nn.Module, own_dtype: torch.dtype, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.net, self.own_dtype, self.dtype = net, own_dtype, dtype

    def converted(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self.dtype is self.own_dtype:
            return inputs
        return tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs)

    def forward(self, *inputs: Tensor) -> Any:
        return self.net(*self.converted(inputs))


class Optimized(nn.Module):
    """A snapshot of a model for inference. It takes the same inputs and gives the same outputs.

    Ordinary calls take the `shortcut`. All others run `program`, which has only PyTorch's own
    operations, on the same weights.
    """

    def __init__(
        self,
        program: Converting,
        examples: dict[str, Tensor],
        has_folded_norms: bool,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.program, self.tuning = program, tuning
        self.shortcut: Shortcut | None = None
        self.input_names = ["x"] if list(examples) == ["input"] else list(examples)
        self._sample_shapes = [tuple(x.shape[1:]) for x in examples.values()]
        self._has_folded_norms = has_folded_norms
        self._weights = [
            (table, name, tensor)
            for module in program.modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
        ]
        self.eval()

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        if named or len(inputs) != len(self.input_names):
            rest = self.input_names[len(inputs) :]
            if len(inputs) + len(named) != len(self.input_names) or named.keys() != set(
                rest
            ):
                raise TypeError(
                    f"the model takes these inputs: {', '.join(self.input_names)}"
                )
            inputs += tuple(named[name] for name in rest)
        output = None
        if self.shortcut and self._is_ordinary(inputs) and self.shortcut.takes(inputs):
            with torch.no_grad(), suppress(ShapeChanged):
                output = self.shortcut(inputs)
        if output is None:
            if self._has_folded_norms:
                self._require_batch_axis(inputs)
            output = self.program(*inputs)
        if self.program.dtype is self.program.own_dtype:
            return output
        dtype = next(
            (x.dtype for x in inputs if x.is_floating_point()), self.program.own_dtype
        )
        return tree_map_only(
            Tensor, lambda y: y.to(dtype) if y.is_floating_point() else y, output
        )

    def _is_ordinary(self, inputs: tuple[Tensor, ...]) -> bool:
        """Whether the call wants only the values of a batch, from the snapshot's own weights."""
        dtypes = self.program.own_dtype, self.program.dtype
        return all(
            is_eager(x)
            and not (x.requires_grad and torch.is_grad_enabled())
            and not (x.is_meta or torch.is_autocast_enabled(x.device.type))
            and (x.dtype in dtypes or not x.is_floating_point())
            and x.dim() == len(shape) + 1
            and x.numel() > 0
            and x.size(0) == inputs[0].size(0)
            for x, shape in zip(inputs, self._sample_shapes)
        ) and all(table[name] is tensor for table, name, tensor in self._weights)

    def _require_batch_axis(self, inputs: tuple[Tensor, ...]) -> None:
        """Refuses inputs without a batch axis.

        With other axes a batch norm refuses or works on another one, which a folded norm cannot.
        """
        for name, x, shape in zip(self.input_names, inputs, self._sample_shapes):
            if isinstance(x, Tensor) and x.dim() != len(shape) + 1:
                wanted = ", ".join(["batch", *map(str, shape)])
                raise UsageError(
                    f"{name} has the shape {list(x.shape)}, but the model needs the axes [{wanted}]; "
                    f"for one sample, pass {name}[None]"
                )

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError(
                "an optimised model is a snapshot for inference; use optimize(model, training=True) to train"
            )
        return super().train(False)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """`.to()` and its kin may change nothing, since kernels hold their own copies of the weights."""
        held = (x for x in (*self.parameters(), *self.buffers()) if x.numel())
        if (first := next(held, None)) is not None:
            tensor = first.new_empty(0, dtype=self.program.dtype)
            moved = fn(tensor)
            if (moved.device, moved.dtype) != (tensor.device, tensor.dtype):
                raise UsageError(
                    "an optimised model is tuned for its device and dtype; move the original instead"
                )
        return self

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "an optimised model is a snapshot; load weights into the original, then optimise that"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Neither an OpenVINO model nor a CUDA graph goes into a copy.
        return {**vars(self), "tuning": replace(self.tuning, engine="PyTorch")}
