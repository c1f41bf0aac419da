"""Masks, causal padding, computed weights, initialisers and Reuse, through import, optimize and ONNX."""

import pytest
import torch
import torch.nn.functional as F
from support.exported import onnx_session
from support.importing import Custom, chain_of, conv
from support.oracle import assert_ruff_clean, checked_model, inputs_for, perturb
from torch import nn

import archdsl
from archdsl.helpers.computed_weights import ComputedLinear
from archdsl.layers.arguments import Init
from archdsl.runtime.exporting import export_onnx
from archdsl.testing import check_layer

MASKS = torch.tensor(
    [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [1] * 5, [0] * 5]
)


@pytest.mark.parametrize(
    "layer",
    [
        "GAP({})",
        "GMP({})",
        "GSP({})",
        "LSTM(4, layers=2, bidirectional=true, dropout=0.5, {})",
        "LSTM(4, layers=2, bidirectional=true, last=true, {})",
        "GRU(4, {})",
        "GRU(4, last=true, {})",
        'RNN(4, bidirectional=true, nonlinearity="relu", {})',
        "RNN(4, layers=2, last=true, {})",
    ],
)
def test_a_mask_gives_what_the_unpadded_sequence_gives(layer):
    head, call = "Inputs(x=Seq(5, 3), m=Ids(5))", layer.format("mask=m")
    check_layer(call, head)
    masked = checked_model(f"{head} → {call}").eval()
    plain = archdsl.load(text=f"Seq(5, 3) → {layer.format('')}").eval()
    plain.load_state_dict(masked.state_dict())
    x = torch.randn(5, 5, 3).masked_fill(MASKS[..., None] == 0, torch.nan)
    y = masked(x.requires_grad_(), MASKS)
    for found, sample, kept in zip(y[:-1], x, MASKS.bool()):
        expected = plain(sample[kept][None])[0]
        torch.testing.assert_close(found[kept] if y.dim() == 3 else found, expected)
    assert not y[-1].any()
    assert y.dim() == 2 or not y[MASKS == 0].any()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_a_mask_on_a_map():
    model = checked_model("Inputs(x=[3, 4, 2], m=[4, 2]) → GAP(mask=m)")
    x, mask = torch.randn(1, 3, 4, 2), torch.tensor([[[1.0, 0]] * 4])
    torch.testing.assert_close(model(x, mask), x[..., 0].mean(2))


