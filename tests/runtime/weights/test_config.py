"""A checkpoint's config.json against the net, with the transformers library as the oracle."""

import json

import pytest
import torch

import archdsl
from archdsl.runtime.examples import relative_error

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
LLAMA = """default Linear(bias=false), RMSNorm(eps=1e-6)
block MLP = Mul(gate_proj: Linear(64) → SiLU, up_proj: Linear(64)) → down_proj: Linear(cin)
block Decoder = Res(RMSNorm → self_attn: Attention(2, causal=true, rope=10_000, bias=false))
  → Res(RMSNorm → mlp: MLP)
net N = Ids(8) → embed_tokens: Embed(20, 16) → layers: Decoder^1 → norm: RMSNorm → lm_head: Linear(20)"""
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"vocab_size": 20, **SIZES}, {"text": LLAMA}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2},
        {"spec": "gpt2", "vocab": 20, "width": 16, "depth": 1, "heads": 2},
    ),
    "bert": (
        "BertModel",
        {"vocab_size": 20, **SIZES},
        {"spec": "bert_base", "vocab": 20, "width": 16, "depth": 1, "heads": 2},
    ),
    "vit": (
        "ViTForImageClassification",
        {"image_size": 8, "patch_size": 4, **SIZES},
        {
            "text": """default LN(eps=1e-6)
block Encoder = Res(LN → Attention(2)) → Res(LN → Linear(64) → GELU → Linear(cin))
net N = 3×8×8 → patches: Conv(16, 4, s=4) → Tokens → class_token: ClassToken → position: PosEmbed
  → layers: Encoder^1 → norm: LN → Select(0) → head: Linear(2)"""
        },
    ),
}
IDS = torch.arange(8)[None]


def published(family, folder, **settings):
    name, sizes, _ = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | settings)).eval()
    model.save_pretrained(folder)
    return model


