"""Give each of our layers the tensors of one of a live module's layers, by running our model.

A layer takes its weights as it is reached. Among the offers of the right shapes it prefers one
that saw the same values come in, and among those one that the same layers follow. If that leaves
a tie, and a later layer sees unfamiliar values, the latest ties are tried the other way.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import field, replace
from functools import partial
from itertools import islice
from math import inf, log
from typing import Any

from torch import Tensor, nn

from archdsl.graph import Graph, Node, Value
from archdsl.records import record
from archdsl.runtime import examples
from archdsl.runtime.examples import Fingerprint
from archdsl.runtime.weights.experts import with_expert_graphs
from archdsl.runtime.weights.offers import Offer, own_tensors
from archdsl.runtime.weights.singles import Single, choices, holders

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
# These two bound the work for each layer, so that the whole grows linearly.
_RETRIES = 64
_CANDIDATES = 32
_RETRIES_PER_MISS = 6
_LOOKAHEAD = 4
# Layers and arguments that a model and its spec may spell differently.
_PASSED_OVER = (
    "DO",
    "ChannelDropout",
    "AlphaDropout",
    "DropPath",
    "Pad",
    "Id",
    "Flatten",
    "GAP",
    "GMP",
)
_SAME_AS = {"Res": "Add", "+": "Add", "*": "Mul"}
_COMPARED = ("k", "s", "d", "slope", "mul", "add", "start", "mode", "eps", "heads")


@record
class Attempt:
    """One pass over our model."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    used: set[Offer] = field(default_factory=set)
    ties: list[tuple[str, int, int]] = field(default_factory=list)
    """The layers that had several equally good offers, with how many and which they took."""
    misses: list[tuple[str, int]] = field(default_factory=list)
    """The layers that saw unfamiliar values, each with the number of ties before it."""
    idle: list[str] = field(default_factory=list)
    """The layers that got no values, as those of an expert that no position chose."""
    outputs: list[Tensor] = field(default_factory=list)

    def alternatives(self) -> Iterator[tuple[str, str, int]]:
        """For each miss, and then for the outputs, other picks in the ties just before it."""
        for miss, before in (*self.misses, ("", len(self.ties))):
            changes = (
                (miss, layer, pick)
                for layer, count, taken in map(
                    self.ties.__getitem__, reversed(range(before))
                )
                for pick in range(count)
                if pick != taken
            )
            yield from islice(
                changes, _RETRIES_PER_MISS * (1 if miss else len(self.outputs))
            )


def _successors(graph: Graph, shared: Collection[str]) -> dict[Node, list[int]]:
    """For each node, hashes of it with what follows: for 0, 1, 2… steps, and last up to the outputs."""
    uses: dict[Value, list[list[int]]] = defaultdict(list)
    for place, (name, value) in enumerate(graph.outputs.items()):
        uses[value].append([hash(name if name in shared else place)] * (_LOOKAHEAD + 1))
    hashes = {}
    for node in reversed(graph.nodes):
        after, kind = uses[node.output], _SAME_AS.get(node.kind, node.kind)
        label = kind, node.shape, *map(vars(node.layer).get, _COMPARED)
        hashes[node] = [hash(label)] + [
            hash((label, *sorted(each[depth] for each in after)))
            for depth in (*range(_LOOKAHEAD - 1), _LOOKAHEAD)
        ]
        is_global_pool = kind.endswith(("AP", "MP")) and node.tensor.positions == 1
        for port, value in enumerate(node.positional_inputs):
            if kind in _PASSED_OVER or is_global_pool:
                uses[value] += after
            else:
                order = 0 if kind in ("Add", "Mul") else port
                uses[value].append([hash((order, each)) for each in hashes[node]])
    return hashes


def _shapes(tensors: Mapping[str, Tensor]) -> Hashable:
    """The shapes of a layer's tensors, without axes of size 1, as a key. A lone tensor may have any role."""
    shapes = {role: x.squeeze().shape for role, x in tensors.items()}
    shapes.pop("num_batches_tracked", None)
    return frozenset(shapes.items() if len(shapes) > 1 else shapes.values())


