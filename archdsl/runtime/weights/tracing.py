"""Find which of a live module's tensors belongs where, by running both models on one input.

Our layers take their weights as they are reached. Among the source's layers of the right
shapes, each prefers the first that saw the same values come in, which tells reordered
branches apart. Equal layers on one input cannot be told apart until a later layer sees
unfamiliar values; then the latest such choices are tried the other way.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from archdsl.layers import Shape
from archdsl.runtime import examples

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_ROLES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_OLD_ROLES = {"gamma": "weight", "beta": "bias"}
_RETRIES_PER_MISS = 6
_MISSES_PUT_UP_WITH = 8


@dataclass(eq=False)
class Unit:
    """The tensors that one layer of the source uses, by their role: weight, bias and so on."""

    name: str
    tensors: dict[str, Tensor]
    seen: Tensor | None = None
    """The fingerprint of its input, if it is a module that has one."""


def _role_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of PyTorch's usual names as the module uses them, so after pruning or weight norm."""
    found = {role: getattr(module, role, None) for role in _ROLES}
    return {role: each for role, each in found.items() if isinstance(each, Tensor)}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = [
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ]
    if not (named or is_parametrized(module)):
        return {}
    roles = _role_tensors(module)
    # Such as weight_orig and weight_mask, from which the weight is computed.
    parts = tuple(f"{role}_" for role in roles)
    tensors = roles | {name: each for name, each in named if not name.startswith(parts)}
    return {
        name if roles else _OLD_ROLES.get(name, name): tensor
        for name, tensor in tensors.items()
        if name not in module._non_persistent_buffers_set
    }


def _is_layer(module: nn.Module) -> bool:
    """Whether it applies its own tensors to its input, even if it then calls an activation of its own."""
    own = _own_tensors(module)
    return bool(own) and (
        isinstance(module, nn.MultiheadAttention)
        or not any(module.children())
        # A lone `bias` is as often an attention mask.
        or (own.keys() == _role_tensors(module).keys() and own.keys() != {"bias"})
    )


def _units_of(name: str, module: nn.Module) -> list[Unit]:
    """A layer's tensors as our layers hold them: attention's fused projection counts as three."""
    if not isinstance(module, nn.MultiheadAttention):
        return [Unit(name, _own_tensors(module))]
    fused = module.in_proj_weight
    weights = (
        [getattr(module, f"{part}_weight") for part in _PROJECTIONS]
        if fused is None
        else fused.chunk(3)
    )
    units = [Unit(f"{name}.in_proj", {"weight": weight}) for weight in weights]
    for unit, bias in zip(
        units, () if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    ):
        unit.tensors["bias"] = bias
    return [*units, Unit(f"{name}.out_proj", _own_tensors(module.out_proj))]


class _FirstUses(TorchFunctionMode):
    """Notes when each loose parameter, such as a class token, is first used."""

    def __init__(self, loose: dict[int, Unit], units: list[Unit]) -> None:
        super().__init__()
        self._loose, self._units = loose, units

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in examples.results([args, kwargs]):
            if id(tensor) in self._loose:
                self._units.append(self._loose.pop(id(tensor)))
        return func(*args, **kwargs)


