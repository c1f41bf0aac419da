"""Run a program."""

import operator
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.runtime.tuning.program import Op, Program


@dataclass
class Tuning:
    """What `optimize` did."""

    engine: str = "PyTorch"
    """What runs inputs of the shape that it was tuned for. Others always run on PyTorch."""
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


def as_module(
    program: Program,
    first: Collection[Op] = (),
    wrap: Callable[[nn.Module], nn.Module] = lambda part: part,
) -> nn.Module:
    """Straight-line Python that frees each tensor after its last use.

    The operations in `first` become a module of their own, which is passed through `wrap`.
    """
    inputs, ops, outputs = (
        list(program.inputs.values()),
        [op for op in program if op not in first],
        program.outputs,
    )
    if first:
        needed = {*outputs.values(), *(source for op in ops for source in op.inputs)}
        results = [op for op in first if op in needed]
        part = Op(
            wrap(
                _graph_module(
                    inputs, first, lambda values: tuple(values[op] for op in results)
                )
            ),
            inputs,
        )
        ops.insert(0, part)

    def finish(values: dict[Op, fx.Node]) -> Any:
        # The caller gets the memory layout that the plain model would give.
        named = {
            name: values[op].graph.call_method("contiguous", (values[op],))
            for name, op in outputs.items()
        }
        return named.get("", named)

    return _graph_module(inputs, ops, finish, {part: results} if first else {})


def _graph_module(
    inputs: list[Op],
    ops: Collection[Op],
    finish: Callable[[dict[Op, fx.Node]], Any],
    several: dict[Op, list[Op]] | None = None,
) -> fx.GraphModule:
    graph, root = fx.Graph(), nn.Module()
    values = {op: graph.placeholder(f"x{number}") for number, op in enumerate(inputs)}
    for number, op in enumerate(ops):
        name = f"op{number}"
        root.add_module(name, op.module)
        positional, named = op.arguments([values[source] for source in op.inputs])
        values[op] = graph.call_module(name, positional, {**named})
        for position, result in enumerate((several or {}).get(op, ())):
            values[result] = graph.call_function(
                operator.getitem, (values[op], position)
            )
    graph.output(finish(values))
    return fx.GraphModule(root, graph)


class CapturedGraph:
    """A CUDA graph of one call, which replays all its kernels with one launch."""

    def __init__(
        self, module: Callable[..., Any], examples: tuple[Tensor, ...]
    ) -> None:
        self._inputs = tuple(example.clone() for example in examples)
        self._device = examples[0].device
        self._lock = threading.Lock()
        with torch.cuda.device(self._device), torch.no_grad():
            # Libraries choose and set up their kernels on the first calls, which a capture cannot hold.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    module(*self._inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._output = module(*self._inputs)
            self._finished = torch.cuda.Event()

    def takes(self, inputs: tuple[Tensor, ...]) -> bool:
        return all(
            (x.shape, x.dtype, x.device) == (own.shape, own.dtype, own.device)
            for x, own in zip(inputs, self._inputs)
        )

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        with self._lock, torch.cuda.device(self._device):
            # A caller on another stream may still be reading the graph's buffers.
            self._finished.wait()
            for own, x in zip(self._inputs, inputs):
                own.copy_(x)
            self._graph.replay()
            output = tree_map(Tensor.clone, self._output)
            self._finished.record()
        return output


class Optimized(nn.Module):
    """A snapshot of a model for inference. It takes the same inputs and gives the same outputs."""

    def __init__(
        self,
        program: nn.Module,
        input_names: list[str],
        dtype: torch.dtype,
        own_dtype: torch.dtype,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.program, self.tuning = program, tuning
        self.input_names = ["x"] if input_names == ["input"] else input_names
        self.dtype, self.converts = dtype, dtype is not own_dtype
        self.whole: Any = None
        """Runs the whole net at once, on the inputs that it `takes`."""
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
        with torch.no_grad():
            output = (
                self.whole(inputs)
                if self.whole and self.whole.takes(inputs)
                else self.run(*inputs)
            )
        dtype = next(
            (x.dtype for x in inputs if x.is_floating_point()),
            torch.float32 if self.converts else self.dtype,
        )
        return (
            output
            if dtype is getattr(output, "dtype", None)
            else tree_map(lambda y: y.to(dtype) if y.is_floating_point() else y, output)
        )

    def run(self, *inputs: Tensor) -> Any:
        return self.program(
            *(
                x.to(self.dtype) if self.converts and x.is_floating_point() else x
                for x in inputs
            )
        )

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError(
                "an optimised model is a snapshot for inference; use optimize(model, training=True) to train"
            )
        return super().train(False)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """`.to()` and its kin may change nothing, since kernels hold their own copies of the weights."""
        for tensor in list(self.parameters())[:1]:
            moved = fn(tensor.data)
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
        return {**vars(self), "whole": None}
