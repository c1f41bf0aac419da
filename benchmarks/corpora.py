"""The models of the import survey, chosen by rule and without regard to what imports.

Pick 0 is for development. Pick 1 has other members or sizes, and gives the figure to report.
`timm_model`, `transformer` and `torchvision_model` give a model with random weights, and its input.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

Example = tuple[nn.Module, Any]

_MOST_PARAMS = 120_000_000


def timm_families() -> list[str]:
    import timm

    return sorted(timm.list_modules())


def timm_member(family: str, pick: int = 0) -> str | None:
    """The smallest member, or for pick 1 the next if there is one. None if all are too large."""
    counts = _timm_counts(family)
    small = sorted((n, name) for name, n in counts.items() if n < _MOST_PARAMS)
    return small[: pick + 1][-1][1] if small else None


def _timm_counts(family: str) -> dict[str, int]:
    """Counting all of timm takes minutes, so the counts are kept for each release of it."""
    import timm

    kept = Path(tempfile.gettempdir(), f"timm-{version('timm')}-params", family)
    if not kept.exists():
        with torch.device("meta"):
            counts = {
                name: sum(x.numel() for x in timm.create_model(name).parameters())
                for name in timm.list_models(module=family)
            }
        kept.parent.mkdir(exist_ok=True)
        # Another shard may be reading it.
        with tempfile.NamedTemporaryFile("w", dir=kept.parent, delete=False) as file:
            json.dump(counts, file)
        Path(file.name).replace(kept)
    return json.loads(kept.read_text())


def timm_model(name: str) -> Example:
    import timm

    model = timm.create_model(name)
    return model.eval(), tuple(model.pretrained_cfg["input_size"])


def torchvision_names() -> list[str]:
    from torchvision import models

    kinds = models, models.segmentation, models.video
    return [name for kind in kinds for name in models.list_models(kind)]


# By the start of a name. The first three take no other size.
_TORCHVISION_INPUTS = {
    "vit": (3, 224, 224),
    "maxvit": (3, 224, 224),
    "mvit": (3, 16, 224, 224),
    "s3d": (3, 16, 224, 224),
    "swin3d": (3, 8, 64, 64),
    "mc3": (3, 8, 32, 32),
    "r2plus1d": (3, 8, 32, 32),
    "r3d": (3, 8, 32, 32),
    "inception": (3, 299, 299),
    "alexnet": (3, 96, 96),
    "": (3, 64, 64),
}


def torchvision_model(name: str) -> Example:
    from torchvision import models

    options: dict[str, Any] = {}
    if name in models.list_models(models.segmentation):
        options["weights_backbone"] = None
    elif name in ("googlenet", "inception_v3"):
        options["init_weights"] = True
    shape = next(
        shape for start, shape in _TORCHVISION_INPUTS.items() if name.startswith(start)
    )
    return models.get_model(name, **options).eval(), shape


# A transformer's name is its `model_type`, and its heads are those of picks 0 and 1.
_ENCODERS = {
    "bert": ("MaskedLM", "SequenceClassification"),
    "roberta": ("MaskedLM", "TokenClassification"),
    "distilbert": ("SequenceClassification", "QuestionAnswering"),
    "xlm-roberta": ("MaskedLM", "SequenceClassification"),
    "mpnet": ("", "MaskedLM"),
    "electra": ("PreTraining", "SequenceClassification"),
    "deberta-v2": ("SequenceClassification", "TokenClassification"),
    "albert": ("MaskedLM", "QuestionAnswering"),
    "modernbert": ("MaskedLM", "SequenceClassification"),
    "camembert": ("MaskedLM", "TokenClassification"),
}
_DENSE = (
    "gpt2 llama qwen2 qwen3 mistral gemma2 gemma3_text phi3 opt gpt_neox bloom falcon"
)
_MIXTURES = "mixtral qwen3_moe gpt_oss deepseek_v3"
_DECODERS = dict.fromkeys(
    _DENSE.split() + _MIXTURES.split(), ("CausalLM", "SequenceClassification")
)
_ENCODER_DECODERS = {
    "t5": ("Seq2SeqLM", "QuestionAnswering"),
    "bart": ("Seq2SeqLM", "QuestionAnswering"),
    "marian": ("Seq2SeqLM", ""),
    "m2m_100": ("Seq2SeqLM", ""),
}
_VISION_AND_AUDIO = {
    "vit": ("ImageClassification", "MaskedImageModeling"),
    "clip": ("", "ImageClassification"),
    "dinov2": ("", "ImageClassification"),
    "swin": ("ImageClassification", ""),
    "resnet": ("ImageClassification", ""),
    "convnext": ("ImageClassification", ""),
    "segformer": ("SemanticSegmentation", "ImageClassification"),
    "whisper": ("SpeechSeq2Seq", "AudioClassification"),
    "wav2vec2": ("CTC", "AudioClassification"),
    "audio-spectrogram-transformer": ("AudioClassification", ""),
}
_HEADS = _ENCODERS | _DECODERS | _ENCODER_DECODERS | _VISION_AND_AUDIO
TEXT = [*_ENCODERS, *_DECODERS, *_ENCODER_DECODERS]
VISION_AND_AUDIO = [*_VISION_AND_AUDIO]


def _sizes(pick: int) -> dict[str, Any]:
    """Small values for whichever of these settings a config has."""
    width, depth, heads, vocab = ((64, 2, 4, 100), (144, 3, 6, 160))[pick]
    stages = [width // 4 * n for n in (1, 2, 3, 4)]
    sizes = {
        "vocab_size decoder_vocab_size": vocab,
        "hidden_size word_embed_proj_dim pooler_hidden_size d_model": width,
        "embedding_size embed_dim projection_dim moe_intermediate_size": width // 2,
        "q_lora_rank kv_lora_rank decoder_hidden_size": width // 2,
        "intermediate_size hidden_dim ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim": 3
        * width,
        "num_hidden_layers num_decoder_layers encoder_layers decoder_layers": depth,
        "num_attention_heads encoder_attention_heads decoder_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim d_kv v_head_dim qk_nope_head_dim": width // heads,
        "qk_rope_head_dim": 8,
        "num_local_experts num_experts n_routed_experts": 4 + 2 * pick,
        "num_experts_per_tok n_group": 2,
        "topk_group first_k_dense_replace": 1,
        "image_size": (64, 96)[pick],
        "hidden_sizes": stages,
        "depths": [depth, 1, depth, 1],
        "conv_dim": [width // 2] * 7,
        "max_source_positions": (20, 30)[pick],
        "max_length": (46, 66)[pick],
    }
    return {name: size for names, size in sizes.items() for name in names.split()}


def _small_settings(config: Any, pick: int) -> dict[str, Any]:
    defaults, sizes = config.to_dict(), _sizes(pick)
    aliases = config.attribute_map
    if "depths" in defaults:
        # There it can stand for the number of stages.
        del sizes["num_hidden_layers"]
    settings = {
        aliases.get(name, name): size
        for name, size in sizes.items()
        if defaults.get(aliases.get(name, name)) is not None
    }
    for name, value in defaults.items():
        if name.endswith("_token_id") and isinstance(value, int):
            settings[name] = min(value, sizes["vocab_size"] - 1)
        elif name in config.sub_configs:
            settings[name] = _small_settings(getattr(config, name), pick)
    if defaults.get("num_key_value_heads", 0) == defaults.get("num_attention_heads"):
        # Keys are shared among heads only where they are by default.
        settings["num_key_value_heads"] = sizes["num_attention_heads"]
    heads = sizes["num_attention_heads"] // 2
    return settings | {
        "deepseek_v3": {"head_dim": sizes["qk_rope_head_dim"]},
        "swin": {
            "depths": [2, 2 + 2 * pick],
            "num_heads": [heads, 2 * heads],
            "window_size": 4,
        },
        "segformer": {"num_attention_heads": [1, 2, heads, 2 * heads]},
    }.get(config.model_type, {})


def _input(name: str, head: str, config: Any, pick: int) -> dict[str, str]:
    ids, answer = f"Ids({(12, 19)[pick]})", f"Ids({(7, 10)[pick]})"
    image = "[3, {0}, {0}]".format(_sizes(pick)["image_size"])
    if name in _DECODERS:
        return {"input_ids": ids}
    if name in _ENCODERS:
        return {"input_ids": ids, "attention_mask": ids}
    if name in _ENCODER_DECODERS:
        return {"input_ids": ids, "attention_mask": ids, "decoder_input_ids": answer}
    if name == "clip" and not head:
        return {"input_ids": ids, "pixel_values": image}
    if name == "whisper":
        sound = f"[{config.num_mel_bins}, {2 * config.max_source_positions}]"
        text = {"decoder_input_ids": answer} if head == "SpeechSeq2Seq" else {}
        return {"input_features": sound} | text
    if name == "wav2vec2":
        return {"input_values": f"[{(4000, 6000)[pick]}]"}
    if name == "audio-spectrogram-transformer":
        return {"input_values": f"[{config.max_length}, {config.num_mel_bins}]"}
    return {"pixel_values": image}


def transformer(name: str, pick: int = 0) -> Example:
    import transformers

    head = _HEADS[name][pick]
    settings = _small_settings(transformers.AutoConfig.for_model(name), pick)
    if name in _DECODERS and head == "SequenceClassification":
        # This head takes no batch without a padding token.
        settings.setdefault("pad_token_id", 0)
    config = transformers.AutoConfig.for_model(name, **settings)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return auto.from_config(config).eval(), _input(name, head, config, pick)
