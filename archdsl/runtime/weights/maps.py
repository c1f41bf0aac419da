"""Maps: small TOML files that say how a checkpoint's names and layouts become a model's."""

import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Json,
    ValidationError,
    model_validator,
)
from torch import Tensor

from archdsl.diagnostics.words import listed
from archdsl.layers import Shape
from archdsl.resources import SPECS
from archdsl.runtime.weights import attention_config, config
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.patterns import compiled
from archdsl.runtime.weights.sources import Config

_BUNDLED = SPECS / "maps"
_WILDCARD = re.compile(r"\*\*?")
_ITEM = "#"

AnySetting = (
    config.ArgumentSetting
    | config.ParameterSetting
    | config.ActivationSetting
    | config.TyingSetting
    | config.LogitCapSetting
    | config.FixedSetting
    | attention_config.WindowSetting
    | attention_config.ScaleSetting
    | attention_config.RotarySetting
)


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    to: str | None = None
    split: list[str] = []
    transpose: bool = False
    reshape: bool = False

    @model_validator(mode="after")
    def _has_one_destination(self) -> Self:
        if (self.to is None) == (not self.split):
            raise ValueError("a rule needs either `to` or `split`")
        return self

    @property
    def targets(self) -> list[str]:
        return self.split or [self.to or ""]


class Translated(NamedTuple):
    tensors: dict[str, Tensor]
    ignored: list[str]
    origins: dict[str, str]
    """For each new name, the checkpoint's."""


class Map(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    based_on: str | None = None
    """A bundled map that this one adds to."""
    written_for: str | None = None
    """The text of the spec whose names it gives, which may have been edited since."""
    strip: list[str] = []
    suffixes: dict[str, str] = {}
    aliases: dict[str, str] = {}
    """Other names that the checkpoint's tensors may have, which are replaced before any rule applies."""
    ignore: list[str] = []
    tensors: dict[str, str | Rule] = {}
    imported_config: Json[dict[str, Any]] | None = None
    """The `config.json` of the model that the spec was imported from."""
    families: list[str] = []
    """The values of `model_type` in `config.json` that it is for."""
    section: str | None = None
    """An object in `config.json` whose settings count, if it is there."""
    layer_types: attention_config.LayerTypes = attention_config.LayerTypes()
    settings: list[Annotated[AnySetting, Field(discriminator="check")]] = []

    @model_validator(mode="after")
    def _has_enough_wildcards(self) -> Self:
        aliases = [(old, Rule(to=new)) for old, new in self.aliases.items()]
        for pattern, rule in (*aliases, *self._rules()):
            if any(
                len(_WILDCARD.findall(target)) > len(_WILDCARD.findall(pattern))
                for target in rule.targets
            ):
                raise ValueError(
                    f"the new name for {pattern} has more `*` than it does"
                )
        return self

    def with_base(self) -> Self:
        """This map with the rules and settings of `based_on` behind its own."""
        if self.based_on is None:
            return self
        if self.based_on not in bundled_maps():
            raise WeightsError(
                f"the map is based on {self.based_on!r}; bundled are {listed(bundled_maps())}"
            )
        base = read_map(self.based_on)
        replaced = [each.subject for each in self.settings]
        kept = [each for each in base.settings if each.subject not in replaced]
        inherited = {
            "strip": self.strip + base.strip,
            "suffixes": base.suffixes | self.suffixes,
            "aliases": self.aliases | base.aliases | self.aliases,
            "ignore": self.ignore + base.ignore,
            # Its own patterns come first, and keep their rules.
            "tensors": self.tensors | base.tensors | self.tensors,
            "settings": self.settings + kept,
        }
        for name in {"section", "layer_types"} - self.model_fields_set:
            inherited[name] = getattr(base, name)
        return self.model_copy(update=inherited)

    def conflicts(self, given: Config, net: config.Loaded) -> Iterator[str]:
        """What a `config.json` holds against the net."""
        if self.section and isinstance(section := given.get(self.section), Mapping):
            given = {**given, **section}
        depth = max(net.numbers().values(), default=-1) + 1
        given = {**given, "layer_types": self.layer_types.read(given, depth)}
        for each in self.settings:
            part = net.of_type(each.layer_type, given) if each.layer_type else net
            yield from each.conflicts(given, part)

    def has_use_for_each_rule(self, names: Collection[str]) -> bool:
        patterns = map(compiled, (*self.ignore, *self.tensors))
        return all(any(map(each.fullmatch, names)) for each in patterns)

    def _rules(self) -> list[tuple[str, Rule]]:
        return [
            (pattern, Rule(to=rule) if isinstance(rule, str) else rule)
            for pattern, rule in self.tensors.items()
        ]

    def translate(
        self, checkpoint: Mapping[str, Tensor], shapes: Mapping[str, Shape]
    ) -> Translated:
        """A checkpoint under the model's names.

        `shapes` are the model's. A tensor that no rule mentions keeps its name.
        """
        result = Translated({}, [], {})
        rules = [(compiled(pattern), rule) for pattern, rule in self._rules()]
        for original, tensor in checkpoint.items():
            name = self._plain(original)
            if any(compiled(pattern).fullmatch(name) for pattern in self.ignore):
                result.ignored.append(original)
                continue
            matches = (
                _apply(rule, match, tensor, shapes)
                for pattern, rule in rules
                if (match := pattern.fullmatch(name))
            )
            for target, part in next(matches, [(name, tensor)]):
                if not are_equal(result.tensors.setdefault(target, part), part):
                    raise WeightsError(
                        f"the map gives two tensors the name {target}; one is {original}"
                    )
                result.origins[target] = original
        return result

    def untranslate(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checkpoint that `translate` makes these of, without its prefix."""
        # The pattern that says most about a name is the one that made it.
        targets = sorted(
            (
                (target, pattern, rule)
                for pattern, rule in self._rules()
                for target in rule.targets
                if _ITEM not in target
            ),
            key=lambda each: -len(_WILDCARD.sub("", each[0])),
        )
        parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
        rules: dict[str, Rule] = {}
        for name, tensor in tensors.items():
            position = 0
            for target, pattern, rule in targets:
                if match := compiled(target).fullmatch(name):
                    name, position = (
                        _filled(pattern, iter(match.groups())),
                        rule.targets.index(target),
                    )
                    rules[name] = rule
                    break
            parts[name][position] = tensor
        return {name: _joined(rules.get(name), each) for name, each in parts.items()}

    def _plain(self, name: str) -> str:
        for prefix in self.strip:
            name = name.removeprefix(prefix)
        owner, dot, last = name.rpartition(".")
        name = owner + dot + self.suffixes.get(last, last)
        for pattern, usual in self.aliases.items():
            if match := compiled(pattern).fullmatch(name):
                return _filled(usual, iter(match.groups()))
        return name


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same values, as the two names of a tied tensor do."""
    if a is b or a.is_meta or b.is_meta or a.device != b.device:
        return a is b
    is_dense = a.layout is b.layout is torch.strided
    return is_dense and (a.is_set_to(b) or torch.equal(a, b))


def _apply(
    rule: Rule, match: re.Match[str], tensor: Tensor, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Tensor]]:
    names = [_filled(target, iter(match.groups())) for target in rule.targets]
    if not (tensor.dim() and any(_ITEM in name for name in rule.targets)):
        yield from _cut(rule, names, tensor, shapes)
        return
    for number, item in enumerate(tensor):
        numbered = [name.replace(_ITEM, str(number)) for name in names]
        yield from _cut(rule, numbered, item, shapes)


def _cut(
    rule: Rule, names: list[str], tensor: Tensor, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Tensor]]:
    if rule.transpose and tensor.dim() == 2:
        tensor = tensor.T
    rows = [shapes[name][0] for name in names if shapes.get(name)]
    if len(rows) == len(names) and tensor.shape[:1] == (sum(rows),):
        parts = tensor.split(rows)
    else:
        # These will be reported as misshapen, or are reshaped below.
        parts = (
            tensor.tensor_split(len(names))
            if rule.split and tensor.dim()
            else [tensor] * len(names)
        )
    for name, part in zip(names, parts):
        fits = rule.reshape and name in shapes and part.numel() == prod(shapes[name])
        yield name, part.reshape(shapes[name]) if fits else part


