"""Published models by name, against the transformers library."""

import json

import pytest
import torch
import transformers
from support.oracle import perturb

import archdsl
from archdsl.analysis.published.families import names
from archdsl.runtime.examples import relative_error, results

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
DECODER = SIZES | {
    "vocab_size": 50,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 500.0,
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 3.0],
    "partial_rotary_factor": 0.5,
}
GEMMA3 = DECODER | {"head_dim": 6, "sliding_window": 4, "sliding_window_pattern": 2}
BERT = SIZES | {
    "vocab_size": 50,
    "max_position_embeddings": 20,
    "type_vocab_size": 3,
    "layer_norm_eps": 0.01,
}
T5 = {
    "vocab_size": 50,
    "d_model": 16,
    "d_kv": 5,
    "d_ff": 20,
    "num_layers": 2,
    "num_heads": 3,
}
VIT = SIZES | {"image_size": 12, "patch_size": 4, "num_channels": 2}
WHISPER = {
    "vocab_size": 50,
    "num_mel_bins": 6,
    "d_model": 12,
    "pad_token_id": 0,
    "max_source_positions": 7,
}
MODELS = [
    (
        "LlamaForCausalLM",
        DECODER | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    ),
    (
        "LlamaForCausalLM",
        DECODER | {"head_dim": 6, "attention_bias": True, "mlp_bias": True},
    ),
    ("MistralForCausalLM", DECODER | {"sliding_window": 4}),
    ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}),
    ("Qwen2ForCausalLM", DECODER | {"rope_parameters": YARN}),
    ("Qwen3ForCausalLM", DECODER | {"head_dim": 6}),
    (
        "Qwen3MoeForCausalLM",
        DECODER
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
    (
        "Gemma2ForCausalLM",
        DECODER | {"head_dim": 6, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    ),
    (
        "Gemma3ForCausalLM",
        GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    (
        "Phi3ForCausalLM",
        DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8},
    ),
    (
        "GPT2LMHeadModel",
        {
            "vocab_size": 50,
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 2,
            "n_inner": 9,
            "n_positions": 20,
        },
    ),
    ("BertModel", BERT),
    ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    ("BertForTokenClassification", BERT),
    (
        "T5ForConditionalGeneration",
        T5 | {"num_decoder_layers": 1, "relative_attention_num_buckets": 8},
    ),
    (
        "WhisperForConditionalGeneration",
        WHISPER | {"encoder_ffn_dim": 9, "decoder_attention_heads": 2},
    ),
    ("ViTForImageClassification", VIT | {"qkv_bias": False, "num_labels": 5}),
    ("ViTModel", VIT),
]


def made(kind, settings):
    cls = getattr(transformers, kind)
    config = cls.config_class(
        **json.loads(json.dumps(settings)), attn_implementation="eager"
    )
    return perturb(cls(config)).eval()


def assert_same(ours, theirs):
    ids = torch.randint(50, (2, 12))
    mask = torch.ones_like(ids)
    given, named = {
        "bert": ((ids, mask, ids % 2), {"input_ids": ids, "token_type_ids": ids % 2}),
        "t5": ((ids, mask, ids, mask), {"input_ids": ids, "decoder_input_ids": ids}),
        "whisper": (
            (sound := torch.randn(2, 6, 14), ids),
            {"input_features": sound, "decoder_input_ids": ids},
        ),
        "vit": ((image := torch.randn(2, 2, 12, 12),), {"pixel_values": image}),
    }.get(theirs.config.model_type, ((ids,), {"input_ids": ids}))
    with torch.no_grad():
        assert (
            max(map(relative_error, results(ours(*given)), theirs(**named).values()))
            < 1e-4
        )


@pytest.mark.parametrize(("kind", "settings"), MODELS)
def test_a_folder_gives_the_model_and_takes_it_back(kind, settings, tmp_path):
    theirs = made(kind, settings)
    theirs.save_pretrained(tmp_path / "theirs")
    report = archdsl.check(tmp_path / "theirs" / "config.json")
    assert (report.params, report.diagnostics) == (theirs.num_parameters(), [])
    ours = archdsl.load(tmp_path / "theirs")
    assert_same(ours, theirs)
    archdsl.save_weights(perturb(ours), tmp_path / "tuned")
    tuned, notes = type(theirs).from_pretrained(
        tmp_path / "tuned", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(notes.values())
    assert_same(ours, tuned)


@pytest.fixture
def config(tmp_path):
    def config(model_type="llama", **settings):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": model_type, **settings}))
        return path

    return config


@pytest.mark.parametrize("family", sorted(set(names()) - {"gemma3"}))
def test_a_key_that_is_left_out_has_the_default_of_transformers(family, config):
    full = transformers.AutoConfig.for_model(family).to_diff_dict()
    bare = archdsl.check(config(family))
    whole = archdsl.check(config(**full))
    assert bare.circuit.arguments | {"head_dim": 0} == whole.circuit.arguments | {
        "head_dim": 0
    }
    assert bare.params == whole.params
    assert bare.inputs == whole.inputs


def test_llama_70b_from_its_config(config, python):
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "vocab_size": 128256,
    }
    path = config(
        **sizes, num_attention_heads=64, num_key_value_heads=8, rope_scaling=None
    )
    script = f"import sys, archdsl; print(archdsl.check({str(path)!r}).params, 'torch' in sys.modules)"
    assert python("-c", script).split() == ["70553706496", "False"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"residual_multiplier": 0.2},
            'does not know what "residual_multiplier" changes',
        ),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling is"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2, "mscale": 1}},
            "rope_scaling is",
        ),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 9}}, "rope_scaling is"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"hidden_size": "8) → Evil("}, "hidden_size is"),
        ({"hidden_size": None}, "hidden_size is null"),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            "has only LlamaForCausalLM",
        ),
        (
            {"model_type": "qwen2", "use_sliding_window": True},
            "use_sliding_window is true",
        ),
        (
            {
                "model_type": "gemma2",
                "num_hidden_layers": 2,
                "layer_types": ["full_attention"] * 2,
            },
            "layer_types",
        ),
        ({"model_type": "../maps/hf_llama"}, "`archdsl import` writes the spec"),
    ],
)
def test_what_is_not_understood_is_refused(settings, words, config, run):
    result = run("check", config(**settings))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(encoding, config):
    path = config("gpt2")
    path.write_text(path.read_text() + "\r\n", encoding)
    assert archdsl.check(path).params == 124_439_808


