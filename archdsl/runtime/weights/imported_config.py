"""Compare a checkpoint's `config.json` with that of the model which a spec was imported from.

The spec was proved against that model, so equal settings are right however it writes its layers.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from archdsl.analysis.published.keys import NO_EFFECT, Config


def effective(config: Config) -> dict[str, Any]:
    """The settings that can change what a model computes."""
    return {
        key: effective(value) if isinstance(value, Mapping) else value
        for key, value in json.loads(json.dumps(config, default=str)).items()
        if not NO_EFFECT.fullmatch(key)
    }


def _flat(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _respelled(config: Config) -> Config:
    """Older files have other keys and leave defaults out, which only the transformers library knows."""
    with suppress(Exception):
        from transformers import AutoConfig

        return dict(
            AutoConfig.for_model(**json.loads(json.dumps(config))).to_diff_dict()
        )
    return config


def differences(imported: Config, given: Config) -> tuple[list[str], list[str]]:
    """A sentence for each setting that differs, and the settings that only one of the two has."""
    ours, theirs = dict(_flat(imported)), dict(_flat(effective(given)))
    if ours.keys() != theirs.keys():
        theirs = dict(_flat(effective(_respelled(given))))
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    conflicts = [
        f"{key} is {json.dumps(theirs[key])}, but the spec was imported with {json.dumps(ours[key])}"
        for key in keys
        if key in ours and key in theirs
    ]
    return conflicts, [key for key in keys if key not in ours or key not in theirs]
