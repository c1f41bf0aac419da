"""Run a model on real values, and keep enough of what it computed to tell whether another agrees."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from archdsl.runtime import examples
from archdsl.runtime.examples import Fingerprint
from archdsl.runtime.tracing import frames, guards

_TOLERANCE = 1e-3
_LOUD = 1e4
_WATCHED = ("conv", "linear", "batch_norm", "layer_norm", "group_norm")


class Observation(TorchFunctionMode):
    """One run in inference. A deep net with random weights forgets its input, so layers are noted too.

    With `taming`, a norm's statistics are raised where values would grow at each block until they overflow.
    """

    def __init__(
        self, model: nn.Module, inputs: Sequence[Tensor], taming: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self._taming = inputs, taming
        self._names = {
            x.data_ptr(): name
            for name, x in model.state_dict().items()
            if torch.is_tensor(x)
        }
        self.layers: dict[Hashable, list[Fingerprint]] = defaultdict(list)
        """By the weights that they used."""
        self.branches: dict[Hashable, set[bool]] = defaultdict(set)
        """What came of each line that tests a tensor."""
        with examples.comparable(), torch.random.fork_rng(devices=[]), self:
            returned = model(*(x.clone() for x in inputs))
        self.outputs = examples.named_results(returned)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = examples.name_of(func), kwargs or {}
        if name == "batch_norm" and self._taming and args[2:] and args[2] is not None:
            power, variance = args[0].square().mean(), args[2]
            if power > _LOUD * variance.mean():
                variance.mul_(power / variance.mean())
        if guards.writes(name, kwargs) or kwargs.get("max_norm"):
            # The importer's copy of a model shares its weights with the user's.
            args = tree_map_only(self._is_stored, torch.clone, args)
        result = func(*args, **kwargs)
        if name in guards.TESTS:
            self.branches[frames.models_line()].add(bool(result))
        elif name.startswith(_WATCHED) and not result.is_meta:
            weights = examples.results([args[1:], kwargs])
            if weights and all(x.data_ptr() in self._names for x in weights):
                key = (
                    (name, result.numel()),
                    *sorted((x.data_ptr(), x.numel()) for x in weights),
                )
                self.layers[key].append(Fingerprint.of(result))
        return result

    def _is_stored(self, x: object) -> bool:
        return isinstance(x, Tensor) and examples.storage_of(x) in self._names

    def _name(self, key: Any) -> str:
        return self._names[key[1][0]].rpartition(".")[0] or "the first layer"

    def overflow(self) -> str:
        """The first layer whose values are not finite, if any."""
        keys = (
            key
            for key, runs in self.layers.items()
            if not all(each.is_finite for each in runs)
        )
        return next(map(self._name, keys), "")

    def difference(self, other: "Observation", names: dict[str, str]) -> str:
        """Where the other first computes something else, if anywhere. `names` gives our outputs' for its."""
        for key, (ours, *again) in self.layers.items():
            theirs = other.layers.get(key, ())
            if (
                len(theirs) == 1
                and not again
                and ours.is_finite
                and ours.distance(theirs[0]) > _TOLERANCE
            ):
                return f"first at {self._name(key)}"
        errors = (
            examples.relative_error(y, self.outputs[names[name]])
            if names[name] in self.outputs
            else inf
            for name, y in other.outputs.items()
        )
        return "" if max(errors) <= _TOLERANCE else "in its outputs"
