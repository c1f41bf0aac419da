"""Maps: small TOML files that say how a checkpoint's names and layouts become a model's."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from archdsl.diagnostics.words import listed
from archdsl.layers import Shape
from archdsl.resources import SPECS
from archdsl.runtime.weights.config import Setting
from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.patterns import compiled

_BUNDLED = SPECS / "maps"
_WILDCARD = re.compile(r"\*\*?")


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

    strip: list[str] = []
    suffixes: dict[str, str] = {}
    ignore: list[str] = []
    tensors: dict[str, str | Rule] = {}
    families: list[str] = []
    """The values of `model_type` in `config.json` that it is for."""
    settings: list[Annotated[Setting, Field(discriminator="check")]] = []

    @model_validator(mode="after")
    def _has_enough_wildcards(self) -> Self:
        for pattern, rule in self._rules():
            if any(
                len(_WILDCARD.findall(target)) > len(_WILDCARD.findall(pattern))
                for target in rule.targets
            ):
                raise ValueError(
                    f"the new name for {pattern} has more `*` than it does"
                )
        return self

    def _rules(self) -> list[tuple[str, Rule]]:
        return [
            (pattern, Rule(to=rule) if isinstance(rule, str) else rule)
            for pattern, rule in self.tensors.items()
        ]

    def translate(
        self, checkpoint: Mapping[str, Tensor], shapes: Mapping[str, Shape]
    ) -> Translated:
        """`shapes` are the model's. A tensor that no rule mentions keeps its name."""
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
                if result.tensors.setdefault(target, part) is not part:
                    raise WeightsError(
                        f"the map gives two tensors the name {target}; one is {original}"
                    )
                result.origins[target] = original
        return result

    def _plain(self, name: str) -> str:
        for prefix in self.strip:
            name = name.removeprefix(prefix)
        owner, dot, last = name.rpartition(".")
        return owner + dot + self.suffixes.get(last, last)


def _apply(
    rule: Rule, match: re.Match[str], tensor: Tensor, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Tensor]]:
    names = [_filled(target, iter(match.groups())) for target in rule.targets]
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


def _filled(target: str, captured: Iterator[str]) -> str:
    return _WILDCARD.sub(lambda _: next(captured), target)


def bundled_maps() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def read_map(given: str | os.PathLike[str] | Mapping[str, Any]) -> Map:
    """`given` is a bundled map's name, a TOML file, or such a file's content as a dict."""
    try:
        if isinstance(given, Mapping):
            return Map.model_validate(dict(given))
        path = _BUNDLED / f"{given}.toml" if given in bundled_maps() else Path(given)
        return Map.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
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