def _joined(rule: Rule | None, parts: Mapping[int, Tensor]) -> Tensor:
    tensor = (
        torch.cat([parts[at] for at in sorted(parts)]) if len(parts) > 1 else parts[0]
    )
    if rule and rule.reshape:
        # Publishers keep such a tensor as [batch, tokens, features].
        return tensor.reshape(1, -1, tensor.size(-1))
    return tensor.T if rule and rule.transpose and tensor.dim() == 2 else tensor


def _filled(target: str, captured: Iterator[str]) -> str:
    return _WILDCARD.sub(lambda _: next(captured), target)


def bundled_maps() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def read_map(given: str | os.PathLike[str] | Mapping[str, Any]) -> Map:
    """Reads and validates a map.

    `given` is a bundled map's name, a TOML file, or such a file's content as a dict.
    """
    try:
        if isinstance(given, Mapping):
            return Map.model_validate(dict(given)).with_base()
        path = _BUNDLED / f"{given}.toml" if given in bundled_maps() else Path(given)
        return Map.model_validate(
            tomllib.loads(path.read_text("utf-8-sig"))
        ).with_base()
    except OSError as error:
        raise WeightsError(
            f"cannot read the map {given}: {error.strerror}; bundled are {listed(bundled_maps())}"
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise WeightsError(f"the map {given} is not TOML in UTF-8: {error}") from None
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}"
            for each in error.errors()
            if "str" not in each["loc"]
        )
        raise WeightsError(f"the map is not valid: {'; '.join(problems)}") from None
