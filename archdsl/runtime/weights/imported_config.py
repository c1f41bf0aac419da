"""Compare a checkpoint's `config.json` with that of the model which a spec was imported from.

The spec was proved against that model, so equal settings are right however it writes its layers.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from archdsl.runtime.weights.sources import Config

# Names, versions, dtypes, labels, special tokens, and what only starting, training or generating reads.
_NO_EFFECT = re.compile(
    r"""_.*|architectures|auto_map|transformers.*|(torch_)?dtype|tokenizer_class
    |id2label|label2id|num_labels|problem_type|task_specific_params|finetuning_task
    |(?!pad_).*_token_ids?|.*suppress_tokens|forced_decoder_ids
    |.*dropout.*|.*pdrop|.*layerdrop|drop_path_rate|initializer_.*|init_std|gradient_checkpointing
    |use_cache|cache_implementation|return_dict.*|output_(attentions|hidden_states|past|scores)
    |max_new_tokens|min_length|num_beams|do_sample|temperature|top_p|early_stopping|.*_penalty
    |no_repeat_ngram_size""",
    re.VERBOSE,
)


def effective(config: Config) -> dict[str, Any]:
    """The settings that can change what a model computes."""
    return {
        key: effective(value) if isinstance(value, Mapping) else value
        for key, value in json.loads(json.dumps(config, default=str)).items()
        if not _NO_EFFECT.fullmatch(key)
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
