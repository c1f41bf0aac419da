"""An imported spec trains as the model does, or the model is refused."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, chain_of, conv
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

import archdsl

SHAPE = (4, 6, 6)


def after_two_steps(model, x):
    """The outputs, gradients and statistics."""
    torch.manual_seed(0)
    model.train()
    for step in (1, 2):
        y = model(x * step)
        y.square().sum().backward()
    return [y, *(each.grad for each in model.parameters()), *model.buffers()]


def assert_trains_alike(model, text, x):
    loaded = archdsl.load(text=text, weights=copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(after_two_steps(loaded, x), after_two_steps(model, x))


class BlurPool(nn.Module):
    def forward(self, x):
        row = torch.tensor([1, 2, 1]) / 4
        return F.conv2d(x, row.outer(row).expand(4, 1, 3, 3), stride=2, groups=4)


class StaysInEval(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    ("forward", "layer", "chain"),
    [
        (
            lambda m, x: F.dropout(m.b(x), 0.2) if m.training else m.b(x),
            nn.Tanh(),
            "Tanh → DO(0.2)",
        ),
        (lambda m, x: m.b(x) if m.training else x, nn.Dropout(0.3), "DO(0.3)"),
        (lambda m, x: F.dropout(x, 0.2, m.training), None, "DO(0.2)"),
        (
            lambda m, x: m.b.forward(x),
            nn.Sequential(conv(), nn.Tanh()),
            "b: (Conv(4, 3, p=1) → Tanh)",
        ),
        (lambda m, x: m.b(x) + x, nn.Dropout(0.3), "Res(DO(0.3))"),
        (lambda m, x: m.b(x), BlurPool(), "AP(2, s=1) → AP(2)"),
        (lambda m, x: F.dropout(x, 0.2, training=False).tanh(), None, "Tanh"),
        (
            lambda m, x: m.b(x),
            StaysInEval(nn.Dropout(), nn.Tanh()),
            "DO(0) → Tanh",
        ),
        (lambda m, x: m.b(x), nn.BatchNorm2d(4, momentum=None), "b: BN(momentum=none)"),
        (lambda m, x: m.b(x), nn.BatchNorm2d(4, momentum=0.3), "b: BN(momentum=0.3)"),
        (
            lambda m, x: m.b(x),
            nn.BatchNorm2d(4, track_running_stats=False),
            "b: BN(track_running_stats=false)",
        ),
        (
            lambda m, x: m.b(x),
            nn.InstanceNorm2d(4, track_running_stats=True),
            "b: InstanceNorm(track_running_stats=true)",
        ),
    ],
)
def test_what_is_carried_over(forward, layer, chain):
    model = Custom(lambda m, x: forward(m, m.a(x)), a=conv(), b=layer)
    text = archdsl.from_module(model, SHAPE)
    assert chain_of(text) == f"4×6×6 → a: Conv(4, 3, p=1) → {chain}"
    assert_trains_alike(model, text, torch.randn(3, *SHAPE))


def test_the_padding_id_is_not_trained():
    model = Custom(lambda m, x: m.a(x) + 1, a=nn.Embedding(5, 3, padding_idx=-1))
    text = archdsl.from_module(model, "Ids(3)")
    assert "Embed(5, 3, padding_idx=4)" in text
    loaded = archdsl.load(text=text)
    loaded(torch.tensor([[0, 4, 4]])).sum().backward()
    assert not loaded.a.weight[4].any()
    assert loaded.a.weight.grad[:, 0].tolist() == [1, 0, 0, 0, 0]


def test_attention_keeps_its_dropout():
    attention = nn.MultiheadAttention(4, 2, dropout=0.25, batch_first=True)
    model = Custom(lambda m, x: m.a(x, x, x)[0], a=attention)
    assert "Attention(2, dropout=0.25)" in archdsl.from_module(model, "Seq(3, 4)")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return gradient * s * (1 + x * (1 - s))


class WrongSwish(Swish):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.sigmoid(*ctx.saved_tensors)


class ReversedAsItIs(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(Swish.apply(x)),
        lambda m, x: checkpoint(m.b, x, use_reentrant=True),
        lambda m, x: checkpoint(m.b, x, use_reentrant=True) if m.training else m.b(x),
    ],
)
def test_autograd_may_be_off_where_the_gradients_are_the_usual_ones(forward):
    inner = nn.Sequential(conv(), nn.Dropout(0.2), nn.Tanh())
    model = Custom(lambda m, x: forward(m, m.a(x)), a=conv(), b=inner)
    text = archdsl.from_module(model, SHAPE)
    assert all(each.grad is None for each in model.parameters())
    assert_trains_alike(model, text, torch.randn(3, *SHAPE))


def hooked(m, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (
            lambda m, x: x if m.training else x.softmax(1),
            "different layers, at Softmax",
        ),
        (lambda m, x: x + torch.randn_like(x) if m.training else x, "different layers"),
        (lambda m, x: x * (2 if m.training else 3), "2 in training"),
        (lambda m, x: m.b(x) if m.training else x, "runs only in training"),
        (lambda m, x: x if m.training else m.b(x), "different layers, at Conv"),
        (lambda m, x: F.dropout(x, 0.2), "training=self.training"),
        (lambda m, x: F.dropout2d(x), "training=self.training"),
        (lambda m, x: F.rrelu(x, training=m.training), "`rrelu`"),
        (lambda m, x: x if m.training and torch.rand(()) < 0.01 else m.b(x), "random"),
        (lambda m, x: x + torch.randn(1), "random"),
        (lambda m, x: x.detach() if m.training else x, "`detach`"),
        (lambda m, x: (m.training and x[:, :2].mul_(2), x)[1], "in place"),
        (lambda m, x: torch.no_grad()(m.b)(x), "no_grad"),
        (lambda m, x: x * m.b.bias[0].item(), "a parameter's values"),
        (
            lambda m, x: (m.training and m.b.weight.data.zero_(), m.b(x))[1],
            "a parameter's values",
        ),
    ],
)
def test_a_refusal_names_the_line(forward, words):
    model = Custom(lambda m, x: forward(m, m.a(x)), a=conv(), b=conv())
    with pytest.raises(archdsl.ImportRefused, match=words) as raised:
        archdsl.from_module(model, SHAPE)
    assert f"{__file__}:{forward.__code__.co_firstlineno}: " in str(raised.value)
    assert model.b.weight.all()


def with_backward_hook(layer):
    layer.register_full_backward_hook(lambda *_: None)
    return layer


def with_masked_gradient(layer):
    layer.weight.register_hook(torch.zeros_like)
    return layer


def with_fixed_statistics(norm):
    norm.track_running_stats = False
    return norm


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: conv().requires_grad_(False), "the weight of 1 is frozen"),
        (
            lambda: StaysInEval(nn.BatchNorm2d(4)),
            "BatchNorm2d at 1.0 keeps its running statistics fixed",
        ),
        (lambda: with_fixed_statistics(nn.BatchNorm2d(4)), "different layers, at BN"),
        (lambda: Custom(lambda m, x: Reversed.apply(x)), "autograd.Function"),
        (lambda: Custom(lambda m, x: ReversedAsItIs.apply(x)), "other gradients"),
        (lambda: Custom(lambda m, x: WrongSwish.apply(x)), "other gradients"),
        (
            lambda: Custom(lambda m, x: Reversed.apply(x) if m.training else x),
            "other gradients",
        ),
        (lambda: Custom(hooked), "register_hook"),
        (lambda: with_backward_hook(conv()), "1 has a backward hook"),
        (lambda: with_masked_gradient(conv()), "1.weight has a backward hook"),
        (lambda: StochasticDepth(0.1, "batch"), "something else in training"),
        (
            lambda: Custom(
                lambda m, x: -x if m.training and random.random() > 1 else x
            ),
            "Python's or NumPy's",
        ),
        (
            lambda: Custom(lambda m, x: (x, -x) if m.training else x),
            "other outputs in training",
        ),
        (
            lambda: Custom(lambda m, x: m.target if m.training else x),
            "fails in training",
        ),
        (lambda: nn.LazyConv2d(4, 1), "run it once first"),
        (lambda: parametrizations.spectral_norm(conv()), "spectral_norm"),
        (lambda: nn.utils.spectral_norm(conv()), "spectral_norm"),
    ],
)
def test_a_layer_that_trains_in_its_own_way_is_refused(make, words):
    with pytest.raises(archdsl.ImportRefused, match=words):
        archdsl.from_module(nn.Sequential(conv(), make()), SHAPE)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.weight_norm(conv()),
        lambda: nn.utils.weight_norm(conv()),
        lambda: prune.l1_unstructured(conv(), "weight", 0.5),
        lambda: Custom(
            lambda m, x: x * m.b.exp().view(4, 1, 1), b=nn.Parameter(torch.rand(4))
        ),
        lambda: Custom(lambda m, x: m.b(x) * x.detach(), b=conv()),
    ],
)
def test_computed_weights_get_the_models_gradients(make):
    model, x = (
        Custom(lambda m, x: m.b(m.a(x)), a=conv(), b=make()),
        torch.randn(3, *SHAPE),
    )
    loaded = archdsl.load(
        text=archdsl.from_module(model, SHAPE), weights=model.state_dict()
    )
    found, expected = (
        sorted(each.grad.norm() for each in net.parameters())
        for net in (loaded, model)
        if after_two_steps(net, x)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_a_module_that_runs_twice_with_different_dropout_is_refused():
    def block(m, x):
        m.turn = not m.turn
        return m.b(F.dropout(m.a(x), 0.1 if m.turn else 0.4, m.training))

    twice = Custom(block, a=conv(), b=conv(), turn=False)
    with pytest.raises(archdsl.ImportRefused, match="other dropout"):
        archdsl.from_module(Custom(lambda m, x: m.a(m.a(x)), a=twice), SHAPE)


def test_a_model_that_is_frozen_as_a_whole_imports_and_stays_frozen():
    model = nn.Sequential(conv(), nn.BatchNorm2d(4)).requires_grad_(False)
    assert "Conv(4, 3, p=1) → BN" in archdsl.from_module(model, SHAPE)
    assert not any(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    model = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.Dropout(0.1))
    with mode():
        assert "BN → DO(0.1)" in archdsl.from_module(model, SHAPE)


def test_an_auxiliary_head_is_left_out_even_if_the_input_is_too_small_for_it():
    def forward(m, x):
        return (m.aux(x), m.a(x)) if m.training else m.a(x)

    model = Custom(forward, a=conv(), aux=nn.Sequential(nn.AvgPool2d(9), conv()))
    text = archdsl.from_module(model, SHAPE)
    assert chain_of(text) == "4×6×6 → a: Conv(4, 3, p=1)"
    assert "do not run in inference: aux." in text


def test_importing_draws_none_of_the_callers_random_numbers():
    model = nn.Sequential(conv(), nn.Dropout(), StochasticDepth(0.1, "row"))
    before = torch.get_rng_state()
    assert "DropPath(0.1)" in archdsl.from_module(model, SHAPE)
    assert torch.equal(torch.get_rng_state(), before)