class Matcher:
    """Overwrites the weights of `model`, a scratch copy with the graph `ours`, but for those in `leave`."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Tensor],
        ours: Graph,
        theirs: Graph,
        offers: list[Offer],
        singles: list[Single],
        leave: Collection[str],
        tolerance: float,
    ) -> None:
        self._model, self._inputs, self._tolerance = model, inputs, tolerance
        self._state = model.state_dict(keep_vars=True)
        graphs = list(with_expert_graphs(ours))
        self._holders = holders(model, graphs, leave)
        self._layers = {
            name: module
            for name, module in model.named_modules()
            if name not in leave and name not in self._holders and own_tensors(module)
        }
        self.offers = _with_fused_projections_split(offers, model)
        self._singles: dict[Hashable, list[Single]] = defaultdict(list)
        for each in singles:
            self._singles[each.tensor.squeeze().shape].append(each)
        self._order = {offer: place for place, offer in enumerate(self.offers)}
        self._nodes = {
            node.module: node for graph in graphs for node in reversed(graph.nodes)
        }
        self._hashes = _successors(theirs, ours.outputs)
        for graph in graphs:
            self._hashes |= _successors(graph, theirs.outputs)

    def search(self, faults: Callable[[Attempt], int]) -> Attempt:
        """Tries other picks in the ties, and returns the best attempt.

        `faults` counts what is still wrong with an attempt.
        """
        picks: dict[str, int] = {}
        best, tried = self._attempt(picks), set[object]()
        for _ in range(_RETRIES):
            untried = (each for each in best.alternatives() if each not in tried)
            if not faults(best) or not (change := next(untried, None)):
                break
            tried.add(change)
            _, layer, pick = change
            attempt = self._attempt(picks | {layer: pick})
            now, was = ((len(each.misses), faults(each)) for each in (attempt, best))
            if not now[1] or now < was:
                best, picks[layer] = attempt, pick
                tried.clear()
        return best

    def _keys(self, node: Node | None, seen: list[Fingerprint]) -> list[Hashable]:
        """Where an offer is filed: by what follows it, and by its input's peak, to within the tolerance."""
        peaks = [each.peak for each in seen if each.is_finite]
        bands = [round(log(peak + 1e-30) / (3 * self._tolerance)) for peak in peaks]
        follows = (self._hashes[node][-1],) if node and node in self._hashes else ()
        return [follows, "any", *bands] if bands else [follows, "any", "blind"]

    def _attempt(self, picks: Mapping[str, int]) -> Attempt:
        attempt, waiting = Attempt(), dict(self._layers)
        free: dict[Hashable, dict[Offer, None]] = defaultdict(dict)
        filed = {
            offer: [
                (_shapes(offer.tensors), key)
                for key in self._keys(offer.node, offer.seen)
            ]
            for offer in self.offers
        }
        for offer, keys in filed.items():
            for key in keys:
                free[key][offer] = None
        habits: dict[object, int] = {}
        holding, taken, taken_alone = dict(self._holders), set[int](), set[int]()

        def choose(name: str, place: object, count: int) -> int:
            # A block's layer picks as it did in the block before, so one retry settles them all.
            habits[place] = picks.get(name, habits.get(place, 0))
            pick = min(habits[place], count - 1)
            if count > 1:
                attempt.ties.append((name, count, pick))
            return pick

        def give(key: str, own: Tensor, theirs: Tensor) -> None:
            attempt.tensors[key] = theirs.detach().reshape(own.shape)
            own.copy_(attempt.tensors[key])
            taken.add(theirs.data_ptr())

        def take_singles(name: str, module: nn.Module, args: Any) -> None:
            if (groups := holding.pop(name, None)) is None:
                return
            inputs = examples.results(args)
            if inputs and not inputs[0].numel():
                attempt.idle.append(name)
            seen = Fingerprint.of(inputs[0]) if inputs else None
            for group in groups:
                first, node = next(iter(group.items()))
                alike = self._singles[self._state[first].squeeze().shape]
                left = [x for x in alike if x.tensor.data_ptr() not in taken]
                options = choices(group, left, seen, self._tolerance)
                chosen = options[choose(first, node.span, len(options))]
                for key, single in zip(group, chosen):
                    give(key, self._state[key], single.tensor)
                    taken_alone.add(single.tensor.data_ptr())

        def take(name: str, module: nn.Module, args: Any) -> None:
            if waiting.pop(name, None) is None:
                return
            if not args[0].numel():
                attempt.idle.append(name)
                return
            own, seen = own_tensors(module), Fingerprint.of(args[0])
            holder, _, part = name.rpartition(".")
            node = self._nodes.get(name) or self._nodes.get(holder)
            keys = [*self._keys(node, [seen]), "blind"]
            keys += [
                key + step for key in keys if isinstance(key, int) for step in (-1, 1)
            ]
            shapes = _shapes(own)
            near = {x for key in keys for x in islice(free[shapes, key], _CANDIDATES)}
            near = {
                offer
                for offer in near
                if taken_alone.isdisjoint(x.data_ptr() for x in offer.tensors.values())
            }
            options, is_familiar = self._ranked(near, node, seen)
            if not is_familiar:
                attempt.misses.append((name, len(attempt.ties)))
            if not options:
                return
            place = node and (node.span, part if node.module != name else "")
            attempt.used.add(offer := options[choose(name, place, len(options))])
            for key in filed[offer]:
                free[key].pop(offer, None)
            roles = offer.tensors
            roles = roles if len(roles) > 1 else dict(zip(own, roles.values()))
            for role in own.keys() & roles.keys():
                give(f"{name}.{role}", own[role], roles[role])

        with ExitStack() as stack, examples.comparable():
            for hook, names in ((take, self._layers), (take_singles, self._holders)):
                for name in names:
                    module = self._model.get_submodule(name)
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(hook, name))
                    )
            attempt.outputs = examples.results(self._model(*self._inputs))
        return attempt

    def _ranked(
        self, offers: set[Offer], node: Node | None, seen: Fingerprint
    ) -> tuple[list[Offer], bool]:
        """The offers worth trying, best first, and whether they can have seen these values."""
        errors = {x: min(map(seen.distance, x.seen), default=inf) for x in offers}
        # Layers in a row can see nearly the same values, but a true tie is as close as the closest.
        limit = min(2 * min(errors.values(), default=0) + 1e-6, self._tolerance)
        alike = [each for each in offers if errors[each] <= limit]
        blind = [each for each in offers if not each.seen]

        def rank(offer: Offer) -> tuple[int, int]:
            ours, theirs = (
                self._hashes.get(n, []) if n else [] for n in (node, offer.node)
            )
            return -sum(a == b for a, b in zip(ours, theirs)), self._order[offer]

        options = sorted(alike or blind or offers, key=rank)
        return options if alike else options[:1], bool(alike or blind)


def _with_fused_projections_split(offers: list[Offer], model: nn.Module) -> list[Offer]:
    """Split each layer that gives queries, keys and values at once, unless we have such a layer too."""
    own = {tuple(parameter.shape) for parameter in model.parameters()}
    splits = {}
    for module in model.modules():
        if all(hasattr(module, part) for part in _PROJECTIONS):
            rows = [getattr(module, part).out_features for part in _PROJECTIONS]
            splits[sum(rows), getattr(module, _PROJECTIONS[0]).in_features] = rows
    result = []
    for offer in offers:
        shape = (
            tuple(offer.tensors["weight"].shape) if "weight" in offer.tensors else ()
        )
        if shape in splits and shape not in own:
            parts = zip(
                *(tensor.split(splits[shape]) for tensor in offer.tensors.values())
            )
            result += [
                replace(offer, tensors=dict(zip(offer.tensors, part))) for part in parts
            ]
        else:
            result.append(offer)
    return result
