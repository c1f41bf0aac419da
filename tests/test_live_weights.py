"""Weights from a live module are never crossed, whatever its layers' classes."""

import collections

import pytest
import torch
from support.importing import Custom
from support.oracle import perturb
from torch import nn
from torch.nn.utils import parametrizations, prune

import archdsl

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
Pair = collections.namedtuple("Pair", ["mu", "logvar"])
HEADS = "[4] → Outputs(logvar=Linear(2), mu=Linear(2))"


class Heads(nn.Module):
    def __init__(self, pack, names=("p", "q")):
        super().__init__()
        self.pack = pack
        for name in names:
            self.add_module(name, nn.Linear(4, 2))

    def forward(self, x):
        return self.pack(*(layer(x) for layer in self.children()))


@pytest.mark.parametrize("names", [("p", "q"), ("fc1", "fc2")])
@pytest.mark.parametrize("pack", [Pair, lambda a, b: {"mu": a, "logvar": b}])
def test_outputs_go_by_name_even_if_the_tensors_names_fit(pack, names):
    source = Heads(pack, names)
    mu, logvar = source.children()
    found = archdsl.load(text=HEADS, weights=source)(X)
    torch.testing.assert_close(found, {"mu": mu(X), "logvar": logvar(X)})


@pytest.mark.parametrize("order", ["abcd", "acdb", "bdac", "cadb", "dcba"])
def test_many_equal_heads_in_any_order(order):
    source = Heads(lambda *ys: dict(zip(order, ys)), "pqrs")
    text = "[4] → Outputs(a=Linear(2), b=Linear(2), c=Linear(2), d=Linear(2))"
    torch.testing.assert_close(archdsl.load(text=text, weights=source)(X), source(X))


def test_outputs_without_names_go_in_order():
    source = Heads(lambda a, b: (b, a))
    found = archdsl.load(text=HEADS, weights=source)(X)
    torch.testing.assert_close(tuple(found.values()), source(X))


def test_equal_outputs_under_other_names_are_refused():
    with pytest.raises(archdsl.WeightsError, match="logvar and mu .* crossed"):
        archdsl.load(text=HEADS, weights=Heads(lambda a, b: {"mean": a, "var": b}))


def test_a_skipped_layer_does_not_excuse_the_other_outputs():
    source = Heads(lambda a, b: {"mu": a, "logvar": b})
    text = "[4] → Outputs(extra=new: Linear(3), logvar=Linear(2), mu=Linear(2))"
    model = archdsl.load(text=text)
    archdsl.load_weights(model, source, skip="new")
    torch.testing.assert_close(model(X)["mu"], source(X)["mu"])


def test_inputs_go_by_name():
    class Towers(Heads):
        def forward(self, right, left):
            return self.p(right) + self.q(left)

    source = Towers(None)
    text = "Inputs(left=[4], right=[4]) → Add(left → Linear(2), right → Linear(2))"
    model = archdsl.load(text=text, weights=source)
    torch.testing.assert_close(model(left=X, right=-X), source(left=X, right=-X))


def test_a_module_with_the_same_names_that_computes_otherwise_gives_a_warning():
    text = "[4] → Linear(4) → BN → {} → Linear(2)"
    source = perturb(archdsl.load(text=text.format("ReLU")))
    same = archdsl.load(text=text.format("ReLU"))
    assert archdsl.load_weights(same, nn.DataParallel(source)).error < 1e-6
    with pytest.warns(UserWarning, match="another net"):
        model = archdsl.load(text=text.format("Tanh"), weights=source)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


class NormThenReLU(nn.BatchNorm1d):
    def __init__(self, features):
        super().__init__(features)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class OwnNorm(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(features))
        self.beta = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.gamma.shape, self.gamma, self.beta)


class Masked(nn.Module):
    """Calls its mask `bias`, as many attention modules do."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.register_buffer("bias", torch.ones(4))

    def forward(self, x):
        return self.inner(x) * self.bias


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: perturb(NormThenReLU(4)), "BN → ReLU"),
        (lambda: OwnNorm(4), "LN"),
        (Masked, "Linear(4)"),
        (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), "Linear(4)"),
        (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), "Linear(4)"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "Linear(4)"),
        (lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), "Linear(4)"),
    ],
)
def test_a_layer_is_matched_by_what_it_does(make, layers):
    source = nn.Sequential(nn.Linear(4, 4), make(), nn.Linear(4, 2)).eval()
    model = archdsl.load(text=f"[4] → Linear(4) → {layers} → Linear(2)", weights=source)
    torch.testing.assert_close(model(X), source(X))


@pytest.mark.parametrize(
    ("gate", "passes"), [(torch.sigmoid, 1), (lambda x: 1 / (1 + (-x).exp()), 2)]
)
def test_swapped_branches_in_every_block_take_no_more_passes(gate, passes):
    def block(m, x):
        return m.up(x).clamp(min=-100) * gate(m.gate(x)) + x

    source = nn.Sequential(
        *(Custom(block, up=nn.Linear(4, 4), gate=nn.Linear(4, 4)) for _ in range(20))
    )
    model = archdsl.load(text="[4] → Res(Mul(Linear(4) → Sigmoid, Linear(4)))^20")
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    archdsl.load_weights(model, source)
    assert len(calls) <= passes
    torch.testing.assert_close(model(X), source(X))


def test_parameters_and_constants_outside_layers_load_after_an_import():
    def forward(m, x):
        return nn.functional.linear((x - m.mean) * m.gain, m.w, m.b)

    sizes = {"gain": (4,), "w": (2, 4), "b": (2,), "unused": (3,)}
    source = Custom(
        forward, **{k: nn.Parameter(torch.rand(v)) for k, v in sizes.items()}
    )
    source.register_buffer("mean", torch.rand(4))
    model = archdsl.load(text=archdsl.from_module(source, [4]), weights=source)
    torch.testing.assert_close(model(X), source(X))
