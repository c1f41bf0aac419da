"""The bundled language models against the transformers library."""

import json

import pytest
import torch

import archdsl
from archdsl.runtime.examples import relative_error

transformers = pytest.importorskip("transformers")

CONFIG_KEYS = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "window": "sliding_window",
    "period": "sliding_window_pattern",
    "rope": "rope_theta",
    "local_rope": "rope_local_base_freq",
    "query_scale": "query_pre_attn_scalar",
    "softcap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "state": "state_size",
    "rank": "time_step_rank",
    "kernel": "conv_kernel",
}
OWN_KEYS = {
    "qwen3_moe": {"hidden": "moe_intermediate_size", "experts": "num_experts"},
    "mamba": {"eps": "layer_norm_epsilon"},
}

# No value is a default, so a parameter that the spec fails to pass on shows.
ANY = {"vocab": 40, "width": 24, "depth": 2, "eps": 0.01}
DECODER = ANY | {"hidden": 20, "heads": 4, "kv_heads": 2, "rope": 50.0}
GEMMA = DECODER | {"head_dim": 8, "query_scale": 3, "window": 4, "tied": True}
SMALL = {
    "llama": DECODER | {"head_dim": 8, "tied": True},
    "mistral": DECODER | {"head_dim": 8, "window": 4, "tied": False},
    "qwen2": DECODER | {"tied": False},
    "qwen3": DECODER | {"head_dim": 8, "tied": True},
    "gemma2": GEMMA | {"depth": 3, "softcap": 1.5, "logit_cap": 2.0},
    "gemma3": GEMMA | {"depth": 4, "period": 3, "local_rope": 7.0},
    "phi3": DECODER | {"window": 4, "tied": False},
    "mixtral": DECODER | {"head_dim": 8, "window": 4, "experts": 5, "top_k": 3},
    "qwen3_moe": DECODER | {"head_dim": 8, "experts": 5, "top_k": 2, "tied": False},
    "mamba": ANY | {"expand": 3, "state": 5, "rank": 4, "kernel": 3, "tied": True},
}
YARN = (
    {"rope_scaling": "yarn", "rope_factor": 4, "rope_length": 64},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
)