def test_dropout_acts_between_masked_layers_in_training():
    text = "Inputs(x=Seq(5, 3), m=Ids(5)) → GRU(4, layers=2, dropout=1, mask=m)"
    model = archdsl.load(text=text).train()
    assert torch.equal(*(model(torch.randn(5, 5, 3), MASKS) for _ in range(2)))
    assert not torch.equal(
        *(model.eval()(torch.randn(5, 5, 3), MASKS) for _ in range(2))
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_causal_padding_is_at_the_start_of_each_axis(stride):
    text = f"[2, 7, 6] → c: Conv(3, [3, 2], s={stride}, d=2, p=causal)"
    model, x = checked_model(text), torch.randn(2, 2, 9, 5)
    state = model.c.state_dict()
    assert list(state) == ["weight", "bias"]
    expected = F.conv2d(F.pad(x, (2, 0, 4, 0)), *state.values(), stride, dilation=2)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    "text",
    [
        "net N(causal = true) = Seq(4, 4) → Attention(2, causal=causal)",
        "[4] → causal: Linear(4) → ones: Tanh → Add(causal, ones)",
        "block GLU(c) = Linear(c)\nblock RNN = Tanh\nnet N = [4] → GLU(4) → RNN",
    ],
)
def test_a_spec_may_use_the_names_of_built_ins_for_its_own(text):
    assert archdsl.check(text=text).outputs[0][-1] == 4


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ([4, 7], "3"),
        ([4, 7], "3, p=causal, d=2"),
        ([4, 7], '2, p=causal, pad_mode="replicate", bias=false'),
        ([4, 7, 6], "3, p=same, g=2"),
        ([4, 7, 6], "[2, 3], s=2, p=same"),
        ([4, 7, 6], '3, s=[2, 1], p=[1, 2], d=[1, 2], g=2, pad_mode="reflect"'),
        ([4, 3, 4, 5], "2, p=1"),
    ],
)
def test_a_computed_weight_stands_in_for_a_convolutions_own(shape, arguments):
    own = archdsl.load(text=f"{shape} → c: Conv(6, {arguments})")
    head = f"Inputs(x={shape}, w={list(own.c.weight.shape)})"
    check_layer(f"Conv(6, {arguments}, weight=w)", head)
    model = checked_model(f"{head} → c: Conv(6, {arguments}, weight=w)")
    assert model.load_state_dict(own.state_dict(), strict=False) == ([], ["c.weight"])
    x, weights = torch.randn(3, *shape), torch.randn(3, *own.c.weight.shape)
    torch.testing.assert_close(model.c(x, own.c.weight), own(x))
    expected = [
        torch.func.functional_call(own, {"c.weight": weight}, sample[None])
        for sample, weight in zip(x, weights)
    ]
    torch.testing.assert_close(
        model(x, weights), torch.cat(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("shape", [(3, 4), (3, 5, 4)])
def test_a_computed_weight_stands_in_for_a_linear_layers_own(shape):
    layer, x, weights = ComputedLinear(4, 2), torch.randn(shape), torch.randn(3, 2, 4)
    expected = [F.linear(*pair, layer.bias) for pair in zip(x, weights)]
    torch.testing.assert_close(layer(x, weights), torch.stack(expected))
    torch.testing.assert_close(layer(x, weights[0])[0], expected[0])


@pytest.mark.parametrize(
    "init",
    [
        *(Init(name) for name in ("kaiming", "xavier", "orthogonal", "zeros", "ones")),
        *(Init(name, 0.1) for name in ("normal", "trunc_normal")),
    ],
    ids=str,
)
def test_an_initialiser_fills_a_layer_and_a_tensor_alike(init):
    layer = archdsl.load(text=f"[200] → f: Linear(100, init={init})").f
    filled = eval(init.fill.format("torch.empty(100, 200)", std=init.std))
    assert not layer.bias.any()
    for weight in (layer.weight, filled):
        if init.name == "orthogonal":
            torch.testing.assert_close(weight @ weight.T, torch.eye(100))
        if init.name == "trunc_normal":
            assert 0.19 < weight.abs().max() <= 0.2001
    torch.testing.assert_close(
        *(torch.std_mean(each) for each in (layer.weight, filled)), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("shape", "axes"), [("[8, 3, 2]", (2, 3)), ("Seq(3, 2, 8)", (1, 2))]
)
def test_channel_dropout_drops_whole_features(shape, axes):
    model = archdsl.load(text=f"{shape} → ChannelDropout(0.5)")
    y = model(torch.ones(32, *archdsl.check(text=f"{shape} → Id").outputs[0]))
    assert set(y.sum(axes).flatten().tolist()) == {0, 12}
    assert y.sum(axes).std(1).any()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[2, 8] → MP(2, p=causal)", "p=causal is for Conv"),
        ("[2, 8] → ConvT(2, 2, p=causal)", "p=causal is for Conv"),
        ('[2, 8] → Conv(2, 2, p=causal, pad_mode="circular")', "the later cells"),
        ("Inputs(x=[2, 8], w=[2, 4, 3]) → Conv(4, 3, weight=w)", "needs 4×2×3"),
        ("Inputs(x=Seq(5, 3), m=Ids(4)) → GAP(mask=m)", "give it the shape 5"),
        ("Inputs(x=Seq(5, 3), m=Ids(4)) → GRU(2, mask=m)", "give it the shape 5"),
        ("Seq(5, 3) → LSTM(2, dropout=0.1)", "put DO(p) after it"),
        ("[4] → LN(init=orthogonal)", "needs a matrix"),
        ("[2, 8] → Pad([2, 0])", "Pad([[2, 0]])"),
        ("[2, 8, 8] → Pad([0, 1, 2, 3])", "Pad([[2, 3], [0, 1]])"),
        ("[2, 8, 8] → Dropout2d(0.1)", "ChannelDropout"),
    ],
)
def test_a_refusal_says_what_to_write(text, said):
    (error,) = archdsl.check(text=text).errors
    assert said in f"{error.message} {error.help}"


@pytest.mark.parametrize(
    "layers",
    [
        "Embed(9, 4) → GAP",
        "Embed(9, 4) → PosEmbed(6) → Res(Attention(2))^2 → LSTM(4, last=true)",
        "Encode",
    ],
)
def test_reuse_works_at_another_length(layers):
    blocks = "block Encode = Embed(9, 4) → Linear(4) → GMP\n"
    net = f"Inputs(q=Ids(3), d=Ids(6)) → Mul(q → t: ({layers}), d → Reuse(t))"
    checked_model(f"{blocks}net N = {net}")


