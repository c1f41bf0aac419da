"""Models that need equations import, load their own checkpoints, and agree at another batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, chain_of, conv
from torch import nn

import archdsl
from archdsl.runtime.examples import results


def imported(model, input, *batch):
    """The spec, once it has given the model's outputs on a batch, with weights that it has not seen."""
    text = archdsl.from_module(model, input)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    loaded = archdsl.load(text=text, weights=model.state_dict())
    batch = [torch.randn(each) if isinstance(each, tuple) else each for each in batch]
    found, expected = (results(net(*batch)) for net in (loaded, model.eval()))
    torch.testing.assert_close(found, expected[: len(found)], rtol=1e-4, atol=1e-4)
    assert not (text.warnings or text.faults)
    return text


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:, :2] = x[:, :-1, 2:]
    y[:, 0] = 1
    return y


def changed_in_parts(x):
    x[:, :2] += x[:, -1:]
    x[..., 1:3].zero_()
    return x


ON_TOKENS = {
    "sequence first": lambda x: x.transpose(0, 1).cumsum(0).softmax(0).permute(1, 2, 0),
    "positions in the batch": lambda x: x.reshape(-1, 4).softmax(1).view(x.shape),
    "heads in the batch": lambda x: (
        torch.bmm((h := x.unflatten(2, (2, 2)).permute(2, 0, 1, 3).flatten(0, 1)), h.mT)
        .unflatten(0, (2, -1))
        .transpose(0, 1)
    ),
    "a reshape across axes": lambda x: x.transpose(1, 2).reshape(x.size(0), -1, 4),
    "einsum": lambda x: torch.einsum("btd,bsd->sbt", x, x).transpose(0, 1),
    "vector products": lambda x: (
        (x @ x.mean(1)[..., None]) + (x @ torch.ones(4))[..., None]
    ),
    "variance": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    "a column and a row": lambda x: x[..., 0, None] - x[:, None, :, 1],
    "choices": lambda x: torch.where(x > 0, x, 0.1 * x).masked_fill(x.abs() > 1, 2),
    "maxima": lambda x: torch.maximum(x, x.max(1, keepdim=True).values / 2).clamp(
        -1, 0.5
    ),
    "each sample's own row": lambda x: x[torch.arange(x.size(0)), x[..., 0].argmax(1)],
    "gather": lambda x: x.gather(1, x.topk(2, dim=1).indices),
    "repeats": lambda x: x.repeat(1, 2, 1).repeat_interleave(2, dim=2),
    "stack and unbind": lambda x: torch.stack(x.unbind(2)[::-1], 1).flip(2).roll(1, 2),
    "a triangle": lambda x: (x @ x.mT).tril(-1),
    "padding with ones": lambda x: F.pad(x, (1, 2, 1, 0), value=1),
    "assignment": assigned,
    "a split at places": lambda x: torch.cat(x.tensor_split((1, 3), dim=1)[::-1], 1),
    "writes to slices": changed_in_parts,
    "patches": lambda x: F.unfold(x[:, None], 2, padding=1).transpose(1, 2),
    "sliding windows": lambda x: x.unfold(1, 3, 2).mean(-1),
    "rounding": lambda x: (x * 3).long().float() + x.sign() + x.square().log1p(),
    "a list of constants": lambda x: x * torch.tensor([0.1, 7, -2, 3]),
    "one number for each sample": lambda x: x.norm(dim=(1, 2)),
}


@pytest.mark.parametrize("name", ON_TOKENS)
def test_operations_follow_the_batch_at_any_length(name):
    model = Custom(lambda m, x: ON_TOKENS[name](m.a(x)), a=nn.Linear(3, 4))
    imported(model, "Seq(6, 3)", (4, 9, 3))


def test_frames_in_the_batch_become_each():
    def forward(m, x):
        return m.bn(m.a(x.flatten(0, 1))).mean((2, 3)).view(x.size(0), -1, 4)

    model = Custom(forward, a=conv(), bn=nn.BatchNorm2d(4))
    assert "Each(a: Conv(4, 3, p=1))" in imported(model, [3, 4, 5, 5], (5, 3, 4, 6, 7))