def config_of(family, parameters, **settings):
    keys = CONFIG_KEYS | OWN_KEYS.get(family, {})
    if family == "qwen3_moe":
        settings["norm_topk_prob"] = True
    return transformers.AutoConfig.for_model(
        "gemma3_text" if family == "gemma3" else family,
        **{keys.get(name, name): value for name, value in parameters.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        **settings,
    )


def scrambled(model):
    """With weights large enough for every cap, gate and norm to matter."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def published(family, changes=None, **settings):
    config = config_of(family, SMALL[family] | (changes or {}), **settings)
    return scrambled(
        transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        )
    )


def small(family, weights, **changes):
    net = family.removesuffix("_moe")
    return archdsl.load(net, input=[6], weights=weights, **SMALL[family] | changes)


def edit(folder, settings):
    """A value of `...` removes its key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


@torch.no_grad()
def assert_same_logits(ours, theirs):
    for shape in [(1, 1), (2, 6), (3, 19)]:
        ids = torch.randint(36, shape)
        assert relative_error(ours(ids), theirs(ids).logits) <= 1e-4


@pytest.mark.parametrize("family", SMALL)
def test_generate_gives_the_tokens_of_transformers(family):
    torch.manual_seed(0)
    theirs, ids = published(family), torch.randint(36, (2, 5))
    expected = theirs.generate(ids, max_new_tokens=12, do_sample=False)
    assert torch.equal(archdsl.generate(small(family, theirs), ids, 12), expected)


@pytest.mark.parametrize(
    ("net", "family", "sizes"),
    [
        ("llama3_8b", "llama", (128_256, 4096, 32, 14_336, 32, 8, 128, False)),
        ("llama3_2_1b", "llama", (128_256, 2048, 16, 8192, 32, 8, 64, True)),
        ("mistral_7b", "mistral", ()),
        ("mistral_7b_v0_3", "mistral", (32_768,)),
        ("qwen2_0_5b", "qwen2", (151_936, 896, 24, 4864, 14, 2, 64, True)),
        ("qwen2_7b", "qwen2", (152_064, 3584, 28, 18_944, 28, 4, 128, False)),
        ("qwen3_0_6b", "qwen3", (151_936, 1024, 28, 3072, 16, 8, 128, True)),
        ("qwen3_8b", "qwen3", (151_936, 4096, 36, 12_288, 32, 8, 128, False)),
        ("gemma2_2b", "gemma2", ()),
        ("gemma2_9b", "gemma2", (256_000, 3584, 42, 14_336, 16, 8)),
        ("gemma3_1b", "gemma3", (262_144, 1152, 26, 6912, 4, 1)),
        ("gemma3_4b", "gemma3", (262_208, 2560, 34, 10_240)),
        ("phi3_mini", "phi3", ()),
        ("phi3_medium", "phi3", (32_064, 5120, 40, 17_920, 40, 10)),
        ("mixtral_8x7b", "mixtral", ()),
        ("qwen3_30b_a3b", "qwen3_moe", (151_936, 2048, 48, 768, 32, 4, 128)),
        ("qwen3_235b_a22b", "qwen3_moe", (151_936, 4096, 94, 1536, 64, 4, 128)),
        ("mamba_130m", "mamba", (50_280, 768, 24)),
        ("mamba_2_8b", "mamba", (50_280, 2560, 64)),
    ],
)
def test_parameter_counts_are_those_of_transformers(net, family, sizes):
    """The sizes that are left out are the library's defaults."""
    names = "vocab", "width", "depth", "hidden", "heads", "kv_heads", "head_dim", "tied"
    config = config_of(family, dict(zip(names, sizes)))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    report = archdsl.check(net)
    assert report.params == theirs.num_parameters()
    experts = sum(x.numel() for k, x in theirs.named_parameters() if ".experts." in k)
    idle = experts and experts - (
        experts * config.num_experts_per_tok // config.num_local_experts
    )
    assert report.active_params == report.params - idle


@pytest.mark.parametrize(
    ("net", "billions"),
    [("mixtral_8x7b", 12.9), ("qwen3_30b_a3b", 3.3)],
)
def test_active_parameters_are_the_published_ones(net, billions):
    assert archdsl.check(net).active_params / 1e9 == pytest.approx(billions, abs=0.06)


@pytest.mark.parametrize("family", SMALL)
def test_a_saved_checkpoint_gives_the_same_logits(family, tmp_path):
    theirs = published(family)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    ours = small(family, None).eval()
    assert archdsl.load_weights(ours, tmp_path).config_checked
    assert_same_logits(ours, theirs)
    assert_same_logits(archdsl.optimize(ours), theirs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"window": None, "tied": True}),
        ("gemma2", {"softcap": None, "tied": False}),
        ("gemma2", {"logit_cap": None}),
        ("gemma3", {"tied": False}),
        ("phi3", {"tied": True}),
        ("mixtral", {"window": None, "top_k": 1}),
        ("qwen3_moe", {"top_k": 4}),
        ("mamba", {"tied": False}),
    ],
)
def test_a_live_model_gives_the_same_logits(family, changes):
    """In memory, the library keeps a layer's experts in two stacked tensors."""
    theirs = published(family, changes)
    assert_same_logits(small(family, theirs, **changes), theirs)


@pytest.mark.parametrize(
    ("family", "parameters", "scaling"),
    [
        *((family, *YARN) for family in ("qwen2", "qwen3", "qwen3_moe")),
        ("gemma3", {"rope_factor": 8}, {"rope_type": "linear", "factor": 8.0}),
        (
            "llama",
            YARN[0] | {"rope_scaling": "llama3"},
            YARN[1]
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
        (
            "phi3",
            {"rope_scaling": "longrope", "rope_factor": 32, "rope_length": 8}
            | {"rope_features": 4, "rope_short": [1, 2], "rope_long": [3, 5]},
            {"rope_type": "longrope", "partial_rotary_factor": 0.75}
            | {"short_factor": [1, 2], "long_factor": [3, 5]},
        ),
    ],
)
def test_the_versions_for_long_inputs(family, parameters, scaling, tmp_path):
    trained = {"original_max_position_embeddings": 8} if family == "phi3" else {}
    theirs = published(
        family, rope_scaling=dict(scaling), max_position_embeddings=256, **trained
    )
    theirs.save_pretrained(tmp_path)
    with pytest.raises(archdsl.WeightsError, match="rope_factor="):
        small(family, tmp_path)
    assert_same_logits(small(family, tmp_path, **parameters), theirs)


def test_the_language_model_of_a_gemma_that_sees(tmp_path):
    vision = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3", SMALL["gemma3"]),
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    theirs = scrambled(transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    for source in (tmp_path, theirs):
        assert_same_logits(small("gemma3", source), theirs)
        with pytest.raises(archdsl.WeightsError, match=r"window=4"):
            small("gemma3", source, window=5)


@pytest.fixture(scope="module")
def models():
    return {family: published(family) for family in SMALL}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"rope_parameters": ..., "rope_theta": 50, "rope_scaling": None}),
        ("qwen2", {"layer_types": ..., "sliding_window": 2, "max_window_layers": 0}),
        ("gemma2", {"layer_types": ..., "hidden_act": "gelu"}),
        (
            "gemma3",
            {"layer_types": ..., "sliding_window_pattern": 3, "rope_parameters": ...}
            | {"rope_theta": 50, "rope_local_base_freq": 7, "rope_scaling": None},
        ),
    ],
)
def test_configs_as_older_versions_wrote_them(family, settings, models, tmp_path):
    models[family].save_pretrained(tmp_path)
    edit(tmp_path, settings)
    # In some versions, their default attention leaves out Gemma 2's soft cap.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    assert_same_logits(small(family, tmp_path), theirs)


