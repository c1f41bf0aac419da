"""Equations against plain PyTorch, which is given one sample at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.specs import error, report, said

import archdsl


class Weights(dict):
    def linear(self, name, x):
        return F.linear(x, self[f"{name}.weight"], self.get(f"{name}.bias"))

    def conv(self, name, x, **options):
        weight = self[f"{name}.weight"]
        convolve = getattr(F, f"conv{weight.dim() - 2}d")
        return convolve(x, weight, self.get(f"{name}.bias"), **options)


def perturbed(text, **overrides):
    model = archdsl.load(text=text, **overrides).double()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    return model, Weights(model.state_dict())


def assert_agrees(text, reference, *inputs, **overrides):
    """Each input is a shape without the batch axis, or a whole batch of three."""
    model, w = perturbed(text, **overrides)
    batch = [
        each if torch.is_tensor(each) else torch.randn(3, *each, dtype=torch.float64)
        for each in inputs
    ]
    samples = [reference(w, *sample) for sample in zip(*batch)]
    torch.testing.assert_close(
        model(*batch), torch.utils.data.default_collate(samples), rtol=1e-5, atol=1e-6
    )
    counted = sum(each.numel() for each in model.parameters())
    assert counted == report(text, **overrides).params
    return model


def heads_of(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(0, 1)


ATTENTION = """
block Attend(heads) =
  (softmax(q @ k.T / sqrt(cin // heads)) @ v) → Rearrange("h t d → t (h d)") → out: Linear(cin)
  where (q, k, v) = split(x → qkv: Linear(3 * cin) → Rearrange("t (n d) → n t d", n=3 * heads), 3, axis=0)
net Net(heads = 2) = Seq(6, 16) → attn: Attend(heads)
"""


@pytest.mark.parametrize(("length", "heads"), [(6, 2), (3, 2), (9, 4)])
def test_attention_from_scratch(length, heads):
    def reference(w, x):
        q, k, v = (heads_of(t, heads) for t in w.linear("attn.qkv", x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v)
        return w.linear("attn.out", mixed.transpose(0, 1).flatten(1))

    assert_agrees(ATTENTION, reference, (length, 16), heads=heads)
    assert (report(ATTENTION).params, report(ATTENTION).macs) == (1088, 7296)


def test_channel_and_spatial_gates():
    text = """
    block CBAM(r) = y * sigmoid(summary → spatial: Conv(1, 7, p=3, bias=false))
      where y = x * sigmoid((x → GAP → mlp: (FC(cin // r) → Linear(cin))) + (x → GMP → Reuse(mlp))),
            summary = concat(mean(y, axis=0, keep=true), max(y, axis=0, keep=true))
    net Net = [16, 16, 16] → CBAM(4)
    """

    def reference(w, x):
        pooled = torch.stack([x.mean((1, 2)), x.amax((1, 2))])
        gate = w.linear("mlp.2", w.linear("mlp.0", pooled).relu()).sum(0).sigmoid()
        y = x * gate.view(-1, 1, 1)
        summary = torch.stack([y.mean(0), y.amax(0)])
        return y * w.conv("spatial", summary, padding=3).sigmoid()

    assert_agrees(text, reference, (16, 16, 16))
    assert report(text).params == 246


@pytest.mark.parametrize("normalise", [True, False])
def test_mixture_of_experts(normalise):
    text = """
    block Expert(hidden) = up: Linear(hidden) → GELU → down: Linear(cin)
    net Net(normalise = true) =
      Seq(5, 8) → moe: MoE(Expert(16), experts=4, top_k=2, normalise=normalise)
    """

    def expert(w, number, token):
        name = f"moe.experts.{number}"
        return w.linear(f"{name}.down", F.gelu(w.linear(f"{name}.up", token)))

    def mixed(w, token):
        shares, best = w.linear("moe.gate", token).softmax(0).topk(2)
        total = sum(s * expert(w, n, token) for s, n in zip(shares, best.tolist()))
        return total / (shares.sum() if normalise else 1)

    def reference(w, x):
        return torch.stack([mixed(w, token) for token in x])

    assert_agrees(text, reference, (5, 8), normalise=normalise)
    found = report(text)
    assert (found.params, found.active_params, found.macs) == (1152, 592, 2720)


def test_a_tensor_passed_to_a_block():
    text = """
    block Hop(edges, c) = edges @ (x → Linear(c, bias=false))
    net Net = Inputs(nodes=Seq(5, 8), edges=Seq(5, 5)) → Hop(edges, 4) → ReLU → Hop(edges, 3)
    """

    def reference(w, nodes, edges):
        hidden = (edges @ w.linear("hop1.fc1", nodes)).relu()
        return edges @ w.linear("hop2.fc1", hidden)

    assert_agrees(text, reference, (7, 8), (7, 7))
    assert (report(text).params, report(text).macs) == (44, 395)


def test_an_output_that_needs_no_input_is_repeated():
    text = "[4] → Outputs(mean=mu: Linear(2), std=exp(log_std)) where log_std = Param([2], -0.5)"
    assert_agrees(
        text, lambda w, x: {"mean": w.linear("mu", x), "std": w["log_std"].exp()}, (4,)
    )
    assert archdsl.load(text=text).log_std.tolist() == [-0.5, -0.5]


def test_masked_mean():
    text = """
    Inputs(ids=Ids(6), mask=Ids(6)) → words: Embed(10, 8) → (pooled / norm(pooled, axis=0) * exp(heat))
    where pooled = sum(words * mask[:, none], axis=0) / sum(mask, axis=0), heat = Param([], 1)
    """

    def reference(w, ids, mask):
        pooled = w["words.weight"][ids[mask == 1]].mean(0)
        return pooled / pooled.norm() * w["heat"].exp()

    mask = torch.ones(3, 6, dtype=torch.long).tril(2)
    assert_agrees(text, reference, torch.randint(10, (3, 6)), mask)
    assert report(text).params == 81


@pytest.mark.parametrize("depth", [1, 3, 12])
def test_rounds_of_a_repeat(depth):
    text = """
    block Unit(d) = x + (x → conv: Conv(cin, 2, d=d, p=causal) → skip: Tanh)
    net Net(depth = 3) =
      [4, 12] → stack: [Unit(2^(i % 3)) for i in range(depth)] → sum([u.skip for u in rounds(stack)])
    """

    def reference(w, x):
        skips = []
        for i in range(depth):
            d = 2 ** (i % 3)
            skips.append(w.conv(f"stack.{i}.conv", F.pad(x, (d, 0)), dilation=d).tanh())
            x = x + skips[-1]
        return sum(skips)

    assert_agrees(text, reference, (4, 12), depth=depth)
    assert report(text).params == 108


WINDOWS = """
block Windows(heads, w, s) = roll(mixed → proj: Linear(cin), [s, s], axis=[0, 1])
  where (rows, cols) = x.shape[:2],
        (q, k, v) = split(roll(x, [-s, -s], axis=[0, 1]) → qkv: Linear(3 * cin)
                          → Rearrange("(a i) (b j) (n d) → (a b) n (i j) d", i=w, j=w, n=3 * heads),
                          3, axis=1),
        i = arange(w * w) // w, j = arange(w * w) % w,
        table = Param([(2 * w - 1)^2, heads], normal(0.02)),
        bias = table[(i[:, none] - i[none, :] + w - 1) * (2 * w - 1) + j[:, none] - j[none, :] + w - 1]
               → Rearrange("p q h → h p q"),
        part = (2 * (arange(rows) >= rows - s)[:, none] + (arange(cols) >= cols - s)[none, :])
               → Rearrange("(a i) (b j) → (a b) 1 (i j)", i=w, j=w),
        mixed = attend(q, k, v, bias=bias, mask=part[..., :, none] == part[..., none, :])
                → Rearrange("(a b) h (i j) d → (a i) (b j) (h d)", a=rows // w, i=w)
net Net = [8, 8, 12] → ChannelsLast → attn: Windows(2, 4, 2)
"""


@pytest.mark.parametrize("size", [(8, 12), (16, 8)])
def test_shifted_windows_take_any_size(size):
    from torchvision.models.swin_transformer import ShiftedWindowAttention

    def reference(w, x):
        layer = ShiftedWindowAttention(8, [4, 4], [2, 2], 2).double()
        layer.relative_position_bias_table.data = w["attn.table"]
        for name, parameter in list(layer.named_parameters())[1:]:
            parameter.data = w[f"attn.{name}"]
        return layer(x.permute(1, 2, 0)[None])[0]

    assert_agrees(WINDOWS, reference, (8, *size))
    assert report(WINDOWS).params == 386


def standardised(weight):
    variance, mean = torch.var_mean(weight, (1, 2, 3), keepdim=True, correction=0)
    return (weight - mean) / (variance + 1e-6).sqrt()


AGREEING = {
    "global response norm": (
        """block GRN = gamma * x * g / (mean(g, axis=-1, keep=true) + 1e-6) + beta + x
             where g = norm(x, axis=[0, 1], keep=true), gamma = Param([cin], 0), beta = Param([cin], 0)
           net N = [3, 3, 3] → ChannelsLast → GRN""",
        (3, 3, 3),
        lambda w, x: (
            w["grn1.gamma"]
            * (t := x.permute(1, 2, 0))
            * (g := t.norm(dim=(0, 1)))
            / (g.mean() + 1e-6)
            + w["grn1.beta"]
            + t
        ),
    ),
    "a vector lines up with channels": (
        "[3, 3, 3] → (x * gain) where gain = Param([3], 1)",
        (3, 3, 3),
        lambda w, x: x * w["gain"][:, None, None],
    ),
    "x is the input, not the current tensor": (
        "[4] → h: Linear(4) → (h * x)",
        (4,),
        lambda w, x: w.linear("h", x) * x,
    ),
    "a where tensor is computed once": (
        "[4] → (h * h) where h = x → Linear(4)",
        (4,),
        lambda w, x: w.linear("fc1", x) ** 2,
    ),
    "a template has new weights at each use": (
        "[4] → ((x → h) * (x → h)) where h = Linear(4)",
        (4,),
        lambda w, x: w.linear("fc1", x) * w.linear("fc2", x),
    ),
    "each": (
        "[2, 3, 5, 5] → Each(frame: Conv(4, 3) → GAP) → Linear(2)",
        (3, 3, 5, 5),
        lambda w, x: w.linear("fc1", w.conv("frame", x).mean((2, 3))),
    ),
    "each in each": (
        "[2, 3, 4, 5] → Each(Each(Conv(2, 3)))",
        (3, 3, 4, 5),
        lambda w, x: w.conv("conv1", x.flatten(0, 1)).unflatten(0, (3, 3)),
    ),
    "each with a tensor from outside": (
        "Seq(3, 4) → Each(Mul(Linear(4), gain)) where gain = Param([4], 1)",
        (3, 4),
        lambda w, x: w.linear("fc1", x) * w["gain"],
    ),
    "einsum": (
        'Seq(3, 4) → einsum("t d, d e, s e → t s", x, table, x) where table = Param([4, 4], 1)',
        (3, 4),
        lambda w, x: x @ w["table"] @ x.T,
    ),
    "gather the best": (
        "Seq(5, 3) → gather(x, best, axis=0) where (_, best) = topk(sin(x), 2, axis=0)",
        (5, 3),
        lambda w, x: x.gather(0, x.sin().topk(2, 0).indices),
    ),
    "rows chosen by the input": (
        "Seq(5, 3) → x[argmax(x, axis=0)]",
        (5, 3),
        lambda w, x: x[x.argmax(0)],
    ),
    "standardised weights": (
        """[3, 6, 6] → Conv(4, 3, weight=(w - mean(w, axis=[1, 2, 3], keep=true))
                                        / sqrt(var(w, axis=[1, 2, 3], keep=true) + 1e-6))
           where w = Param([4, 3, 3, 3], normal(1))""",
        (3, 6, 6),
        lambda w, x: F.conv2d(x, standardised(w["w"]), w["conv1.bias"]),
    ),
    "a weight made from the sample": (
        "Seq(3, 4) → Linear(3, bias=false, weight=x * 2)",
        (3, 4),
        lambda w, x: x @ (2 * x).T,
    ),
    "a size passed to a block": (
        """block Mean(n) = sum(x, axis=0) / n
           net N = Seq(4, 3) → Mean(x.shape[0])""",
        (7, 3),
        lambda w, x: x.mean(0),
    ),
    "a function of tensors": (
        """let unit(t) = t / norm(t, axis=-1, keep=true)
           net N = Seq(3, 4) → (unit(x) @ unit(x → Linear(4)).T)""",
        (3, 4),
        lambda w, x: F.normalize(x) @ F.normalize(w.linear("fc1", x)).T,
    ),
    "a legend reaches where tensors": (
        "[4] → (a * b) where a = x → Linear, b = x → Linear, Linear(3)",
        (4,),
        lambda w, x: w.linear("fc1", x) * w.linear("fc2", x),
    ),
    "a choice value by value": (
        "[3] → (x if 0 < x < 1 else 0.1 * x^2)",
        (3,),
        lambda w, x: torch.where((x > 0) & (x < 1), x, 0.1 * x**2),
    ),
    "sinusoids": (
        """Seq(5, 4) → (x + concat(sin(angle), cos(angle), axis=-1))
           where angle = arange(x.shape[0])[:, none] * 100^(-arange(2) / 2)[none, :] * pi""",
        (3, 4),
        lambda w, x: (
            x
            + torch.cat(
                [
                    (
                        a := torch.arange(3)[:, None] * torch.tensor([1, 0.1]) * math.pi
                    ).sin(),
                    a.cos(),
                ],
                dim=1,
            )
        ),
    ),
    "an equation in a repeat": (
        """block Step = x + tanh(x → Linear(cin)) * rate where rate = Param([], 0.1)
           net N = [3] → steps: Step^2""",
        (3,),
        lambda w, x: (
            (y := x + w.linear("steps.0.fc1", x).tanh() * w["steps.0.rate"])
            + w.linear("steps.1.fc1", y).tanh() * w["steps.1.rate"]
        ),
    ),
    "a reused block shares its Param": (
        """block Gain = x * g where g = Param([cin], 1)
           net N = [3] → gain: Gain → Sigmoid → Reuse(gain)""",
        (3,),
        lambda w, x: (x * w["gain.g"]).sigmoid() * w["gain.g"],
    ),
    "an equation in a Sequential": (
        "[3] → body: (h: Linear(3) → (h * sigmoid(h) + x) → Linear(2))",
        (3,),
        lambda w, x: w.linear("body.1", F.silu(w.linear("body.h", x)) + x),
    ),
    "a flag beside a tensor": (
        "[3] → (x * 0 + (x and true) + (true and x) + (x or false))",
        (3,),
        lambda w, x: torch.full_like(x, 3),
    ),
    "a map without a batch axis is flattened": (
        "[2] → (x + (w → Conv(3, 1) → Linear(2))) where w = Param([2, 4], 0)",
        (2,),
        lambda w, x: x + w.linear("fc1", w.conv("conv1", w["w"]).flatten()),
    ),
    "a constant with an unused part": (
        "[2] → (x * split(arange(4) / 2, 2)[0])",
        (2,),
        lambda w, x: x * torch.tensor([0, 0.5]),
    ),
    "the shape of a Param": (
        "Inputs(a=[3]) → (a * t) where w = Param([3], 0), t = w * w.shape[0]",
        (3,),
        lambda w, x: x * w["w"] * 3,
    ),
    "a long sum": ("[256] → sum(split(x, 256))", (256,), lambda w, x: x.sum(0, True)),
    "a list of tensors from a for": (
        "Seq(4, 3) → stack([roll(x, n, axis=0) * n for n in range(1, 4)], axis=0)",
        (4, 3),
        lambda w, x: torch.stack([x.roll(n, 0) * n for n in range(1, 4)]),
    ),
}


@pytest.mark.parametrize("name", AGREEING)
def test_agrees(name):
    text, shape, reference = AGREEING[name]
    assert_agrees(text, reference, shape)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[5] → (x[:, none] - x)", ["5×1"]),
        ('3×30×30 → Rearrange("c (h p) (w q) → (h w) (p q c)", p=4, q=4)', ["30", "4"]),
        ("Seq(6, 16) → x + x → LN → Attention(2)", ["x + ("]),
        ("Seq(6, 16) → (x @ x)", ["6×16"]),
        ("[8] → Linear(8) → (x * 2)", ["Linear"]),
        ("[8] → (x + Linear(8))", ["(x → Linear(8))"]),
        ("[8] → (x * Param([8], 1))", ["name"]),
        ("[4] → a: Tanh → Linear(a.b.shape[0])", ["no label"]),
        ("[2000] → sum(split(x, 2000))", ["too many"]),
        (
            "[4] → (x * scan(v[:, none], v[none])[0, 0]) where v = arange(10^6)",
            ["too many"],
        ),
        ("[8] → sum(x)", ["axis"]),
        ("[8] → (x + y) where y = x → Linear(4)", ["8", "4"]),
        ("[8] → Linear(2) where unused = Param([2], 0)", ["unused"]),
        ('Seq(4, 4) → Rearrange("t d → d t") → GAP', ["Map(", "Seq("]),
        ("[8] → (a + b) where a = b + 1, b = x + 1", ["`b`"]),
    ],
)
def test_refused(text, words):
    message = said(error(text))
    assert all(word in message for word in words), message


def test_a_buffer_without_values_cannot_run():
    model = archdsl.load(text="[3] → (x - centre) where centre = Buffer([3])")
    with pytest.raises(RuntimeError, match="centre"):
        model(torch.ones(1, 3))
    model.load_state_dict({"centre": torch.arange(3.0)})
    assert model(torch.ones(1, 3)).tolist() == [[1, 0, -1]]
    assert not list(model.parameters())


def test_an_index_table_is_computed_once():
    model = archdsl.load(text=WINDOWS)
    assert [each.shape for each in model.buffers()] == [(16, 16)]
    assert len(model.state_dict()) == 5


def test_a_size_that_weights_depend_on_is_required():
    model = archdsl.load(text="Seq(4, 3) → (x + p) where p = Param([x.shape[0], 3], 0)")
    with pytest.raises(AssertionError, match="only the size"):
        model(torch.ones(1, 1, 3))


def test_a_head_on_a_net_with_several_inputs():
    text = """
    from "bert" import bert_base
    net Head = Inputs(ids=Ids(16), mask=Ids(16), segments=Ids(16))
      → body: bert_base(depth=1) → body.pooled → Linear(2)
    """
    body = archdsl.check("bert_base", depth=1)
    assert report(text).params == body.params + 2 * 769


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", AGREEING)
def test_other_precisions(name, dtype):
    text, shape, _ = AGREEING[name]
    y = archdsl.load(text=text).to(dtype)(torch.randn(2, *shape, dtype=dtype))
    assert y.dtype == dtype


def test_a_block_that_only_measures_its_input_gets_that_input():
    text = """
    block Ramp = arange(x.shape[1]) * w where w = Param([1], 1)
    block Shift(by) = sum(x, axis=1)[:, none] + by
    net N = Seq(3, 4) → Linear(8) → Shift(ramp) where ramp = x → Ramp
    """

    def reference(w, x):
        return w.linear("fc1", x).sum(1)[:, None] + torch.arange(4) * w["ramp1.w"]

    assert_agrees(text, reference, (3, 4))


@pytest.mark.parametrize("place", ["{}", "named: {}", "group: (Tanh → {})"])
@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        ("Pad([[0, -n % 4], 0])", lambda x, n: F.pad(x, (0, 0, 0, -n % 4))),
        ("Up(size=n + 1)", lambda x, n: F.interpolate(x[None], size=n + 1)[0]),
        ("AdaptiveAP(n // 2)", lambda x, n: F.adaptive_avg_pool2d(x, n // 2)),
        (
            "(ChannelsLast → Pad([0, [n, 0]]))",
            lambda x, n: F.pad(x, (n, 0)).movedim(0, -1),
        ),
    ],
)
def test_a_layer_sized_by_its_input_takes_any_size(place, layer, reference):
    text = f"[2, 6, 6] → {place.format(layer)} where n = x.shape[1]"
    before = torch.tanh if "Tanh" in place else torch.clone
    assert_agrees(text, lambda _, x: reference(before(x), 9), (2, 9, 7))


@pytest.mark.parametrize(
    ("text", "help"),
    [
        ("Seq(6, 4) → Add(Id, v) where v = Param([4], 0)", "add broadcast=true"),
        ("[4] → (x * w) where w = Param([4], normal(0, 0.02))", "write normal(std)"),
        ("[4] → rfft(x)", "write axis=… in"),
        ("[4] → fft(x)", "write rfft(t, axis=…)"),
        ("[4] → irfft(x, 6, axis=0)", "stack(re, im, axis=-1)"),
        ("Seq(4, 4) → tril(x)", 'from "parts" import tril'),
    ],
)
def test_a_habit_from_pytorch_is_told_its_cure(text, help):
    assert help in error(text).help


@pytest.mark.parametrize("k", [-1, 0, 2])
@pytest.mark.parametrize("name", ["tril", "triu"])
def test_the_bundled_triangles(name, k):
    text = f'from "parts" import {name}\nnet N = Seq(4, 5) → {name}(x, {k})'
    x = torch.randn(2, 4, 5)
    assert torch.equal(archdsl.load(text=text)(x), getattr(x, name)(k))
