"""What the keys of a `config.json` mean in every family."""

import re
from collections.abc import Mapping
from typing import Any

from archdsl.layers.rotary import Rotary

Config = Mapping[str, Any]

# Names, versions, dtypes, labels, special tokens, and what only starting, training or generating reads.
NO_EFFECT = re.compile(
    r"""_.*|architectures|auto_map|transformers.*|(torch_)?dtype|tokenizer_class
    |id2label|label2id|num_labels|problem_type|task_specific_params|finetuning_task
    |(?!pad_).*_token_ids?|.*suppress_tokens|forced_decoder_ids
    |.*dropout.*|.*pdrop|.*layerdrop|drop_path_rate|initializer_.*|init_std|gradient_checkpointing
    |use_cache|cache_implementation|return_dict.*|output_(attentions|hidden_states|past|scores)
    |max_new_tokens|min_length|num_beams|do_sample|temperature|top_p|early_stopping|.*_penalty
    |no_repeat_ngram_size""",
    re.VERBOSE,
)
TRAINED_LENGTH = "original_max_position_embeddings"
ROTARY_KEYS = {
    *(
        "rope_type",
        "type",
        "rope_theta",
        "partial_rotary_factor",
        "factor",
        TRAINED_LENGTH,
    ),
    *(
        "attention_factor",
        "low_freq_factor",
        "high_freq_factor",
        "beta_slow",
        "beta_fast",
    ),
    *("truncate", "short_factor", "long_factor"),
}
"""Those of `rope_scaling` or `rope_parameters` that `rotary` understands."""


def with_rotary(config: Config, rope: Config) -> dict[str, Any]:
    """A config with its rotary settings at the top, as `rotary` takes it."""
    trained = config.get(TRAINED_LENGTH) or rope.get(TRAINED_LENGTH)
    return {**config, **rope, TRAINED_LENGTH: trained}


def rotary(base: float, features: int, config: Config) -> Rotary:
    """The options of `Attention` for transformers' settings. Raises if it has none."""
    given: dict[str, Any] = {k: v for k, v in config.items() if v is not None}
    rotated = int(features * given.get("partial_rotary_factor", 1))
    plain = Rotary(base, None if rotated == features else rotated)
    scaling = given.get("rope_type", given.get("type", "default"))
    # Early configs of Phi-3 have other names for longrope.
    if scaling in ("su", "yarn") and "short_factor" in given:
        scaling = "longrope"
    if scaling in ("default", "linear"):
        return plain._replace(factor=given["factor"]) if scaling == "linear" else plain
    longest = given["max_position_embeddings"]
    length = given.get(TRAINED_LENGTH, longest)
    scaled = plain._replace(
        scaling=scaling,
        factor=given.get("factor", longest / length),
        length=length,
        gain=given.get("attention_factor"),
    )
    match scaling:
        case "llama3":
            ramp = given["low_freq_factor"], given["high_freq_factor"]
            return scaled._replace(ramp=None if ramp == (1, 4) else ramp, gain=None)
        case "yarn" if not (given.get("mscale") and given.get("mscale_all_dim")):
            ramp = given.get("beta_slow") or 1, given.get("beta_fast") or 32
            truncate = given.get("truncate", True)
            return scaled._replace(
                ramp=None if ramp == (1, 32) else ramp, truncate=truncate
            )
        case "longrope":
            short, long = tuple(given["short_factor"]), tuple(given["long_factor"])
            return scaled._replace(short=short, long=long)
    raise ValueError(scaling)