@contextmanager
def _before_each(
    modules: Mapping[str, nn.Module], hook: Callable[[str, nn.Module, Any], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(
                module.register_forward_pre_hook(
                    lambda m, args, name=name: hook(name, m, args[0] if args else None)
                )
            )
        yield


def _is_parametrization(name: str) -> bool:
    return "parametrizations" in name.split(".")


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if _is_layer(module) and not _is_parametrization(name)
    }


def record(source: nn.Module, run: Callable[[], Any]) -> tuple[list[Unit], Any]:
    """The source's units in the order that `run` first uses them, and its output."""
    units: list[Unit] = []
    waiting = _layers(source)
    loose = {
        id(parameter): Unit(name, {"weight": parameter})
        for name, parameter in source.named_parameters()
        if name.rpartition(".")[0] not in waiting and not _is_parametrization(name)
    }

    def note(name: str, module: nn.Module, x: Any) -> None:
        if waiting.pop(name, None) is not None:
            units.extend(found := _units_of(name, module))
            if len(found) == 1:
                found[0].seen = examples.fingerprint(x)

    with (
        _before_each(dict(waiting), note),
        examples.comparable(),
        _FirstUses(loose, units),
    ):
        output = run()
    return units, output


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass
class Attempt:
    """One pass over our model."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    used: set[Unit] = field(default_factory=set)
    choices: list[tuple[str, int]] = field(default_factory=list)
    """The layers that had several equally good units, and how many."""
    misses: list[tuple[str, int]] = field(default_factory=list)
    """The layers that saw unfamiliar values, each with the number of choices made before it."""
    outputs: list[Tensor] = field(default_factory=list)


class Matcher:
    """Overwrites the weights of `model`, which should be a scratch copy."""

    def __init__(
        self,
        model: nn.Module,
        units: list[Unit],
        inputs: tuple[Tensor, ...],
        leave: Collection[str],
        tolerance: float,
    ) -> None:
        self._model, self._inputs, self._leave, self._tolerance = (
            model,
            inputs,
            leave,
            tolerance,
        )
        self._units = _with_fused_projections_split(units, model)
        self._by_shapes: dict[Any, list[Unit]] = {}
        for unit in self._units:
            self._by_shapes.setdefault(self._shapes(unit.tensors), []).append(unit)

    @staticmethod
    def _shapes(tensors: Mapping[str, Tensor]) -> Any:
        shapes = {role: _squeezed(tensor.shape) for role, tensor in tensors.items()}
        shapes.pop("num_batches_tracked", None)
        return (
            frozenset(shapes.items())
            if len(shapes) > 1
            else next(iter(shapes.values()), None)
        )

    def unused(self, attempt: Attempt) -> list[Unit]:
        return [unit for unit in self._units if unit not in attempt.used]

    def search(self, faults: Callable[[Attempt], int]) -> Attempt:
        """`faults` counts what is still wrong with an attempt."""
        picks: dict[str, int] = {}
        best, passed_over = self._attempt(picks), set[str]()
        while faults(best) and len(passed_over) < _MISSES_PUT_UP_WITH:
            # The outputs count as a last layer that has missed.
            misses = [
                each
                for each in (*best.misses, ("", len(best.choices)))
                if each[0] not in passed_over
            ]
            if not misses:
                break
            name, before = misses[0]
            options = [
                {layer: pick}
                for layer, count in reversed(best.choices[:before])
                for pick in range(count)
                if pick != picks.get(layer, 0)
            ]
            retries = _RETRIES_PER_MISS * (1 if name else len(best.outputs))
            for change in options[:retries]:
                attempt = self._attempt(picks | change)
                now, was = (
                    (len(each.misses), faults(each)) for each in (attempt, best)
                )
                if not now[1] or now < was:
                    best, picks = attempt, picks | change
                    break
            else:
                passed_over.add(name)
        return best

    def _attempt(self, picks: Mapping[str, int]) -> Attempt:
        attempt = Attempt()
        waiting = {
            name: module
            for name, module in _layers(self._model).items()
            if name not in self._leave
        }

        def take(name: str, module: nn.Module, x: Any) -> None:
            if waiting.pop(name, None) is None:
                return
            own = _own_tensors(module)
            free = [
                unit
                for unit in self._by_shapes.get(self._shapes(own), ())
                if unit not in attempt.used
            ]
            seen = examples.fingerprint(x)
            alike = [
                unit
                for unit in free
                if examples.distance(unit.seen, seen) < self._tolerance
            ]
            if alike[1:]:
                closest = min(examples.distance(unit.seen, seen) for unit in alike)
                alike = [
                    unit
                    for unit in alike
                    if examples.distance(unit.seen, seen) <= 2 * closest + 1e-6
                ]
            if alike[1:]:
                attempt.choices.append((name, len(alike)))
            blind = [unit for unit in free if unit.seen is None]
            if not (alike or blind):
                attempt.misses.append((name, len(attempt.choices)))
            if options := alike or blind or free:
                unit = options[min(picks.get(name, 0), len(options) - 1)]
                attempt.used.add(unit)
                roles = (
                    dict(zip(own, unit.tensors.values()))
                    if len(unit.tensors) == 1
                    else unit.tensors
                )
                for role in own.keys() & roles.keys():
                    tensor = attempt.tensors[f"{name}.{role}"] = (
                        roles[role].detach().reshape(own[role].shape)
                    )
                    own[role].copy_(tensor)

        with _before_each(dict(waiting), take), examples.comparable():
            attempt.outputs = examples.results(self._model(*self._inputs))
        return attempt


def _with_fused_projections_split(units: list[Unit], model: nn.Module) -> list[Unit]:
    """Split each layer that gives queries, keys and values at once, unless we have such a layer too."""
    own = {tuple(parameter.shape) for parameter in model.parameters()}
    splits = {}
    for module in model.modules():
        if all(hasattr(module, part) for part in _PROJECTIONS):
            rows = [getattr(module, part).out_features for part in _PROJECTIONS]
            splits[sum(rows), getattr(module, _PROJECTIONS[0]).in_features] = rows
    result = []
    for unit in units:
        shape = tuple(unit.tensors["weight"].shape) if "weight" in unit.tensors else ()
        if shape in splits and shape not in own:
            parts = zip(
                *(tensor.split(splits[shape]) for tensor in unit.tensors.values())
            )
            result += [
                Unit(unit.name, dict(zip(unit.tensors, part)), unit.seen)
                for part in parts
            ]
        else:
            result.append(unit)
    return result