def edit(folder, without=(), **settings):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    path.write_text(json.dumps(kept | settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_net_that_agrees_gives_the_publishers_results(family, tmp_path):
    theirs = published(family, tmp_path)
    ours = archdsl.load(**FAMILIES[family][2])
    assert archdsl.load_weights(ours.eval(), tmp_path).config_checked
    x = torch.randn(1, 3, 8, 8) if family == "vit" else IDS
    found = ours(x, x * 0 + 1, x * 0)["hidden"] if family == "bert" else ours(x)
    assert relative_error(found.detach(), theirs(x)[0].detach()) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "advice"),
    [
        ("llama", {"num_attention_heads": 4}, "set Attention(heads=4)"),
        ("llama", {"rms_norm_eps": 1e-5}, "set RMSNorm(eps=1e-05)"),
        ("llama", {"hidden_act": "gelu"}, "put GELU after layers.0.mlp.gate_proj"),
        ("llama", {"rope_parameters": {"rope_theta": 5e5}}, "(rope=500000.0)"),
        ("llama", {"rope_parameters": None, "rope_theta": 5e5}, "(rope=500000.0)"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "no layer"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "(rope_factor=2)"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, 'rope_scaling="yarn"'),
        ("llama", {"partial_rotary_factor": 0.5}, "factor is 0.5"),
        ("llama", {"model_type": "mistral", "sliding_window": 4}, "(window=4)"),
        ("llama", {"model_type": "gemma"}, "model_type is 'gemma'"),
        ("gpt2", {"n_head": 4}, "set Attention(heads=4)"),
        ("gpt2", {"layer_norm_epsilon": 1e-3}, "set LN(eps=0.001)"),
        ("gpt2", {"activation_function": "gelu"}, "put GELU after h.0.fc1"),
        ("gpt2", {"activation_function": "relu2"}, "no layer"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights is false"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "layer_idx is true"),
        ("gpt2", {"tie_word_embeddings": False}, "remove tie= from lm_head"),
        ("bert", {"num_attention_heads": 4}, "set Attention(heads=4)"),
        ("bert", {"is_decoder": True}, "set Attention(causal=true)"),
        ("bert", {"layer_norm_eps": 1e-5}, "set LN(eps=1e-05)"),
        ("bert", {"hidden_act": "gelu_new"}, 'put GELU(approx="tanh")'),
        ("bert", {"position_embedding_type": "relative_key"}, "no layer"),
        ("bert", {"model_type": "roberta"}, "model_type is 'roberta'"),
        ("vit", {"num_attention_heads": 4}, "set Attention(heads=4)"),
        ("vit", {"layer_norm_eps": 1e-5}, "set LN(eps=1e-05)"),
        ("vit", {"hidden_act": "relu"}, "put ReLU after layers.0.fc1"),
    ],
)
def test_a_contradiction_says_what_to_set(family, settings, advice, tmp_path):
    published(family, tmp_path)
    edit(tmp_path, **settings)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(archdsl.WeightsError) as raised:
            archdsl.load(**FAMILIES[family][2], weights=source)
        assert advice in str(raised.value)
        assert "config.json (1)" in str(raised.value)


def test_following_the_advice_gives_the_publishers_results(tmp_path):
    theirs = published("llama", tmp_path, rope_theta=50.0, tie_word_embeddings=True)
    for source in (tmp_path, theirs, torch.nn.DataParallel(theirs)):
        with pytest.raises(archdsl.WeightsError, match=r"Attention\(rope=50.0\)"):
            archdsl.load(text=LLAMA, weights=source)
    text = LLAMA.replace("10_000", "50")
    with pytest.raises(archdsl.WeightsError, match="set tie=embed_tokens for lm_head"):
        archdsl.load(text=text, weights=tmp_path)
    text = text.replace("Linear(20)", "Linear(20, tie=embed_tokens)")
    ours = archdsl.load(text=text, weights=tmp_path)
    assert relative_error(ours(IDS).detach(), theirs(IDS).logits.detach()) < 1e-4


def test_a_block_can_be_the_activation(tmp_path):
    theirs = published("llama", tmp_path, hidden_act="quick_gelu")
    with pytest.raises(archdsl.WeightsError, match="put QuickGELU after"):
        archdsl.load(text=LLAMA, weights=tmp_path)
    block = "\nblock QuickGELU = Mul(Id, Affine(1.702) → Sigmoid)"
    ours = archdsl.load(
        text=LLAMA.replace("SiLU", "QuickGELU") + block, weights=tmp_path
    )
    assert relative_error(ours(IDS).detach(), theirs(IDS).logits.detach()) < 1e-4


def test_a_setting_can_be_a_parameter_of_a_block(tmp_path):
    text = "block Gain(by) = fc: Linear(2) → Affine(by)\nnet N(g = 3) = [2] → Gain(g)"
    torch.save(archdsl.load(text=text).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"gain": 5}')
    setting = {
        "check": "parameter",
        "keys": ["gain"],
        "layers": ["fc"],
        "parameter": "by",
    }
    names = {"settings": [setting]}
    with pytest.raises(
        archdsl.WeightsError, match="gain is 5: set by=5 for Gain, now 3"
    ):
        archdsl.load_weights(archdsl.load(text=text), tmp_path, map=names)
    model = archdsl.load(text=text, g=5)
    assert archdsl.load_weights(model, tmp_path, map=names).config_checked


def test_a_setting_that_is_left_out_has_the_familys_default(tmp_path):
    published("llama", tmp_path)
    edit(tmp_path, without=["rope_parameters", "rope_theta", "model_type"])
    with pytest.raises(archdsl.WeightsError, match="rope_theta is 10000 by default"):
        archdsl.load(text=LLAMA.replace("10_000", "50"), weights=tmp_path)


def test_it_holds_under_a_users_own_names_and_map(tmp_path):
    published("llama", tmp_path, rope_theta=50.0)
    model = archdsl.load(text=LLAMA.replace("self_attn:", "mix:"))
    names = {
        "strip": ["model."],
        "tensors": {
            "layers.*.input_layernorm.*": "layers.*.norm1.*",
            "layers.*.post_attention_layernorm.*": "layers.*.norm2.*",
            "layers.*.self_attn.**": "layers.*.mix.**",
        },
    }
    with pytest.raises(archdsl.WeightsError, match="rope=50.0.* for layers.0.mix"):
        archdsl.load_weights(model, tmp_path, map=names)
    report = archdsl.load_weights(model, tmp_path, map=names, check_config=False)
    assert (len(report.loaded), report.config_checked) == (12, False)


def test_with_saved_from_it_is_the_old_spec_that_must_agree(tmp_path):
    published("llama", tmp_path)
    text = LLAMA.replace("10_000", "50")
    model = archdsl.load(text=text)
    report = archdsl.load_weights(model, tmp_path, saved_from=archdsl.check(text=LLAMA))
    assert report.config_checked
    with pytest.raises(archdsl.WeightsError, match="rope"):
        archdsl.load_weights(model, tmp_path, saved_from=archdsl.check(text=text))


def test_a_model_from_emitted_source_is_told_that_nothing_was_checked(tmp_path):
    published("llama", tmp_path)
    namespace = {}
    exec(archdsl.emit(text=LLAMA), namespace)  # noqa: S102
    with pytest.warns(UserWarning, match="config.json was not checked"):
        archdsl.load_weights(namespace["N"](), tmp_path)


def test_a_damaged_config_is_named(tmp_path):
    published("llama", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "lla')
    with pytest.raises(archdsl.WeightsError, match="config.json: it is cut off"):
        archdsl.load(text=LLAMA, weights=tmp_path)


def test_a_map_adds_to_the_one_that_it_is_based_on(tmp_path):
    published("llama", tmp_path, rope_theta=50.0)
    model = archdsl.load(text=LLAMA.replace("norm: RMSNorm", "last: RMSNorm"))
    names = {"based_on": "hf_llama", "tensors": {"norm.*": "last.*"}}
    with pytest.raises(archdsl.WeightsError, match=r"Attention\(rope=50.0\)"):
        archdsl.load_weights(model, tmp_path, map=names)
    rope = {"kind": "Attention", "argument": "rope", "layers": ["self_attn"]}
    names["settings"] = [rope | {"check": "argument", "default": 10_000}]
    assert archdsl.load_weights(model, tmp_path, map=names).config_checked
    with pytest.raises(archdsl.WeightsError, match="based on 'lama'; bundled are"):
        archdsl.load_weights(model, tmp_path, map={"based_on": "lama"})


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("causal=true", "causal=true, scale=1", "Attention(scale=none)"),
        ("causal=true", "causal=true, softcap=9", "Attention(softcap=none)"),
        ("causal=true", "causal=true, window=9", "Attention(window=none)"),
        ("causal=true", "causal=true, rope_interleaved=true", "interleaved=false"),
        ("eps=1e-6", "eps=1e-6, offset=1", "RMSNorm(offset=0)"),
    ],
)
def test_an_option_that_the_family_lacks_is_refused(old, new, advice, tmp_path):
    published("llama", tmp_path)
    with pytest.raises(archdsl.WeightsError) as raised:
        archdsl.load(text=LLAMA.replace(old, new), weights=tmp_path)
    assert advice in str(raised.value)