def test_windows_in_the_batch():
    def forward(m, x):
        b, h, w, c = (x := x.permute(0, 2, 3, 1)).shape
        x = x.reshape(b, h // 2, 2, w // 2, 2, c).transpose(2, 3).reshape(-1, 4, c)
        x = (x @ m.a(x).mT).softmax(-1) @ x
        return x.view(b, h // 2, w // 2, 2, 2, c).transpose(2, 3).reshape(b, h, w, c)

    text = imported(Custom(forward, a=nn.Linear(3, 3)), [3, 4, 6], (4, 3, 10, 2))
    assert "attend(" in text


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.drop = nn.Dropout(0.1)
        self.register_buffer("bias", torch.ones(1, 1, 64, 64).tril())

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (
            each.view(b, t, 2, c // 2).transpose(1, 2)
            for each in self.qkv(x).split(c, 2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.bias[:, :, :t, :t] == 0, -math.inf)
        return self.out(
            (self.drop(scores.softmax(-1)) @ v).transpose(1, 2).reshape(b, t, c)
        )


def test_attention_written_by_hand_becomes_the_layer():
    model = Custom(lambda m, x: m.attn(x), attn=OwnAttention())
    text = imported(model, "Seq(16, 32)", (5, 11, 32))
    assert (
        chain_of(text) == "Seq(16, 32) → attn: Attention(2, causal=true, dropout=0.1)"
    )
    assert archdsl.check(text=text).params == 4224


class OwnNorm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.epsilon = function, 1e-6
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.function(x, self.gain, self.epsilon)


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (
            lambda x, g, e: x * (x.pow(2).mean(-1, True) + e).rsqrt() * g,
            "RMSNorm(eps=1e-6)",
        ),
        (
            lambda x, g, e: (1 + g) * x / (x.square().mean(-1, True) + e).sqrt(),
            "offset=1",
        ),
        (
            lambda x, g, e: (
                g * (x - x.mean(-1, True)) / (x.var(-1, False, True) + e).sqrt()
            ),
            "LN(eps=1e-6, bias=false)",
        ),
        # These are not quite the layers, so they stay equations.
        (
            lambda x, g, e: g * (x - x.mean(-1, True)) / (x.std(-1, False, True) + e),
            "var(",
        ),
        (
            lambda x, g, e: (
                g * (x - x.mean(-1, True)) / (x.var(-1, True, True) + e).sqrt()
            ),
            "var(",
        ),
    ],
)
def test_a_norm_written_by_hand_becomes_the_layer_where_that_is_exact(function, layer):
    model = Custom(lambda m, x: m.norm(x), norm=OwnNorm(function))
    assert layer in imported(model, "Seq(5, 4)", (3, 7, 4))


def test_learned_positions():
    def forward(m, ids):
        return m.words(ids) + m.places(torch.arange(ids.size(1)))

    model = Custom(forward, words=nn.Embedding(65, 32), places=nn.Embedding(16, 32))
    text = imported(model, "Ids(16)", torch.randint(65, (5, 9)))
    assert chain_of(text) == "Ids(16) → words: Embed(65, 32) → places: PosEmbed(16)"


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_lstm_from_a_zero_state_and_its_last_states(batch_first):
    def forward(m, x):
        zeros = torch.zeros(4, x.size(0), 5)
        steps, (h, _) = m.lstm(x if batch_first else x.transpose(0, 1), (zeros, zeros))
        return m.fc(torch.cat([h[-2], h[-1]], 1) + steps.mean(int(batch_first)))

    lstm = nn.LSTM(3, 5, 2, batch_first=batch_first, bidirectional=True)
    imported(Custom(forward, lstm=lstm, fc=nn.Linear(10, 2)), "Seq(6, 3)", (4, 9, 3))


def test_a_bare_lstm_is_imported_without_its_states():
    text = imported(nn.LSTM(12, 128, batch_first=True), "Seq(250, 12)", (3, 5, 12))
    assert "Outputs left out" in text
    assert archdsl.check(text=text).macs == 17_920_000


@pytest.mark.parametrize(
    "call",
    [
        lambda a, x, y: a(x, x, x),
        lambda a, x, y: a(x, y, y),
        lambda a, x, y: a(x + 1, x + 1, x),
        lambda a, x, y: a(x, y, y, key_padding_mask=y[..., 0].T > 1),
        lambda a, x, y: a(
            x, x, x, attn_mask=torch.ones(x.size(0), x.size(0)).triu(1).bool()
        ),
    ],
)
def test_attention_with_the_batch_second(call):
    def forward(m, x, y):
        return call(m.a, x.transpose(0, 1), y.transpose(0, 1))[0].transpose(
            0, 1
        ) + y.mean(1, True)

    model = Custom(forward, a=nn.MultiheadAttention(4, 2))
    imported(model, {"a": "Seq(5, 4)", "b": "Seq(7, 4)"}, (3, 6, 4), (3, 8, 4))


def test_a_model_that_takes_time_first():
    model = Custom(lambda m, x: m.fc(m.gru(x)[0]), gru=nn.GRU(3, 4), fc=nn.Linear(4, 2))
    text = archdsl.from_module(model, "Seq(6, 3)", time_first=True)
    loaded, x = (
        archdsl.load(text=text, weights=model.state_dict()),
        torch.randn(4, 9, 3),
    )
    torch.testing.assert_close(loaded(x), model(x.transpose(0, 1)).transpose(0, 1))


def test_pytorchs_own_transformer():
    transformer = nn.Transformer(8, 2, 2, 2, 16, batch_first=True)
    model = Custom(lambda m, a, b: m.net(a, b), net=transformer)
    imported(model, {"a": "Seq(5, 8)", "b": "Seq(7, 8)"}, (3, 6, 8), (3, 4, 8))


def test_one_score_for_each_sample():
    model = Custom(lambda m, x: m.a(x).view(-1, 1).squeeze(1), a=nn.Conv2d(3, 1, 4))
    imported(model, [3, 4, 4], (5, 3, 4, 4))


def test_a_constant_that_cannot_be_written_out_is_never_zero():
    model = Custom(lambda m, x: m.a(x) + m.table, a=nn.Linear(8, 8))
    model.register_buffer("table", torch.randn(5, 8), persistent=False)
    text = imported(model, "Seq(5, 8)", (3, 5, 8))
    assert list(text.constants) == ["table"]
    with pytest.raises(RuntimeError, match="no values"):
        archdsl.load(text="".join(text.splitlines(keepends=True)))(torch.ones(1, 5, 8))


def test_a_test_of_a_mask_is_tried_both_ways():
    def skipping(m, x, mask):
        return m.a(x) if mask.all() else m.a(x) * mask[..., None]

    def differing(m, x, mask):
        return -m.a(x) if mask.all() else m.a(x) * mask[..., None]

    inputs = {"a": "Seq(5, 2)", "mask": "Ids(5)"}
    imported(
        Custom(skipping, a=nn.Linear(2, 2)), inputs, (3, 4, 2), torch.ones(3, 4).long()
    )
    with pytest.raises(archdsl.ImportRefused):
        archdsl.from_module(Custom(differing, a=nn.Linear(2, 2)), inputs)


@pytest.mark.parametrize(
    ("name", "lines"),
    [("vit_base_patch16_224", 25), ("swin_tiny_patch4_window7_224", 60)],
)
def test_timms_transformers_are_short(name, lines):
    import timm

    model = timm.create_model(
        name, **({"embed_dim": 24} if "vit" in name else {"embed_dim": 12})
    )
    assert len(imported(model, (3, 224, 224), (1, 3, 224, 224)).splitlines()) <= lines


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        (
            "qwen3",
            {"num_key_value_heads": 2, "head_dim": 16},
            "qk_norm=true, rope=10000",
        ),
        ("gpt2", {}, "Attention(4, causal=true, dropout=0.1)"),
        (
            "mistral",
            {"num_key_value_heads": 2, "sliding_window": 4096},
            "Within(high=4095)",
        ),
        (
            "gemma2",
            {"num_key_value_heads": 2, "head_dim": 8, "attn_implementation": "eager"},
            "rope(",
        ),
    ],
)
def test_decoders_of_transformers(family, options, words):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, vocab_size=50, **SMALL, **options)
    model = AutoModelForCausalLM.from_config(config)
    assert words in " ".join(
        imported(model, "Ids(6)", torch.randint(50, (4, 11))).split()
    )


def test_a_7b_model_imports_from_the_meta_device():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    text = archdsl.from_module(model, "Ids(16)")
    assert archdsl.check(text=text).params == 6_738_415_616
    assert "not seen to give the model's values" in " ".join(text.warnings)
    assert "have no values" in " ".join(text.warnings)