SLIDING = {"use_sliding_window": True, "sliding_window": 4}


@pytest.mark.parametrize(
    ("family", "settings", "advice"),
    [
        ("llama", {"model_type": "granite"}, "model_type is 'granite'"),
        ("llama", {"model_type": "gemma"}, "model_type is 'gemma'"),
        ("mistral", {"sliding_window": 5}, "Attention(window=5)"),
        ("mistral", {"sliding_window": None}, "Attention(window=none)"),
        ("mistral", {"sliding_window": ...}, "Attention(window=4096)"),
        (
            "qwen2",
            SLIDING | {"layer_types": ..., "max_window_layers": 1},
            "Attention(window=4) for layers.1.self_attn",
        ),
        (
            "qwen3",
            SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
            "Attention(window=4) for layers.0.self_attn",
        ),
        ("qwen3", {"rms_norm_eps": 0.1}, "Attention(norm_eps=0.1)"),
        ("gemma2", {"query_pre_attn_scalar": 4}, "Attention(scale=0.5)"),
        ("gemma2", {"attn_logit_softcapping": None}, "Attention(softcap=none)"),
        ("gemma2", {"attn_logit_softcapping": ...}, "Attention(softcap=50)"),
        ("gemma2", {"final_logit_softcapping": 3}, "3 * tanh("),
        (
            "gemma2",
            {"final_logit_softcapping": None},
            "final_logit_softcapping is null",
        ),
        ("gemma2", {"hidden_activation": "gelu"}, "put GELU after"),
        ("gemma2", {"tie_word_embeddings": False}, "remove tie="),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, "Attention(window=none)"),
        ("gemma3", {"final_logit_softcapping": 30}, "30 * tanh("),
        ("gemma3", {"use_bidirectional_attention": True}, "no layer"),
        (
            "gemma3",
            {"layer_types": ..., "sliding_window_pattern": ...},
            "Attention(window=4) for layers.2.self_attn",
        ),
        (
            "gemma3",
            {"rope_parameters": ..., "rope_theta": 50},
            "Attention(rope=10000) for layers.0.self_attn",
        ),
        (
            "gemma3",
            {"rope_parameters": ..., "rope_local_base_freq": 7},
            "Attention(rope=1000000) for layers.2.self_attn",
        ),
        ("phi3", {"hidden_act": "gelu"}, "put GELU after layers.0.mlp.gate_proj"),
        ("phi3", {"sliding_window": ...}, "Attention(window=none)"),
        ("mixtral", {"num_experts_per_tok": 2}, "MoE(top_k=2)"),
        ("mixtral", {"hidden_act": "relu"}, "put ReLU after layers.0.mlp.experts."),
        ("mixtral", {"rope_parameters": ...}, "Attention(rope=1000000)"),
        ("qwen3_moe", {"norm_topk_prob": ...}, "MoE(normalise=false)"),
        ("qwen3_moe", SLIDING, "Attention(window=4)"),
        ("mamba", {"layer_norm_epsilon": 0.1}, "RMSNorm(eps=0.1)"),
        ("mamba", {"hidden_act": "gelu"}, "put GELU after layers.0.mixer.conv1d"),
        ("mamba", {"model_type": "falcon_mamba"}, "model_type is 'falcon_mamba'"),
    ],
)
def test_a_config_that_computes_otherwise_is_refused(
    family, settings, advice, models, tmp_path
):
    models[family].save_pretrained(tmp_path)
    edit(tmp_path, settings)
    with pytest.raises(archdsl.WeightsError) as raised:
        small(family, tmp_path)
    assert advice in str(raised.value)
