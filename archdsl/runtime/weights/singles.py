"""Match the tensors that belong to no whole layer: a `Param`, a `Buffer`, or a computed weight's bias.

They get their values when the module that holds them is entered, since an equation may use them at once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice, permutations

from torch import Tensor, nn

from archdsl.graph import Graph, Node
from archdsl.records import record
from archdsl.runtime.examples import Fingerprint

USUAL_ROLES = {"gamma": "weight", "beta": "bias"}
_ORDERS = 6
_SPARES = 2


@record
class Single:
    """One tensor of the source."""

    name: str
    tensor: Tensor
    seen: list[Fingerprint]
    """What came into the module that holds it."""
    is_in_torch_layer: bool
    """Whether that module is one of PyTorch's own, whose tensors most likely go to a layer of ours."""


def holders(
    model: nn.Module, graphs: Iterable[Graph], leave: Collection[str]
) -> dict[str, list[dict[str, Node]]]:
    """For each module that holds single tensors, their keys and nodes, in groups of one shape."""
    found: dict[str, dict[object, dict[str, Node]]] = defaultdict(dict)
    for node in (node for graph in graphs for node in graph):
        tensors = node.weights | node.buffers
        if list(tensors) in ([""], ["bias"]) and node.module not in leave:
            [(name, shape)] = tensors.items()
            path = node.key(name).rpartition(".")[0]
            # A list of modules or of parameters is never called.
            while type(model.get_submodule(path)).forward is nn.Module.forward:
                path = path.rpartition(".")[0]
            sizes = tuple(size for size in shape if size != 1)
            found[path].setdefault(sizes, {})[node.key(name)] = node
    return {path: list(groups.values()) for path, groups in found.items()}


def choices(
    keys: Collection[str],
    free: list[Single],
    seen: Fingerprint | None,
    tolerance: float,
) -> list[tuple[Single, ...]]:
    """Ways to give each key a tensor, likeliest first. `free` is in the order of use, as the keys are."""
    evidence = {
        each: (not each.is_in_torch_layer)
        + bool(seen and any(seen.distance(x) <= tolerance for x in each.seen))
        for each in free
    }
    best: list[Single] = []
    for key in islice(keys, len(free)):
        scores = {
            each: score + (_role(each.name) == _role(key))
            for each, score in evidence.items()
        }
        best.append(max(scores, key=scores.__getitem__))
        del evidence[best[-1]]
    spares = sorted(evidence, key=lambda each: -evidence[each])[:_SPARES]
    return [
        *islice(permutations(best), _ORDERS),
        *(
            (*best[:place], spare, *best[place + 1 :])
            for spare in spares
            for place in range(len(best))
        ),
    ]


def _role(key: str) -> str:
    name = key.rpartition(".")[2]
    return USUAL_ROLES.get(name, name)
