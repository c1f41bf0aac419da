"""A traced graph computes what its model does, also past operations that no layer reads."""

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, conv
from support.kernels import force
from support.oracle import perturb
from torch import nn
from torchvision.models.resnet import BasicBlock

import archdsl
from archdsl.graph import Opaque, Value
from archdsl.layers import Tensor
from archdsl.runtime.tracing import BATCH, Tracer, tidy

SHAPE = (4, 6, 6)


@torch.no_grad()
def traced(model):
    x = torch.randn(BATCH, *SHAPE)
    trace = Tracer(model.eval()).run([Value(Tensor(SHAPE), None, "input")], [x])
    tidy(trace)
    return trace


def net(forward):
    return perturb(Custom(forward, a=conv(), block=BasicBlock(4, 4))).eval()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.adaptive_avg_pool2d(m.block(x), 1).view(len(x), -1),
        lambda m, x: {"map": m.block(m.a(x)), "same": m.a(x).relu_()},
        lambda m, x: m.a(x)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2),
        lambda m, x: m.a(x).cumsum(2) * m.a.bias.exp().view(4, 1, 1),
        lambda m, x: m.a(torch.stack([x, -x], 1).flatten(0, 1)).view(len(x), -1),
        # A trace sees only one of the branches, and the size as a number.
        lambda m, x: m.a(x) if len(x) < 4 else m.block(x),
        lambda m, x: F.interpolate(F.max_pool2d(m.a(x), 2), size=x.shape[2:]),
    ],
)
def test_an_optimised_module_answers_as_the_module_does_at_any_size(forward):
    model = net(forward)
    fast = archdsl.optimize(model, batch=3, input=SHAPE)
    assert sum(fast.tuning.layers.values()) > 0
    for shape in [(3, *SHAPE), (5, *SHAPE), (3, 4, 10, 8)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x: m.a(x.sort(1)[0]), "sort"),
        (lambda m, x: m.a(x) if x[0, 0, 0, 0] else x, "depends on data"),
        (lambda m, x: (m.a(x), "text"), "returns only tensors"),
        (lambda m, x: m.a(x) if len(x) < 3 else m.block(x), "is off by"),
    ],
)
def test_optimize_refuses_a_module_that_its_trace_does_not_hold(forward, words):
    with pytest.raises(archdsl.UsageError, match=words):
        # At a batch that another test has tuned for, the remembered engine would run the module's own code.
        archdsl.optimize(net(forward), batch=7, input=SHAPE)


def test_nodes_have_layers_regions_and_weight_shapes():
    first, *_ = graph = traced(nn.Sequential(BasicBlock(4, 4))).graph
    assert [node.kind for node in graph] == "Conv BN ReLU Conv BN Add ReLU".split()  # noqa: SIM905
    assert (first.module, first.weights) == ("0.conv1", {"weight": (4, 4, 3, 3)})
    assert [each.title for each in first.regions()] == ["Conv2d", "BasicBlock"]


def test_an_unknown_operation_is_an_opaque_node_with_its_line():
    trace = traced(Custom(lambda m, x: m.a(x.atan()), a=conv()))
    unknown, after = trace.graph
    assert isinstance(unknown.layer, Opaque)
    assert "m.a(x.atan())" in unknown.layer.place
    assert (after.kind, [gap.node for gap in trace.gaps]) == ("Conv", [unknown])


def test_a_branch_on_data_is_a_gap_without_a_node():
    trace = traced(Custom(lambda m, x: m.a(x) if x[0, 0, 0, 0] else x, a=conv()))
    assert [gap.node for gap in trace.obstacles()] == [None]


class Unreadable(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, x, *others, **options):
        return self.function(x, *others, **options)


class Around(nn.Module):
    def __init__(self, inner, call=lambda inner, y: inner(y)):
        super().__init__()
        self.first, self.inner, self.call = nn.Conv2d(4, 4, 3), inner, call

    def forward(self, x):
        return self.call(self.inner, self.first(x).relu())


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Around(Unreadable(lambda x: x.view(len(x), -1).sort()[0])), "inner"),
        (Around(Unreadable(lambda x: x if x[0, 0, 0, 0] else -x)), "inner"),
        (
            Around(
                Unreadable(lambda x, y, dim: x.sort(dim)[0] * y),
                lambda inner, y: inner(y.transpose(2, 3), y + 1, dim=1).mean((2, 3)),
            ),
            "inner",
        ),
        # The innermost gives two tensors, so the one around it runs as it is.
        (Around(Around(Unreadable(torch.sort), lambda f, y: f(y)[0])), "inner"),
        (Around(Around(Unreadable(lambda x: x - x.median()))), "inner.inner"),
    ],
)
def test_a_submodule_that_cannot_be_read_runs_as_it_is(model, name):
    fast = archdsl.optimize(model.eval(), batch=3, input=(4, 8, 8))
    assert f"Left out: {name}, which it cannot read" in str(fast.tuning)
    assert sum(fast.tuning.layers.values()) > 0
    for x in torch.randn(6, 3, 4, 8, 8):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_shape_that_depends_on_the_data_gets_the_plain_answer():
    inner = Unreadable(lambda x: x[:, :2] if x.max() > 100 else x)
    model = Around(inner, lambda inner, y: (z := inner(y)).sum(1) / z.size(1)).eval()
    fast, x = archdsl.optimize(model, input=(4, 8, 8)), 1e4 * torch.randn(1, 4, 8, 8)
    torch.testing.assert_close(fast(x), model(x))


def test_what_an_unread_module_leaves_behind_is_not_taken_for_a_constant():
    class Remembering(nn.Module):
        def forward(self, x):
            self.middle = x.median()
            return x.sort()[0]

    model = Around(Remembering(), lambda inner, y: inner(y + 1) * inner.middle)
    model.first.bias.data += 1
    with pytest.raises(archdsl.UsageError, match="is off by"):
        archdsl.optimize(model, batch=2, input=(4, 8, 8))


@pytest.mark.parametrize("engine", ["PyTorch", "OpenVINO"])
def test_outputs_keep_their_tuples_and_dicts(engine, monkeypatch):
    force(monkeypatch, engine)
    model = Around(nn.Tanh(), lambda f, y: (y, {"more": [f(y), y.mean(1)]})).eval()
    fast, x = archdsl.optimize(model, input=(4, 8, 8)), torch.randn(1, 4, 8, 8)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_model_of_transformers_keeps_its_output_class():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=20, **sizes)
    model, ids = transformers.BertModel(config).eval(), torch.randint(20, (2, 7))
    found, expected = archdsl.optimize(model, batch=2, input="Ids(7)")(ids), model(ids)
    assert type(found) is type(expected)
    torch.testing.assert_close(dict(found), dict(expected))
