"""Run a traced call. Where a model's sizes do not fit, make up a result, so that the rest can be read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from archdsl.graph import Node, Value
from archdsl.layers.rearrange import WILDCARD
from archdsl.runtime.examples import name_of, results
from archdsl.runtime.tracing import sizes
from archdsl.runtime.tracing.recording import Recording, Unfit
from archdsl.runtime.tracing.trace import Blame, ShapeClaim, Unreadable
from archdsl.runtime.tracing.views import Batch, View
from archdsl.symbols import known

_META, _CPU = torch.device("meta"), torch.device("cpu")


class TorchCall(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: Any

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def off_meta(self) -> "TorchCall":
        """A model on the meta device computes its constants on the CPU, where they have values."""
        tensors = results(self[1:])
        if tensors and all(x.is_meta for x in tensors):
            return self
        if (
            name_of(self.func) in ("to", "type_as")
            and tensors[1:]
            and tensors[1].is_meta
        ):
            return TorchCall(torch.Tensor.to, (tensors[0], tensors[1].dtype), {})
        args, kwargs = tree_map_only(
            lambda each: isinstance(each, torch.device) and each == _META,
            lambda _: _CPU,
            self[1:],
        )
        return TorchCall(self.func, args, kwargs).on_meta()

    def on_meta(self) -> "TorchCall":
        """This call with all its tensors on the meta device, if any is."""
        if not any(x.is_meta for x in results(self[1:])):
            return self
        moved = tree_map_only(torch.Tensor, lambda x: x.to(_META), self[1:])
        return TorchCall(self.func, *moved)


def claiming(r: Recording, x: Value, features: int, why: Unreadable) -> Value:
    """`x` behind a claim that it has the features that the next layer was built for."""
    if not r.importing:
        raise why
    r.miss(why)
    r.trace.is_broken = True
    expected = x.tensor.resized(features)
    pattern = expected.resized(spatial=[WILDCARD] * expected.rank).shape
    return r.add(Node(ShapeClaim(shape=pattern), [x]), expected)


def result(r: Recording, reading: object) -> torch.Tensor | None:
    """Zeros in place of what PyTorch has refused to compute, if their shape is clear."""
    if isinstance(reading, Unfit):
        reading = _forced(r, reading)
    elif isinstance(reading, Unreadable) and reading.blame is Blame.SIZES:
        r.miss(reading)
    if not (isinstance(reading, View) and r.trace.is_broken):
        return None
    made_up = torch.zeros(sizes.plain(reading.shape))
    r.traced[made_up], r.made_up[made_up] = reading, True
    return made_up


def _forced(r: Recording, unfit: Unfit) -> View:
    """Add a node that does not fit, so that the checker can explain it in the spec."""
    node = unfit.node
    r.miss(Unreadable(f"in {r.layer}, {unfit.reason}", _cure(node), Blame.SIZES))
    r.trace.is_broken = True
    y = node.x
    if node.kind == "Concat":
        y = y.resized(sum(each.tensor.features for each in node.inputs))
    elif "k" in (arguments := vars(node.layer)):
        y = y.resized(arguments.get("out"), [1] * y.rank)
    assert known(y.shape)
    return r.view(r.add(node, y), Batch(0, r.batch_axis()))


def _cure(node: Node) -> str:
    if "k" in vars(node.layer):
        return "Give the model a larger input, or use fewer strides or more padding before this."
    return "Give the tensors one size, through the channels, stride and padding of the layers before."
