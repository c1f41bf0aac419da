"""For each node of a causal graph, the function that computes its new positions."""

import math
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archdsl import layers
from archdsl.analysis.causality import Timeline
from archdsl.graph import Node, Value
from archdsl.layers.attention import Attention
from archdsl.layers.axis_maps import KEYS, Cut, Last, Running, Sliding, place_of
from archdsl.layers.base import called_with
from archdsl.layers.functions.axes import CumulativeSum
from archdsl.layers.functions.sequences import Attend, MatrixScan, Rope, Scan
from archdsl.layers.rearrange import Reshape
from archdsl.layers.recurrent import Recurrent
from archdsl.layers.resize import Within
from archdsl.layers.rotary import Rotary
from archdsl.runtime.modules import FormulaLayer, module_for
from archdsl.runtime.stepping.state import (
    Clock,
    Function,
    History,
    Once,
    RunningMatrixScan,
    RunningRNN,
    RunningScan,
    RunningTotal,
)


class NodeStep(NamedTuple):
    function: Function
    """It takes all of the node's inputs in order, each cut to its rows and keys."""
    is_plain: bool = True
    """Whether it keeps nothing, and need not know which positions it gets."""


class StepMaker:
    def __init__(
        self,
        timeline: Timeline,
        clock: Clock,
        length: int,
        like: Tensor,
    ) -> None:
        """`like` has the model's device and dtype."""
        self._timeline, self._clock, self._length = timeline, clock, length
        self._like = like
        self._rotation = cache(self._make_rotation)

    def step(self, node: Node, module: nn.Module) -> NodeStep:
        if function := self._stateful(node, module):
            return NodeStep(function, is_plain=False)
        return NodeStep(self._unsized(node) or _positional(module, node))

    def _unsized(self, node: Node) -> Function | None:
        """A form for any length, of a layer whose own code holds the length that was checked."""
        stream = self._timeline.streams.get(node.output)
        if not (stream and isinstance(node.layer, Reshape | Within)):
            return None
        sources = {use: axis + 1 for _, axis, use in self._timeline.arrivals(node)}
        return lambda x: x.reshape(
            len(x),
            *(
                x.size(sources[at]) if at in sources else n
                for at, n in enumerate(node.shape)
            ),
        )

    def _stateful(self, node: Node, module: nn.Module) -> Function | None:
        """A layer's form that remembers earlier positions; None if new positions need nothing of them."""
        timeline, layer = self._timeline, node.layer
        rows = timeline.rows.get(node.output)
        for x, axis, use in timeline.arrivals(node):
            if isinstance(use, Sliding | Cut):
                return self._sliding(node, module, x, axis, use)
            if isinstance(layer, Recurrent) and isinstance(use, Running | Last):
                return RunningRNN(module, layer.last)
            if isinstance(use, Running) and use.axis == rows:
                return self._running(node, module, use.axis + 1)
        if isinstance(layer, Attention) and rows == 0:
            return self._attention(node, layer, module)
        if isinstance(layer, Attend) and layer.causal and node in timeline.keys:
            later = replace(node, layer=layer.with_arguments(causal=False))
            first, rest = module.forward, FormulaLayer(later, self._like).eval().forward
            return lambda *given: (rest if self._clock.start else first)(*given)
        return None

    def _lead(self, x: Value) -> int:
        return self._timeline.streams[x].lead

    def _running(self, node: Node, module: nn.Module, dim: int) -> Function:
        layer, lead = node.layer, self._lead(node.output)
        if isinstance(layer, CumulativeSum):
            return RunningTotal(module.forward, dim)
        if isinstance(layer, MatrixScan):
            return RunningMatrixScan()
        if isinstance(layer, Scan):
            run, maps = RunningScan(), node.ask(layer.axis_maps)
            present = [set(map(place_of, each)) for each in maps]
            a_axes, b_axes = (
                (
                    slice(None),
                    *(
                        slice(None) if at in own else None
                        for at in range(len(node.shape))
                    ),
                )
                for own in present
            )
            return lambda a, b: run(a[a_axes], b[b_axes])
        if isinstance(layer, Rope):
            return self._rotation(Rotary.of(layer, layer.base), node.shape[-1], lead)
        # What remains adds a vector to each position.
        table = module(self._like.new_zeros(1, self._length + lead, node.shape[-1]))
        return lambda x: x + table.narrow(1, *self._clock.rows(lead))

    def _make_rotation(self, rotary: Rotary, features: int, lead: int) -> Function:
        """Each feature becomes a sum of itself and its partner, by factors that `rope` itself gives."""
        device, turned = self._like.device, rotary.features or features
        own = torch.arange(features, device=device)
        partner = own ^ 1 if rotary.interleaved else (own + turned // 2) % turned
        partner = torch.where(own < turned, partner, own)
        is_first = (own <= partner).expand(self._length + lead, -1)
        probe = Value(layers.Tensor(tuple(is_first.shape), batch=None))
        rope = FormulaLayer(Node(Rope(**rotary._asdict()), [probe]))
        firsts, seconds = (rope(x.to(self._like.dtype)) for x in (is_first, ~is_first))
        cos = torch.where(is_first, firsts, seconds)
        sin = torch.where(is_first, seconds, firsts)

        def rotate(x: Tensor) -> Tensor:
            rows = self._clock.rows(lead)
            partners = x.index_select(-1, partner)
            return (x * cos.narrow(0, *rows)).addcmul_(partners, sin.narrow(0, *rows))

        return rotate

    def _sliding(
        self, node: Node, module: nn.Module, x: Value, axis: int, use: Sliding | Cut
    ) -> Function:
        """The layer runs on the new positions and a few before. What its padding has spoilt is cut off."""
        dim, at = axis + 1, node.inputs.index(x)
        before = use.before if isinstance(use, Sliding) else -use.start
        had, lead = self._lead(x), self._lead(node.output)
        history = History(dim, keep=had + before - lead)
        run = _positional(module, node)

        def step(*given: Tensor) -> Tensor:
            window = history(given[at])
            first, count = self._clock.rows(lead)
            first -= self._clock.stop + had - window.size(dim)
            if isinstance(use, Cut):
                return window.narrow(dim, first + use.start, count)
            if (
                isinstance(module, nn.Conv1d)
                and window.size(dim) == use.reach
                and (first, count) == (before, 1)
            ):
                return _one_cell(module, window)
            y = run(*given[:at], window, *given[at + 1 :])
            return y.narrow(dim, first, count)

        return step

    def _attention(self, node: Node, layer: Attention, module: nn.Module) -> Function:
        """The layer's own code, with a cache behind its projections."""
        # The class in a model's source has only the options that its net uses.
        attention: Any = module_for(node, module.state_dict())
        parts: dict[str, list[Function]] = {
            name: [each.forward] for name, each in module.named_children()
        }
        queries, keys = (parts.setdefault(f"{x}_norm", []) for x in "qk")
        if layer.rope is not None:
            features, lead = layer.head_features(node.x), self._lead(node.output)
            rotate = self._rotation(layer.rotary, features, lead)
            queries.append(rotate)
            keys.append(rotate)
        has_cache = self._timeline.keys.get(node) == KEYS
        window = layer.window or math.inf
        if has_cache:
            keys.append(History(2, window - 1))
            parts["v_proj"].append(History(1, window - 1))
        else:
            parts |= {x: [Once(*parts[x])] for x in ("k_proj", "v_proj")}
        chains = {name: partial(reduce, _apply, each) for name, each in parts.items()}
        vars(attention).update(chains, qk_norm=True, rope=None)

        def step(x: Tensor, *others: Tensor) -> Tensor:
            named = dict(zip(node.input_names, others))
            if self._clock.start:
                attention.causal = False
                if layer.window:
                    named = {name: y[..., -layer.window :] for name, y in named.items()}
            y: Tensor = attention.forward(x, **named)
            return y

        return step


def _apply(x: Tensor, function: Function) -> Tensor:
    return function(x)


def _positional(module: nn.Module, node: Node) -> Function:
    if isinstance(module, FormulaLayer) or not node.input_names:
        return module.forward
    return lambda *given: called_with(module.forward, given, node.input_names)


def _one_cell(conv: nn.Conv1d, window: Tensor) -> Tensor:
    """The output that sees all of `window`. A convolution's kernels take long to start."""
    taps = window[..., :: conv.dilation[0]]
    if conv.groups == 1:
        y = F.linear(taps.flatten(1), conv.weight.flatten(1))
    else:
        weight = conv.weight.flatten(1).unflatten(0, (conv.groups, -1))
        y = (taps.reshape(len(taps), conv.groups, 1, -1) * weight).sum(-1).flatten(1)
    return (y if conv.bias is None else y + conv.bias)[..., None]
