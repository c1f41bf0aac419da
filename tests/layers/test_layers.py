"""Every registered layer against PyTorch, on random arguments and inputs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import checked_model
from support.paths import ROOT
from support.refusals import assert_pytorch_refuses_too
from torch import nn

import archdsl
from archdsl.layers import reference, registry
from archdsl.testing import check_layer

BUILT_IN = [
    layer.__name__ for family in registry.FAMILIES.values() for layer in family.LAYERS
]


class Draw:
    def __init__(self, random):
        self.pick = lambda *options: random.choice(options)
        self.number = random.randint
        self.rank = self.pick(1, 2, 2, 3)

    def axes(self, low, high):
        return self.pick(
            self.number(low, high), [self.number(low, high) for _ in range(self.rank)]
        )

    def flag(self):
        return self.pick("true", "false")

    def width(self):
        return self.pick(1, 2, 3, 4, 4, 8, 8, 12)

    def padding(self):
        return self.pick(0, self.axes(0, 3), "same", "half", "valid", "causal")

    def mode(self):
        return self.pick('"zeros"', '"zeros"', '"reflect"', '"replicate"', '"circular"')

    def init(self):
        return self.pick(
            "none",
            "kaiming",
            "xavier",
            "zeros",
            "normal(0.1)",
            "orthogonal",
            "ones",
            "trunc_normal(0.1)",
        )

    def map(self):
        return str([self.width(), *(self.number(1, 9) for _ in range(self.rank))])

    def tokens(self):
        return f"Seq({self.number(1, 6)}, {self.width()})"

    def anything(self):
        return self.pick(
            self.map(),
            self.map(),
            self.tokens(),
            f"Seq(2, 3, {self.width()})",
            f"[{self.width()}]",
        )

    def window(self):
        return f"{self.axes(1, 4)}, s={self.axes(1, 3)}, p={self.padding()}"

    def convolution(self):
        options = f"d={self.axes(1, 2)}, g={self.pick(1, 1, 2, 4)}, bias={self.flag()}, init={self.init()}"
        return f"{self.width()}, {self.window()}, {options}"

    def branch(self):
        return self.pick(
            "Id", "Tanh", "Tanh", "GAP", "Slice(0, 1)", "Slice(1)", "MP(2)"
        )


def on(kind, arguments=lambda draw: ""):
    return lambda draw: (getattr(draw, kind)(), arguments(draw))


def like_or(draw, size):
    return draw.pick(
        (draw.map(), size),
        (f"{draw.map()} → a: Id → {draw.pick('MP(2)', 'Pad(2)')}", "like=a"),
    )


def attention(draw):
    length, width = draw.number(1, 5), draw.width()
    options = f"{draw.pick(1, 2, 3, 4)}, kv_heads={draw.pick('none', 1, 2)}, qk_norm={draw.flag()}"
    options += f", head_dim={draw.pick('none', 2, 3)}, softcap={draw.pick('none', 5)}"
    options += f", bias={draw.pick('true', 'false', repr('qv'))}"
    return draw.pick(
        (
            f"Seq({length}, {width})",
            f"{options}, causal={draw.flag()}, rope={draw.pick('none', 100)}",
        ),
        (f"Seq({length}, {width})", f"{options}, window=2, causal={draw.flag()}"),
        (
            f"Inputs(x=Seq({length}, {width}), b=[{length}, {draw.pick(1, length)}])",
            f"{options}, score_bias=b, mask=b",
        ),
        (f"Seq(2, {length}, {width})", options),
        (
            f"Inputs(x=Seq({length}, {width}), m=Ids({length}))",
            f"{options}, mask=m, causal={draw.flag()}",
        ),
        (
            f"Inputs(x=Seq(2, {width}), c=Seq({length}, 5), m=[{draw.pick(length, 7)}])",
            f"{options}, context=c, mask=m",
        ),
    )


def recurrent(draw):
    return (
        f"{draw.width()}, layers={draw.number(1, 3)}, bidirectional={draw.flag()}, last={draw.flag()}, "
        f"dropout={draw.pick(0, 0, 0.2)}"
    )


def running(draw):
    return f"affine={draw.flag()}, track_running_stats={draw.flag()}"


def branches(draw):
    return f"{draw.branch()}, {draw.branch()}"


CALLS = {
    "Conv": on("map", lambda draw: f"{draw.convolution()}, pad_mode={draw.mode()}"),
    "ConvT": on(
        "map", lambda draw: f"{draw.convolution()}, op={draw.pick(0, draw.axes(0, 2))}"
    ),
    "Linear": on(
        "anything",
        lambda draw: f"{draw.width()}, bias={draw.flag()}, init={draw.init()}",
    ),
    "Scale": on("anything", lambda draw: "0.1"),
    "Affine": on(
        "anything",
        lambda draw: draw.pick("2", "-2, 0.5", "[1, 2, 3, 4], 1", "2, [1, 2]"),
    ),
    "MP": on("map", lambda draw: f"{draw.window()}, ceil={draw.flag()}"),
    "AP": on(
        "map",
        lambda draw: (
            f"{draw.window()}, ceil={draw.flag()}, count_include_pad={draw.flag()}"
        ),
    ),
    **dict.fromkeys(
        ["AdaptiveAP", "AdaptiveMP"], on("map", lambda draw: draw.axes(1, 7))
    ),
    "LRN": on("map", lambda draw: draw.number(1, 6)),
    **dict.fromkeys(["BN", "InstanceNorm"], on("anything", running)),
    "LN": on("anything", lambda draw: f"affine={draw.flag()}, bias={draw.flag()}"),
    "RMSNorm": on(
        "anything", lambda draw: draw.pick(f"affine={draw.flag()}", "offset=1")
    ),
    "GN": on("anything", lambda draw: f"{draw.number(1, 4)}, affine={draw.flag()}"),
    **dict.fromkeys(
        [
            "DO",
            "DropPath",
            "ChannelDropout",
            "AlphaDropout",
            "LeakyReLU",
            "ELU",
            "CELU",
            "Softplus",
        ],
        on("anything", lambda draw: "0.3"),
    ),
    "Reshape": on(
        "anything",
        lambda draw: draw.pick("[_]", "[2, _]", "2×2×_", "Seq(_, 4)", "[2, 4]"),
    ),
    "Slice": on(
        "anything", lambda draw: f"{draw.number(-3, 3)}, {draw.pick('none', -1, 3, 4)}"
    ),
    "Shuffle": on("anything", lambda draw: draw.number(1, 4)),
    "PixelShuffle": lambda draw: (f"[{draw.width()}, 2, 3]", draw.number(1, 3)),
    "PixelUnshuffle": lambda draw: (f"[2, {draw.width()}, 6]", draw.number(1, 3)),
    "Unfold": lambda draw: (
        f"[2, {draw.width()}, 6]",
        f"{draw.pick(1, 3, [2, 3])}, s={draw.number(1, 2)}, p={draw.number(0, 2)}, d={draw.number(1, 2)}",
    ),
    "PReLU": on("anything", lambda draw: f"per_feature={draw.flag()}"),
    "Hardtanh": on("anything", lambda draw: f"{draw.number(-2, 2)}, 1.5"),
    "GLU": on("anything"),
    "Rearrange": on("tokens", lambda draw: '"... t d → ... (d t)"'),
    "Transpose": on("tokens"),
    "Up": lambda draw: like_or(
        draw,
        f"{draw.pick(2, 1.5, 0.4, draw.axes(1, 3), f'size={draw.axes(1, 9)}')}, "
        f"mode={draw.pick('nearest', 'linear', 'bicubic')!r}",
    ),
    "Crop": lambda draw: like_or(
        draw, draw.pick(draw.axes(1, 4), f"margin={draw.axes(0, 2)}")
    ),
    "Within": on("map", lambda draw: f"{draw.axes(1, 4)}, {draw.axes(6, 12)}"),
    "Pad": on(
        "map",
        lambda draw: (
            f"{draw.pick(draw.axes(0, 3), [[0, 2]] * draw.rank)}, mode={draw.mode()}"
        ),
    ),
    "Embed": lambda draw: (
        draw.pick("Ids(5)", "Ids(2, 3)", "[5]"),
        f"{draw.number(1, 9)}, {draw.width()}, padding_idx={draw.pick('none', 0, 4)}",
    ),
    "PosEmbed": lambda draw: (
        draw.pick(draw.tokens(), "[3, 2, 2] → Tokens"),
        draw.pick("", 4, 5),
    ),
    "Sinusoid": lambda draw: draw.pick(
        (draw.tokens(), ""), ("[1]", f'{2 * draw.width()}, of="value"')
    ),
    "ClassToken": on("tokens"),
    "Select": on("tokens", lambda draw: draw.number(-4, 4)),
    "Attention": attention,
    **dict.fromkeys(["LSTM", "GRU", "RNN"], on("tokens", recurrent)),
    **dict.fromkeys(
        ["Add", "Sub"],
        on("anything", lambda draw: f"{branches(draw)}, broadcast={draw.flag()}"),
    ),
    "Mul": on("anything", branches),
    "Concat": on(
        "anything",
        lambda draw: (
            f"{branches(draw)}, axis={draw.pick('features', 'features', 'width', 'length')!r}"
        ),
    ),
    "Res": on("anything", lambda draw: f"{draw.branch()}, when={draw.flag()}"),
}


# MACs are counted here on the meta device, where MoE cannot route. test_equations.py has it.
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "MoE"])
def test_shapes_weights_macs_and_refusals_are_pytorchs(name):
    accepted = []

    @settings(
        max_examples=150
        if name in ("Conv", "ConvT", "MP", "AP")
        else 40
        if name in CALLS
        else 8
    )
    @given(st.randoms(use_true_random=True))
    def agree(random):
        shape, arguments = CALLS.get(name, on("anything"))(Draw(random))
        report = archdsl.check(text=f"{shape} → {name}({arguments})")
        if report.ok:
            check_layer(f"{name}({arguments})", shape)
            accepted.append(shape)
        else:
            assert_pytorch_refuses_too(report)

    agree()
    assert accepted


@pytest.mark.parametrize("size", [7, 8, 10])
def test_same_padding_is_tensorflows_at_any_input_size(size):
    model = archdsl.load(text="[1, 9] → Conv(1, 4, s=3, p=same, bias=false)")
    x = torch.randn(1, 1, size)
    total = (-(-size // 3) - 1) * 3 + 4 - size
    expected = F.conv1d(
        F.pad(x, (total // 2, total - total // 2)), model.conv1.weight, stride=3
    )
    torch.testing.assert_close(model(x), expected)


def test_same_transposed_convolution_is_the_gradient_of_the_same_convolution():
    down = archdsl.load(text="[1, 12] → Conv(1, 5, s=2, p=same, bias=false)")
    up = archdsl.load(
        text="[1, 6] → ConvT(1, 5, s=2, p=same, bias=false)",
        weights={"deconv1.weight": down.conv1.weight},
    )
    x, y = torch.zeros(1, 1, 12, requires_grad=True), torch.randn(1, 1, 6)
    torch.testing.assert_close(up(y), torch.autograd.grad(down(x), x, y)[0])


def test_same_pools_ignore_their_padding():
    x = -torch.arange(1.0, 6).view(1, 1, 5)
    assert archdsl.load(text="[1, 5] → MP(2, p=same)")(x).flatten().tolist() == [
        -1,
        -3,
        -5,
    ]
    assert archdsl.load(text="[1, 5] → AP(2, p=same)")(x).flatten().tolist() == [
        -1.5,
        -3.5,
        -5,
    ]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("Up(size=[3, 9])", lambda x: F.interpolate(x, (3, 9))),
        ("Crop(margin=[0, 2])", lambda x: x[..., 2:-2]),
        (
            "AP(3, 2, p=1, count_include_pad=false)",
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        ),
    ],
)
def test_an_argument_keeps_its_meaning_at_another_size(layer, expected):
    x = torch.randn(2, 1, 8, 11)
    torch.testing.assert_close(archdsl.load(text=f"1×7×7 → {layer}")(x), expected(x))


def test_masked_causal_attention_is_pytorchs():
    model = archdsl.load(
        text="Inputs(x=Seq(5, 8), m=Ids(5)) → a: Attention(2, causal=true, mask=m)"
    )
    theirs = nn.MultiheadAttention(8, 2, batch_first=True)
    parts = [model.a.q_proj, model.a.k_proj, model.a.v_proj]
    theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
    theirs.in_proj_bias.data = torch.cat([part.bias for part in parts])
    theirs.out_proj.load_state_dict(model.a.o_proj.state_dict())
    x, mask = torch.randn(2, 5, 8), torch.tensor([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    torch.testing.assert_close(
        model(x, mask), theirs(x, x, x, key_padding_mask=mask == 0, attn_mask=future)[0]
    )


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_last_is_each_directions_final_state(layer):
    text = f"Seq(5, 3) → {layer}(4, layers=2, bidirectional=true, last={{}})"
    every = archdsl.load(text=text.format("false"))
    last = archdsl.load(text=text.format("true"), weights=every.state_dict())
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(
        last(x), torch.cat([every(x)[:, -1, :4], every(x)[:, 0, 4:]], 1)
    )


@pytest.mark.parametrize(
    "layer",
    [
        "BN",
        "LN",
        "RMSNorm",
        "GN(2)",
        "InstanceNorm",
        "Softmax",
        "GLU",
        "L2Norm",
        "RMSNorm(offset=1)",
        "Slice(1, 3)",
        "Shuffle(2)",
        "Affine([1, 2, 3, 4])",
    ],
)
def test_features_first_and_last_give_the_same_values(layer):
    x = torch.randn(2, 4, 3, 5)
    last = archdsl.load(text=f"[4, 3, 5] → ChannelsLast → {layer} → ChannelsFirst")
    torch.testing.assert_close(last(x), archdsl.load(text=f"[4, 3, 5] → {layer}")(x))


def test_sinusoids_are_the_transformers():
    encoded = archdsl.load(text="Seq(3, 4) → Sinusoid")(torch.zeros(1, 3, 4))[0, 2]
    angles = torch.tensor([2, 2 / 100])
    torch.testing.assert_close(
        encoded, torch.stack([angles.sin(), angles.cos()], 1).flatten()
    )
    step = archdsl.load(text='[1] → Sinusoid(4, of="value")')(torch.tensor([[2.0]]))
    torch.testing.assert_close(step[0], torch.cat([angles.sin(), angles.cos()]))


def test_drop_path_drops_whole_samples_in_training_only():
    model, x = archdsl.load(text="[3, 2] → DropPath(0.5)"), torch.ones(64, 3, 2)
    assert set(model(x).sum((1, 2)).tolist()) == {0, 12}
    assert torch.equal(model.eval()(x), x)


def test_positions_allow_shorter_text_but_no_other_grid():
    assert checked_model("Ids(8) → Embed(5, 4) → PosEmbed")(
        torch.zeros(1, 3, dtype=torch.long)
    ).shape == (1, 3, 4)
    with pytest.raises(AssertionError, match="built for 16 tokens"):
        checked_model("[3, 4, 4] → Tokens → PosEmbed")(torch.zeros(1, 3, 2, 2))


def test_the_reference_page_is_that_of_the_registry():
    assert ROOT.joinpath("docs/layers.md").read_text("utf-8") == reference.manual_page()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("k", [3, 4])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_same_padding_is_the_same_when_the_kernel_is_a_parameter(k, mode):
    layer = '[2, 9] → Conv(2, {}, p=same, pad_mode="{}")'
    fixed = archdsl.load(text=layer.format(k, mode))
    varying = archdsl.load(
        text=f"net N(k = {k}) = {layer.format('k', mode)}", weights=fixed
    )
    x = torch.randn(1, 2, 9)
    assert type(varying.conv1) is nn.Conv1d
    torch.testing.assert_close(varying(x), fixed(x))


def test_gsp_sums_over_positions():
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(archdsl.load(text="Seq(5, 3) → GSP")(x), x.sum(1))