def test_every_command_takes_a_published_model(config, run):
    folder = config("gemma3", text_config=GEMMA3).parent
    assert "without its image encoder." in run("check", folder).stdout
    assert (
        archdsl.check(text=run("show", folder).stdout).params
        == archdsl.check(folder).params
    )
    for arguments in [
        ("draw",),
        ("costs", "--in", "width"),
        ("compare", "gpt2"),
        ("diff", "--set-b", "depth=1"),
    ]:
        assert run(arguments[0], folder, *arguments[1:]).exit_code == 0


def test_saving_follows_a_new_head_and_refuses_other_changes(tmp_path):
    made("BertModel", BERT).config.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    ours = perturb(archdsl.load(path, classes=4)).eval()
    archdsl.save_weights(ours, tmp_path / "tuned")
    assert_same(
        ours,
        transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "tuned"
        ),
    )
    with pytest.raises(archdsl.WeightsError, match="is not empty"):
        archdsl.save_weights(ours, tmp_path / "tuned")
    with pytest.raises(archdsl.WeightsError, match="differs from"):
        archdsl.save_weights(archdsl.load(path, heads=2), tmp_path / "other")


@pytest.mark.download
def test_a_name_on_the_hub_brings_its_weights(from_hub):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        from_hub(name)[3:], dtype=torch.float32
    )
    assert_same(archdsl.load(f"hf:{name}"), theirs)
