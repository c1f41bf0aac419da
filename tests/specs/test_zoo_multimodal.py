"""T5, Whisper, DINOv2 and CLIP against the transformers library, and with their published weights."""

import json

import pytest
import torch
from support.oracle import perturb

import archdsl
from archdsl.runtime.examples import relative_error

transformers = pytest.importorskip("transformers")

T5 = {
    "vocab": ("vocab_size", 50),
    "width": ("d_model", 16),
    "depth": ("num_layers", 2),
    "heads": ("num_heads", 3),
    "hidden": ("d_ff", 24),
}
WHISPER = {
    "vocab": ("vocab_size", 50),
    "mels": ("num_mel_bins", 5),
    "width": ("d_model", 8),
    "heads": ("encoder_attention_heads", 2),
    "depth": ("encoder_layers", 2),
    "decoder_depth": ("decoder_layers", 3),
}
VIT = {
    "width": ("hidden_size", 16),
    "depth": ("num_hidden_layers", 2),
    "heads": ("num_attention_heads", 2),
    "patch": ("patch_size", 4),
}
DINOV2 = VIT | {"side": ("image_size", 20)}
CLIP_TEXT = {
    "vocab": ("vocab_size", 50),
    "end": ("eos_token_id", 40),
    "text_width": ("hidden_size", 12),
    "text_depth": ("num_hidden_layers", 3),
    "text_heads": ("num_attention_heads", 3),
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
CLASSES = {
    "t5_small": "T5ForConditionalGeneration",
    "flan_t5_small": "T5ForConditionalGeneration",
    "whisper_tiny": "WhisperForConditionalGeneration",
    "dinov2_small": "Dinov2Model",
    "clip_vit_b_32": "CLIPModel",
}


def settings(sizes):
    return dict(sizes.values())


def parameters(sizes):
    return {name: value for name, (_, value) in sizes.items()}


SHORT = "Inputs(ids=Ids(9), mask=Ids(9), decoder_ids=Ids(5), decoder_mask=Ids(5))"
SMALL_T5 = {"input": SHORT, **parameters(T5)}
# For each net, the arguments of `load` and the library's config.
SMALL = {
    "t5_small": (SMALL_T5, settings(T5)),
    "flan_t5_small": (SMALL_T5, settings(T5) | FLAN),
    "whisper_tiny": (
        parameters(WHISPER),
        settings(WHISPER)
        | {"decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        | {"pad_token_id": 0, "init_std": 0.3},
    ),
    "dinov2_small": (
        {"input": "3×12×12", **parameters(DINOV2)},
        settings(DINOV2) | {"initializer_range": 0.3},
    ),
    "clip_vit_b_32": (
        {"input": "Inputs(pixels=3×12×12)", "dim": 8} | parameters(VIT | CLIP_TEXT),
        {
            "vision_config": settings(VIT)
            | {"intermediate_size": 64, "image_size": 12},
            "text_config": settings(CLIP_TEXT) | {"intermediate_size": 48},
            "projection_dim": 8,
        },
    ),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def theirs(net, config):
    kind = getattr(transformers, CLASSES[net])
    model = kind(kind.config_class(**config)).eval()
    if config.get("tie_word_embeddings") is False:
        # The library unties T5's output layer only when a checkpoint has one.
        model.lm_head.weight = torch.nn.Parameter(
            torch.randn(model.lm_head.weight.shape)
        )
    return model


def small(net, **changes):
    return archdsl.load(net, **SMALL[net][0] | changes)


@pytest.fixture(params=["from files", "from the live model", "optimised"])
def small_pair(request, tmp_path):
    """Gives our net with the weights of the library's small one, and that one."""

    def small_pair(net):
        reference = perturb(theirs(net, SMALL[net][1]))
        if request.param == "from files":
            reference.save_pretrained(tmp_path)
            return small(net, weights=tmp_path), reference
        model = small(net, weights=reference)
        is_optimised = request.param == "optimised"
        return archdsl.optimize(model) if is_optimised else model, reference

    return small_pair


def assert_close(found, expected):
    assert relative_error(found, expected) <= 1e-4


def assert_same_t5(model, reference, ids, mask, decoder_ids, decoder_mask):
    assert not mask.all() and not decoder_mask.all()
    expected = reference(ids, mask, decoder_ids, decoder_mask).logits
    assert_close(model(ids, mask, decoder_ids, decoder_mask), expected)


def assert_same_dinov2(model, reference, images):
    found, expected = model(images), reference(images)
    assert_close(found["hidden"], expected.last_hidden_state)
    assert_close(found["pooled"], expected.pooler_output)


@pytest.mark.parametrize(
    ("net", "config"),
    [
        ("t5_small", {}),
        ("flan_t5_small", FLAN | {"num_layers": 8, "num_heads": 6, "d_ff": 1024}),
        ("whisper_tiny", {}),
        (
            "dinov2_small",
            {"hidden_size": 384, "image_size": 518, "use_mask_token": False},
        ),
        ("clip_vit_b_32", {}),
    ],
)
def test_parameter_counts_are_the_librarys(net, config):
    with torch.device("meta"):
        reference = theirs(net, config)
    assert archdsl.check(net).params == reference.num_parameters()


@pytest.mark.parametrize("net", ["t5_small", "flan_t5_small"])
def test_t5_with_padding_and_beyond_its_last_bucket(net, small_pair):
    model, reference = small_pair(net)
    for batch, *lengths in [(1, 9, 5), (3, 3, 7), (2, 150, 140)]:
        ids, decoder_ids = (torch.randint(50, (batch, n)) for n in lengths)
        mask, decoder_mask = torch.ones_like(ids), torch.ones_like(decoder_ids)
        mask[0, -1] = mask[-1, 0] = decoder_mask[-1, 2:4] = 0
        assert_same_t5(model, reference, ids, mask, decoder_ids, decoder_mask)


def test_whisper(small_pair):
    model, reference = small_pair("whisper_tiny")
    for batch, length in [(1, 448), (3, 5)]:
        audio, ids = torch.randn(batch, 5, 3000), torch.randint(50, (batch, length))
        assert_close(model(audio, ids), reference(audio, decoder_input_ids=ids).logits)


def test_dinov2_at_its_own_image_size_and_others(small_pair):
    model, reference = small_pair("dinov2_small")
    for batch, *size in [(1, 12, 12), (3, 20, 20), (3, 12, 30), (2, 32, 32)]:
        assert_same_dinov2(model, reference, torch.randn(batch, 3, *size))


def test_clip_with_texts_that_end_at_different_places(small_pair):
    model, reference = small_pair("clip_vit_b_32")
    for count, ends, length in [(1, [76], 77), (3, [3, 8, 5], 9), (2, [4, 1, 2], 6)]:
        images = torch.randn(count, 3, 12, 12)
        ids = torch.randint(40, (len(ends), length))
        ids[:, 0] = 45
        ids[torch.arange(length) >= torch.tensor(ends)[:, None]] = 40
        found, expected = model(images, ids), reference(ids, images)
        assert_close(found["image"], expected.image_embeds)
        assert_close(found["text"], expected.text_embeds)
        logits = found["scale"] * found["image"] @ found["text"].T
        assert_close(logits, expected.logits_per_image)


def saved_with(net, folder, changes):
    theirs(net, SMALL[net][1]).save_pretrained(folder)
    path = folder / "config.json"
    config = json.loads(path.read_text())
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("net", "changes", "advice"),
    [
        ("t5_small", {"num_heads": 4}, "set Attention(heads=4)"),
        ("t5_small", {"layer_norm_epsilon": 1e-5}, "set RMSNorm(eps=1e-05)"),
        ("t5_small", {"dense_act_fn": "gelu"}, "put GELU after encoder.0.mlp.wi"),
        ("t5_small", {"relative_attention_max_distance": 64}, "set max_distance=64"),
        ("t5_small", {"scale_decoder_outputs": False}, "set tied=false"),
        ("t5_small", {"model_type": "umt5"}, "model_type is 'umt5'"),
        ("flan_t5_small", {"scale_decoder_outputs": True}, "set tied=true"),
        (
            "flan_t5_small",
            {"dense_act_fn": None, "feed_forward_proj": "gated-silu"},
            "put SiLU after encoder.0.mlp.wi_0",
        ),
        ("whisper_tiny", {"encoder_attention_heads": 4}, "(heads=4) for encoder"),
        ("whisper_tiny", {"decoder_attention_heads": 4}, "(heads=4) for decoder"),
        ("whisper_tiny", {"activation_function": "relu"}, "put ReLU"),
        ("whisper_tiny", {"tie_word_embeddings": False}, "remove tie="),
        ("whisper_tiny", {"scale_embedding": True}, "scale_embedding is true"),
        ("dinov2_small", {"num_attention_heads": 4}, "set Attention(heads=4)"),
        ("dinov2_small", {"layer_norm_eps": 1e-5}, "set LN(eps=1e-05)"),
        ("dinov2_small", {"hidden_act": "relu"}, "put ReLU"),
        ("clip_vit_b_32", {"text_config": {"num_attention_heads": 2}}, "for text_"),
        ("clip_vit_b_32", {"vision_config": {"num_attention_heads": 4}}, "for vision_"),
        ("clip_vit_b_32", {"text_config": {"hidden_act": "gelu"}}, "put GELU"),
        ("clip_vit_b_32", {"vision_config": {"layer_norm_eps": 1e-6}}, "and 5 more"),
        ("clip_vit_b_32", {"text_config": {"eos_token_id": 49}}, "set end=49"),
    ],
)
def test_a_config_that_the_net_does_not_compute_is_refused(
    net, changes, advice, tmp_path
):
    with pytest.raises(archdsl.WeightsError, match=r"config.json \(1\)") as raised:
        small(net, weights=saved_with(net, tmp_path, changes))
    assert advice in str(raised.value)


def test_clips_old_configs_do_not_name_the_end_token(tmp_path):
    net = "clip_vit_b_32"
    saved_with(net, tmp_path, {"text_config": {"eos_token_id": 2}})
    model = small(net, end=49)
    assert archdsl.load_weights(model, tmp_path).config_checked


def published_pair(net, repo, from_hub):
    model = archdsl.load(net, weights=from_hub(repo))
    return model, getattr(transformers, CLASSES[net]).from_pretrained(repo).eval()


@pytest.mark.download
@pytest.mark.parametrize(
    ("net", "repo"),
    [("t5_small", "google-t5/t5-small"), ("flan_t5_small", "google/flan-t5-small")],
)
def test_published_t5(net, repo, from_hub):
    model, reference = published_pair(net, repo, from_hub)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    # The long texts reach past the last bucket, in the encoder and in the decoder.
    source, target = (
        tokenizer(texts, padding=True, return_tensors="pt")
        for texts in (
            ["translate English to German: Good morning.", "Sizes are checked. " * 30],
            ["<pad> Guten Morgen.", "<pad> " + "Alles wird geprüft. " * 30],
        )
    )
    inputs = [
        each[key]
        for each in (source, target)
        for key in ("input_ids", "attention_mask")
    ]
    assert min(each.size(1) for each in inputs) > 128
    assert_same_t5(model, reference, *inputs)


@pytest.mark.download
def test_published_whisper(from_hub):
    repo = "openai/whisper-tiny"
    model, reference = published_pair("whisper_tiny", repo, from_hub)
    processor = transformers.AutoProcessor.from_pretrained(repo)
    chirp = torch.sin(2000 * torch.linspace(0, 3, 48_000) ** 2).numpy()
    audio = processor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    ids = processor.tokenizer("A rising tone.", return_tensors="pt").input_ids
    assert_close(model(audio, ids), reference(audio, decoder_input_ids=ids).logits)


@pytest.mark.download
def test_published_dinov2(from_hub, photograph):
    model, reference = published_pair("dinov2_small", "facebook/dinov2-small", from_hub)
    for images in (photograph, photograph[..., :98, :]):
        assert_same_dinov2(model, reference, images)
