"""Run a program."""

import threading
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map

from archdsl.diagnostics import UsageError
from archdsl.runtime.tuning.program import Program


def as_module(program: Program) -> fx.GraphModule:
    """Straight-line Python that frees each tensor after its last use."""
    graph, root = fx.Graph(), nn.Module()
    values = {
        op: graph.placeholder(f"x{number}")
        for number, op in enumerate(program.inputs.values())
    }
    for number, op in enumerate(program):
        name = f"op{number}"
        root.add_module(name, op.module)
        inputs = [values[source] for source in op.inputs]
        split = len(inputs) - len(op.keywords)
        values[op] = graph.call_module(
            name, tuple(inputs[:split]), dict(zip(op.keywords, inputs[split:]))
        )
    # The caller gets the memory layout that the plain model would give.
    results = {
        name: graph.call_method("contiguous", (values[op],))
        for name, op in program.outputs.items()
    }
    graph.output(results.get("", results))
    return fx.GraphModule(root, graph)


class CapturedGraph:
    """A CUDA graph of one call, which replays all its kernels with one launch."""

    def __init__(self, module: nn.Module, examples: tuple[Tensor, ...]) -> None:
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

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = as_module(program).requires_grad_(False)
        self.input_names = list(program.inputs)
        self.captured: CapturedGraph | None = None
        self.eval()

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        rest = (
            ["x"]
            if self.input_names[len(inputs) :] == ["input"]
            else self.input_names[len(inputs) :]
        )
        if len(inputs) + len(named) != len(self.input_names) or named.keys() != set(
            rest
        ):
            raise TypeError(
                f"the model takes {len(self.input_names)} inputs: {', '.join(self.input_names)}"
            )
        inputs += tuple(named[name] for name in rest)
        with torch.no_grad():
            return (
                self.captured(inputs)
                if self.captured and self.captured.takes(inputs)
                else self.program(*inputs)
            )

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError(
                "an optimised model is a snapshot for inference; train the original, then optimise again"
            )
        return super().train(False)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # Moving the weights would leave the captured graph pointing at freed memory.
        self.captured = None
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "captured": None}
