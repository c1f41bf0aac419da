"""Read a `config.json` by its family's file in `specs/families`, and miss nothing that it says."""

import json
import math
import tomllib
from typing import Any, NamedTuple

from archdsl.analysis.published import keys
from archdsl.analysis.published.keys import Config
from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import listed
from archdsl.resources import SPECS

_FOLDER = SPECS / "families"
_NONE: Config = {}
_PERIOD = "full_attention_every"
# No family here reads these to compute its outputs.
_UNREAD = (
    *("model_type", "pad_token_id", "max_length", "top_k", "output_router_logits"),
    *("chunk_size_feed_forward", "unsloth_fixed", "unsloth_version"),
)
_ONLY = {
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "pruned_heads": [{}],
}


class Family(NamedTuple):
    """How the configs of one model type map to a bundled spec. `docs/published.md` describes the fields."""

    name: str
    net: str
    map: str
    architectures: list[str]
    length: str = ""
    prefix: str = ""
    section: str = ""
    unread: tuple[str, ...] = ()
    aliases: Config = _NONE
    parameters: Config = _NONE
    defaults: Config = _NONE
    null: Config = _NONE
    words: Config = _NONE
    only: Config = _NONE
    heads: Config = _NONE
    in_part: Config = _NONE

    def architecture(self, config: Config) -> str:
        given = config.get("architectures") or self.architectures
        name = given[0] if isinstance(given, list) else given
        if name not in self.architectures:
            raise UsageError(
                f"it is a {json.dumps(name):.60}, but of this family archdsl has only "
                f"{listed(self.architectures)}; `archdsl import` reads other models"
            )
        return str(name)

    def arguments(self, config: Config) -> tuple[dict[str, str], int | None]:
        """The net's parameters as a spec writes them, and the input's length if it is not one of them."""
        given = self._settings(config)
        self._require_understood(given)
        values = {**self.defaults, "num_labels": _labels(config), **given}
        arguments = {}
        head = self.heads.get(self.architecture(config), {})
        for name, key in {**self.parameters, **head}.items():
            if not isinstance(key, str) or key == "none":
                arguments[name] = str(key).lower()
            elif values.get(key) is None and key in self.null:
                arguments[name] = self.null[key]
            elif key in values:
                arguments[name] = self._written(key, values[key])
        if self.length and type(values[self.length]) is not int:
            raise _refusal(self.length, values[self.length])
        return arguments, values.get(self.length)

    def _settings(self, config: Config) -> dict[str, Any]:
        """A config's settings, with one spelling for each, and the rotary settings as keys of their own."""
        if self.section:
            if not isinstance(inner := config.get(self.section), dict):
                raise _refusal(self.section, inner)
            # Of the rest, only this reaches the part that is built.
            outer = "quantization_config", "tie_word_embeddings"
            config = inner | {key: config[key] for key in outer if key in config}
        given = dict(config)
        for alias, key in self.aliases.items():
            if alias in given:
                given[key] = given.pop(alias)
        if (types := given.pop("layer_types", None)) is not None:
            given[_PERIOD] = self._period(types, given)
        if "rope_theta" in self.defaults:
            for key in given.keys() & {"hidden_size", "num_attention_heads"}:
                if type(given[key]) is not int or given[key] < 1:
                    raise _refusal(key, given[key])
            given |= self._rotary_settings(given)
        return given

    def _period(self, types: Any, given: Config) -> int:
        """How often a layer has no window."""
        depth = {**self.defaults, **given}.get("num_hidden_layers")
        if isinstance(types, list) and len(types) == depth:
            usual = [
                given.get(_PERIOD),
                self.defaults.get(_PERIOD),
                *self.only.get(_PERIOD, ()),
            ]
            for period in (*usual, *range(1, len(types) + 2)):
                if (
                    type(period) is int
                    and period > 0
                    and all(
                        each
                        == (
                            "sliding_attention" if number % period else "full_attention"
                        )
                        for number, each in enumerate(types, 1)
                    )
                ):
                    return period
        raise _refusal("layer_types", types)

    def _rotary_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Takes the rotary settings out of `given`, and returns them under flat keys."""
        old, new = given.pop("rope_scaling", None), given.pop("rope_parameters", None)
        key, rope = ("rope_scaling", old) if old else ("rope_parameters", new or {})
        found: dict[str, Any] = {}
        try:
            if "full_attention" in (new or ()):
                local, rope = (
                    dict(new["sliding_attention"]),
                    new["full_attention"] | (old or {}),
                )
                if "rope_theta" in local:
                    found["rope_local_base_freq"] = local.pop("rope_theta")
                if local not in ({}, {"rope_type": "default"}):
                    raise ValueError(local)
            if rope.keys() - keys.ROTARY_KEYS:
                raise ValueError(rope)
            values = keys.with_rotary({**self.defaults, **given}, rope)
            features = (
                values.get("head_dim")
                or values["hidden_size"] // values["num_attention_heads"]
            )
            rotary = keys.rotary(values["rope_theta"], features, values)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
            raise _refusal(key, old or new) from None
        for read in ("partial_rotary_factor", keys.TRAINED_LENGTH):
            given.pop(read, None)
        for name in rotary.given():
            if f"rope.{name}" not in self.parameters.values():
                raise (
                    _refusal(key, rope)
                    if rope
                    else _refusal(
                        "partial_rotary_factor", values["partial_rotary_factor"]
                    )
                )
            found[f"rope.{name}"] = getattr(rotary, name)
        return found | {"rope_theta": rotary.base}

    def _require_understood(self, given: Config) -> None:
        read = {*self.parameters.values(), self.length, *self.unread, *_UNREAD}
        only = {**_ONLY, **self.only}
        for key, value in given.items():
            if (
                key in read
                or keys.NO_EFFECT.fullmatch(key)
                or (value is None and key not in only)
            ):
                continue
            if key not in only:
                raise UsageError(
                    f"archdsl does not know what {json.dumps(key):.60} changes in a {self.name} model. "
                    "If it changes nothing, remove it from a copy of the file"
                )
            if value is not None and value not in only[key]:
                raise _refusal(
                    "layer_types" if key == _PERIOD else key,
                    "…" if key == _PERIOD else value,
                )

    def _written(self, key: str, value: Any) -> str:
        """A config's value as spec text. Only numbers, flags and known words get into a spec."""
        if key in self.words:
            if not (isinstance(value, str) and value in self.words[key]):
                raise _refusal(key, value)
            value = self.words[key][value]
        if key == "rope.scaling" or isinstance(value, bool):
            return json.dumps(value)
        if isinstance(value, list | tuple) and key.startswith("rope."):
            return f"[{', '.join(self._written(key, each) for each in value)}]"
        if not isinstance(value, int | float) or not abs(value) < math.inf:
            raise _refusal(key, value)
        return (
            f"{value:_}"
            if 10_000 <= value < 1e16 and isinstance(value, int)
            else repr(value)
        )