WRITTEN_OUT = (
    LLAMA.replace("Attention(2, causal=true, rope=10_000, bias=false)", "Attend")
    + """
block Heads = Rearrange("t (h d) → h t d", h=2)
block Attend =
  attend(rope(q, 10_000), rope(k, 10_000), v, causal=true)
  → Rearrange("h t d → t (h d)") → o_proj: Linear(cin)
  where q = x → q_proj: Linear(cin) → Heads, k = x → k_proj: Linear(cin) → Heads,
        v = x → v_proj: Linear(cin) → Heads"""
)


def test_attention_as_an_equation_loads_and_is_said_to_be_unchecked(tmp_path):
    theirs, ours = published("llama", tmp_path), archdsl.load(text=WRITTEN_OUT)
    with pytest.warns(UserWarning, match="only in part, since Attention is written"):
        assert not archdsl.load_weights(ours, tmp_path).config_checked
    assert relative_error(ours(IDS), theirs(IDS).logits) < 1e-4
    edit(tmp_path, rms_norm_eps=0.1)
    with pytest.raises(archdsl.WeightsError, match=r"RMSNorm\(eps=0.1\)"):
        archdsl.load_weights(ours, tmp_path)


def test_a_live_models_outputs_check_an_equation(tmp_path):
    ours = archdsl.load(text=WRITTEN_OUT)
    report = archdsl.load_weights(ours, published("llama", tmp_path))
    assert report.error < 1e-4
    assert not report.needs_attention
    with pytest.warns(UserWarning, match="another net"):
        archdsl.load_weights(ours, published("llama", tmp_path, rope_theta=5.0))


def test_a_parameter_that_no_block_has_is_said_to_be_unchecked(tmp_path):
    published("llama", tmp_path)
    setting = {"check": "parameter", "layers": ["mlp"], "parameter": "gain"}
    names = {"based_on": "hf_llama", "settings": [setting]}
    with pytest.warns(UserWarning, match="no block has the parameter gain"):
        archdsl.load_weights(archdsl.load(text=LLAMA), tmp_path, map=names)


@pytest.mark.parametrize(
    "cap", ["Affine(0.5) → Tanh → Affine(2)", "(tanh(0.5 * lm_head) * 2)"]
)
def test_a_cap_on_the_logits_is_known_however_it_is_written(cap, tmp_path):
    published("llama", tmp_path)
    model = archdsl.load(text=f"{LLAMA} → {cap}")
    setting = {"check": "logit_cap", "layers": ["embed_tokens"], "default": 2}
    names = {"based_on": "hf_llama", "settings": [setting]}
    assert archdsl.load_weights(model, tmp_path, map=names).config_checked
    setting["default"] = 3
    with pytest.raises(archdsl.WeightsError, match=r"3 \* tanh\(lm_head / 3\)"):
        archdsl.load_weights(model, tmp_path, map=names)
