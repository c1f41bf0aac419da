"""Weights from a live module are never crossed, whatever its layers' classes."""

import collections
import itertools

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


def randoms(**sizes):
    return {name: nn.Parameter(torch.randn(size)) for name, size in sizes.items()}


def assert_takes(text, source, x=X):
    model = archdsl.load(text=text, weights=source.eval())
    torch.testing.assert_close(model(x), source(x))


@pytest.mark.parametrize("order", list(itertools.permutations("pqr")), ids="".join)
def test_params_of_one_shape_in_any_order_in_every_block(order):
    def block(m, x):
        used = {name: getattr(m, name) for name in order}
        return m.fc(torch.tanh(used["p"] * x + used["q"]) - used["r"])

    blocks = (
        Custom(block, fc=nn.Linear(4, 4), **randoms(p=4, q=(1, 4), r=4))
        for _ in range(5)
    )
    text = """block B = (tanh(a * x + b) - c) → Linear(4)
      where a = Param([4], 1), b = Param([4], 0), c = Param([4], 0)
    net N = [4] → B^5"""
    assert_takes(text, nn.Sequential(*blocks))


def test_params_take_the_tensors_of_a_layer():
    text = """block Norm = gamma * centred / sqrt(var(x, axis=-1) + 1e-5) + beta
      where centred = x - mean(x, axis=-1), gamma = Param([4], 1), beta = Param([4], 0)
    net N = [4] → Norm → Linear(4) → Norm → LN"""
    layers = nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm(4)
    assert_takes(text, perturb(nn.Sequential(*layers)))


BUFFERED = """net N = [4] → fc: Linear(4) → (exp(t) * fc @ table)
  where t = Param([], 0), table = Buffer([4, 3])"""


def buffered(rows=4):
    def forward(m, x):
        return m.inner.scale.exp() * m.lin(x) @ m.codes[:4]

    inner = Custom(None, **randoms(scale=()))
    source = Custom(forward, lin=nn.Linear(4, 4), inner=inner)
    source.register_buffer("codes", torch.randn(rows, 3))
    return source


def test_a_nets_own_scalar_and_buffer():
    assert_takes(BUFFERED, buffered())


def test_a_buffer_that_the_source_lacks_is_missing():
    with pytest.raises(archdsl.WeightsError, match=r"missing .*\(1\):\n  table"):
        archdsl.load(text=BUFFERED, weights=buffered(rows=5))


def test_a_skipped_param_keeps_its_value():
    model, source = archdsl.load(text=BUFFERED), buffered()
    report = archdsl.load_weights(model, source, skip=["t", "inner.scale"])
    assert (report.skipped, model.t.item()) == (["t"], 0)
    assert torch.equal(model.table, source.codes)


def test_an_equation_that_differs_is_refused():
    with pytest.raises(archdsl.WeightsError, match="another net"):
        archdsl.load(text=BUFFERED.replace("exp(t)", "t"), weights=buffered())


def test_a_computed_weight_and_its_bias():
    class Centred(nn.Linear):
        def forward(self, x):
            weight = self.weight - self.weight.mean(1, keepdim=True)
            return nn.functional.linear(x, weight, self.bias)

    text = """block C = Linear(4, weight=w - mean(w, axis=1, keep=true))
      where w = Param([4, cin], 0)
    net N = [4] → C → Tanh → C"""
    assert_takes(text, nn.Sequential(Centred(4, 4), nn.Tanh(), Centred(4, 4)))


def test_layers_within_each():
    def forward(m, x):
        return m.head(m.conv(x.flatten(0, 1)).mean((2, 3)).unflatten(0, (-1, 5)))

    source = Custom(forward, conv=nn.Conv2d(2, 4, 3), head=nn.Linear(4, 2))
    text = "[5, 2, 6, 6] → Each(Conv(4, 3) → GAP) → Linear(2)"
    assert_takes(text, source, torch.randn(3, 5, 2, 6, 6))


MIXTURE = """block E = Mul(Linear(6) → SiLU, Linear(6)) → Linear(4)
net N = [4] → MoE(E, 5, 2)"""


def mixture(sparse):
    def expert(m, x):
        return m.w2(m.w3(x) * nn.functional.silu(m.w1(x)))

    def forward(m, x):
        shares, chosen = m.router(x).topk(2)
        shares, y = shares.softmax(-1), torch.zeros_like(x)
        for number, each in enumerate(m.ffns):
            row, rank = torch.where(chosen == number)
            result = each(x[row]) if sparse else each(x)[row]
            y = y.index_add(0, row, shares[row, rank, None] * result)
        return y

    experts = (
        Custom(expert, w1=nn.Linear(4, 6), w2=nn.Linear(6, 4), w3=nn.Linear(4, 6))
        for _ in range(5)
    )
    router = nn.Linear(4, 5, bias=False)
    return Custom(forward, router=router, ffns=nn.ModuleList(experts))


@pytest.mark.parametrize("sparse", [True, False])
def test_the_experts_of_a_mixture(sparse):
    assert_takes(MIXTURE, mixture(sparse), torch.randn(50, 4))


def test_an_expert_that_never_runs_is_not_guessed():
    source = mixture(sparse=True)
    with torch.no_grad():
        # Two of the others always score higher than the last.
        source.router.weight.copy_(torch.tensor([[2.0], [1], [-1], [-2], [0]]))
    with pytest.raises(archdsl.WeightsError, match=r"reaches moe1\.experts\.4"):
        archdsl.load(text=MIXTURE, weights=source)


def test_a_huge_net_made_small_is_not_built_in_full_to_match_it():
    text = "net N(w = 1_000_000) = [4] → Linear(w) → Tanh → Linear(w)"
    source = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3))
    with pytest.raises(archdsl.WeightsError, match="another net"):
        archdsl.load(text=text, w=3, weights=source)


def test_a_layer_whose_tensors_are_used_without_calling_it():
    def forward(m, x):
        return (m.lin.weight @ x.T).T + m.lin.bias.clone()

    assert_takes("[4] → Linear(2)", Custom(forward, lin=nn.Linear(4, 2)))