def _labels(config: Config) -> Any:
    names = config.get("id2label")
    return len(names) if isinstance(names, dict) else config.get("num_labels", 2)


def _refusal(key: str, value: Any) -> UsageError:
    return UsageError(
        f"{key} is {json.dumps(value, ensure_ascii=False):.200}, which the bundled net cannot compute; "
        "`archdsl import` may read the model"
    )


def names() -> list[str]:
    return sorted({path.stem for path in _FOLDER.glob("*.toml")} - {"decoder"})


def family_of(config: Config) -> Family:
    name = config.get("model_type")
    if name not in names():
        kind = (
            f"its model_type is {json.dumps(name):.60}"
            if name
            else "it has no model_type"
        )
        raise UsageError(
            f"{kind}, and archdsl knows {listed(names())}. For any other model, "
            "`archdsl import` writes the spec from its PyTorch code"
        )
    return Family(name, **{"map": f"hf_{name}", **_tables(name)})


def _tables(name: str) -> dict[str, Any]:
    own = tomllib.loads((_FOLDER / f"{name}.toml").read_text("utf-8"))
    base = _tables(own.pop("based_on")) if "based_on" in own else {}
    merged = {
        key: base[key] | own[key] for key in own if isinstance(base.get(key), dict)
    }
    return (
        base
        | own
        | merged
        | {"unread": (*base.get("unread", ()), *own.get("unread", ()))}
    )