@pytest.mark.parametrize(
    ("first", "second", "layers"),
    [
        ("Ids(3)", "Ids(6)", "Embed(9, 4) → PosEmbed → GAP"),
        ("Ids(3)", "Ids(6)", "Embed(9, 4) → Flatten → Linear(2)"),
        (
            "Ids(3)",
            "Ids(6)",
            "Embed(9, 4) → Transpose → BN(affine=false) → Transpose → GAP",
        ),
        ("[2, 4]", "[2, 8]", "Flatten → Half → Reshape([1, _]) → GAP"),
        # As many weights, in other shapes.
        (
            "[1, 2, 4]",
            "[1, 4, 2]",
            "Add(AP([2, 1], [9, 1]) → FC(1), AP([1, 2], [1, 9]) → FC(1))",
        ),
    ],
)
def test_reuse_is_refused_where_the_layers_would_differ(first, second, layers):
    blocks = "block Half = Slice(0, cin // 2)\n"
    net = f"Inputs(q={first}, d={second}) → Mul(q → t: ({layers}), d → Reuse(t))"
    report = archdsl.check(text=f"{blocks}net N = {net}")
    assert [error.code for error in report.errors] == ["sharing"]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (nn.Dropout2d(0.2), "ChannelDropout(0.2)"),
        (nn.Dropout2d(0.2, inplace=True), "ChannelDropout(0.2)"),
        (nn.AlphaDropout(0.2), "AlphaDropout(0.2)"),
        (nn.SELU(), "SELU"),
        (nn.CELU(2.0), "CELU(2"),
        (nn.Softplus(2), "Softplus(2"),
        (nn.Softsign(), "Softsign"),
        (nn.LogSigmoid(), "LogSigmoid"),
        (nn.Hardtanh(-0.1, 0.2), "Hardtanh(-0.1, "),
        (lambda x: x.clamp(-0.1, max=0.2), "Hardtanh(-0.1, "),
        (nn.PReLU(4), "PReLU(per_feature=true)"),
        (nn.GLU(1), "GLU"),
        (F.normalize, "L2Norm"),
        (nn.PixelUnshuffle(2), "PixelUnshuffle(2)"),
        (nn.Unfold(3, stride=2, padding=1), "Unfold(3, s=2, p=1)"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_import_and_optimize_read_a_layer(layer, text):
    model = Custom(lambda m, x: m.b(m.a(x)), a=conv(), b=layer)
    assert text in chain_of(archdsl.from_module(model, input=(4, 8, 8)))
    x = torch.randn(2, 4, 8, 8)
    fast = archdsl.optimize(model.eval(), batch=2, input=(4, 8, 8))
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rnn", "text"),
    [
        (
            nn.LSTM(3, 4, 2, dropout=0.3, batch_first=True),
            "LSTM(4, layers=2, dropout=0.3)",
        ),
        (
            nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
            'RNN(4, nonlinearity="relu")',
        ),
    ],
)
def test_import_reads_a_recurrent_layer(rnn, text):
    model = Custom(lambda m, x: m.a(x)[0], a=rnn)
    assert text in archdsl.from_module(model, input="Seq(5, 3)")


NETS = [
    (
        "[16, 6, 6] → Conv(16, 3, p=causal) → BN → SELU → Res(Conv(16, 3, p=causal)) → Hardtanh(0, 0.2) "
        "→ ChannelDropout → Conv(4, 1) → PReLU(per_feature=true) → PixelUnshuffle(2) → GLU "
        "→ L2Norm → Unfold(2)"
    ),
    (
        "Inputs(x=[16, 6, 6], w=[16, 16, 3, 3]) → Res(Conv(16, 3, p=1, weight=w) → BN) → ReLU "
        "→ Res(Conv(16, 3, p=same, weight=w)) → Softsign"
    ),
    (
        "Inputs(x=Seq(6, 8), m=[6], b=[2, 6, 6]) → ReLU → RMSNorm(offset=1) "
        '→ Attention(2, head_dim=6, kv_heads=1, qk_norm=true, rope=50, window=3, causal=true, bias="qv") '
        "→ Attention(2, softcap=1, mask=m, score_bias=b, rope=50, rope_interleaved=true, rope_features=2) "
        "→ Linear(4) → Softplus → Concat(GAP(mask=m), GMP(mask=m), GSP(mask=m))"
    ),
    "Inputs(x=Seq(6, 3), m=[6]) → LSTM(4, layers=2, bidirectional=true, mask=m) → GRU(3, last=true, mask=m)",
    "Seq(6, 3) → RNN(4, bidirectional=true) → LogSigmoid → CELU(2) → AlphaDropout",
]


def prepared(text):
    """A model, and inputs of which half the values are 0, so that a mask matters."""
    torch.manual_seed(0)
    inputs = inputs_for(archdsl.check(text=text), batch=3)
    return perturb(archdsl.load(text=text)).eval(), [
        torch.randn_like(x).relu() for x in inputs
    ]


@pytest.mark.parametrize("text", NETS, ids=range(len(NETS)))
def test_optimize_keeps_the_results(text):
    model, inputs = prepared(text)
    assert_ruff_clean(archdsl.emit(text=text))
    expected = model(*inputs)
    fast = archdsl.optimize(model, batch=3)
    torch.testing.assert_close(fast(*inputs), expected, atol=1e-4, rtol=1e-4)
    found = archdsl.optimize(model, batch=3, training=True).eval()(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if parameters := list(model.parameters()):
        gradients = (
            torch.autograd.grad(y.sum(), parameters) for y in (found, expected)
        )
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("text", NETS, ids=range(len(NETS)))
def test_onnx_keeps_the_results(text, tmp_path):
    model, inputs = prepared(text)
    export_onnx(model, archdsl.check(text=text).flat, tmp_path / "net.onnx")
    session = onnx_session(tmp_path / "net.onnx")
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs)}
    found = torch.from_numpy(session.run(None, feed)[0])
    torch.testing.assert_close(found, model(*inputs), atol=1e-4, rtol=1e-4)
