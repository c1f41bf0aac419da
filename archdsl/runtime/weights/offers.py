"""Read off a live module's trace which tensors belong together as one layer's."""

from collections import defaultdict
from dataclasses import field

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from archdsl.graph import Node, Region
from archdsl.records import record
from archdsl.runtime.examples import Fingerprint, storage_of
from archdsl.runtime.tracing import Tracer, tidy
from archdsl.runtime.tracing.readers.modules import attention_weights
from archdsl.runtime.weights.singles import USUAL_ROLES, Single

_ROLES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


@record
class Offer:
    """The tensors of one layer of the source, by their role: weight, bias and so on."""

    name: str
    tensors: dict[str, Tensor]
    seen: list[Fingerprint] = field(default_factory=list)
    """The inputs that the layer got, if they are known."""
    node: Node | None = None
    is_needed: bool = True
    """Whether the source's outputs may depend on it."""


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A layer's tensors as it uses them, so after pruning or weight norm; none for other modules."""
    named = [
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ]
    if not (named or is_parametrized(module)):
        return {}
    found = {role: getattr(module, role, None) for role in _ROLES}
    roles = {role: each for role, each in found.items() if isinstance(each, Tensor)}
    # Such as weight_orig and weight_mask, from which the weight is computed.
    parts = tuple(f"{role}_" for role in roles)
    tensors = roles | {name: each for name, each in named if not name.startswith(parts)}
    own = {
        name if roles else USUAL_ROLES.get(name, name): tensor
        for name, tensor in tensors.items()
        if name not in module._non_persistent_buffers_set
    }
    # A layer may hold an activation. A lone `bias` beside submodules is as often an attention mask.
    is_layer = own.keys() == roles.keys() != {"bias"} or not any(module.children())
    return own if is_layer else {}


class OfferTracer(Tracer):
    """Traces a source, and notes what comes into each of its layers."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__(source)
        self._seen: dict[Node | Region | None, Fingerprint] = {}
        self._calls: dict[nn.Module, list[Fingerprint]] = defaultdict(list)
        self._entered: dict[nn.Module, int] = {}

    def before(self, site: Node | Region | None, x: Tensor) -> None:
        if isinstance(site, Node) and "weight" in site.input_names:
            # Its module offers the weight that it computes.
            return
        module = self.recording.module
        has_tensors = module._parameters or module._buffers or is_parametrized(module)
        if isinstance(site, Node) or has_tensors:
            self._seen[site] = Fingerprint.of(x)
            self._calls[module].append(self._seen[site])
            self._entered.setdefault(module, len(self.trace.parameters))

    def singles(self) -> list[Single]:
        """Each of the source's tensors of floats alone, in the order that they were first used."""
        used = {x: place for place, x in enumerate(self.trace.parameters)}
        places: dict[Single, int] = {}
        for path, module in self.trace.modules[None].named_modules():
            is_torch = type(module).__module__.startswith("torch.nn.modules.")
            is_layer = is_torch and module in self._calls
            for name, x in (
                *module.named_parameters(path, recurse=False),
                *module.named_buffers(path, recurse=False),
            ):
                if x.is_floating_point():
                    single = Single(name, x, self._calls.get(module, []), is_layer)
                    places[single] = used.get(x, self._entered.get(module, len(used)))
        return sorted(places, key=places.__getitem__)

    def offers(self) -> list[Offer]:
        """The layers that have tensors, in the order that they ran.

        A module with an opaque operation counts as one.
        """
        trace = self.trace
        names = {
            storage_of(x): name for name, x in trace.modules[None].named_parameters()
        }
        unread = {gap.node.region for gap in trace.gaps if gap.node}
        is_whole = not (trace.obstacles() or trace.stored)
        nodes = {node.region: node for node in self._seen if isinstance(node, Node)}
        tidy(trace, fusing=False)
        needed, whole, offers = set(trace.graph), set(), dict[object, Offer]()
        for site, seen in self._seen.items():
            region = site.region if isinstance(site, Node) else site
            module, path = trace.modules[region], region.path if region else ""
            node, sights = nodes.get(region), [seen]
            if isinstance(site, Node):
                if region in whole:
                    continue
                node, tensors = site, dict(trace.weights[site])
                if (count := getattr(module, "num_batches_tracked", None)) is not None:
                    tensors["num_batches_tracked"] = count
                first = storage_of(next(iter(tensors.values())))
                path = names.get(first, path).removesuffix(".weight")
                # The module may pad its input before the layer gets it.
                sights.append(self._seen.get(region, seen))
                key: object = (site.kind, *(x.data_ptr() for x in tensors.values()))
            elif (region in unread or not node) and "parametrizations" not in path:
                is_attention = isinstance(module, nn.MultiheadAttention)
                tensors = (
                    attention_weights(module) if is_attention else own_tensors(module)
                )
                key = module
                whole |= {region} if tensors else set()
            else:
                continue
            is_needed = not is_whole or node in needed
            for part, roles in _by_projection(tensors).items():
                offer = Offer(path, roles, [], node, is_needed)
                offer = offers.setdefault((key, part), offer)
                offer.seen += [] if part == "o_proj" else sights
        return [*offers.values(), *self._loose(list(offers.values()), whole)]

    def _loose(self, offers: list[Offer], whole: set[Region | None]) -> list[Offer]:
        """The parameters that no layer has whole, such as a class token that is repeated."""
        trace = self.trace
        taken = {(storage_of(x), x.numel()) for o in offers for x in o.tensors.values()}
        layers = [trace.modules[region] for region in whole]
        layers += [
            m for m in trace.modules.values() if isinstance(m, nn.MultiheadAttention)
        ]
        taken |= {(storage_of(x), x.numel()) for m in layers for x in m.parameters()}
        names = {x: name for name, x in trace.modules[None].named_parameters()}
        loose: dict[str, Tensor] = {
            names[x]: x
            for x in trace.parameters
            if x in names and (storage_of(x), x.numel()) not in taken
        }
        # A model may use a layer's weight and bias without calling the layer.
        pairs = [
            path
            for path, module in trace.modules[None].named_modules()
            if module not in self._calls
            and loose.keys() >= {f"{path}.weight", f"{path}.bias"}
        ]
        found = {
            path: {role: loose.pop(f"{path}.{role}") for role in ("weight", "bias")}
            for path in pairs
        }
        found |= {name: {"weight": x} for name, x in loose.items()}
        return [
            Offer(name, tensors, is_needed=bool(trace.gaps or trace.stored))
            for name, tensors in found.items()
        ]


def _by_projection(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Attention's four projections apart, as our modules hold them. Other layers have one part."""
    parts: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        part, _, role = name.rpartition(".")
        parts.setdefault(part, {})[role] = tensor
    return parts
