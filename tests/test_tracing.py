"""A traced graph computes what its model does, also past operations that no layer reads."""

import pytest
import torch
import torch.nn.functional as F
from support.importing import Custom, conv
from support.oracle import perturb
from torch import nn
from torchvision.models.resnet import BasicBlock

from archdsl.graph import Opaque, Value
from archdsl.layers import Tensor
from archdsl.runtime.tracing import BATCH, Tracer, tidy
from archdsl.runtime.tuning.program import program_of_trace
from archdsl.runtime.tuning.runner import as_module

SHAPE = (4, 6, 6)


@torch.no_grad()
def traced(model):
    x = torch.randn(BATCH, *SHAPE)
    trace = Tracer(model.eval()).run([Value(Tensor(SHAPE), None, "input")], [x])
    tidy(trace)
    return trace


def attention(m, x):
    tokens = m.a(x).flatten(2).mT
    q, k, v = m.qkv(tokens).view(len(x), 36, 3, 2, 2).permute(2, 0, 3, 1, 4)
    mixed = (q @ k.mT).softmax(-1) @ v
    return m.out(mixed.transpose(1, 2).flatten(2))


def written_into_zeros(m, x):
    total = torch.zeros(BATCH, *SHAPE)
    total += m.a(x)
    total[:, 0] = x[:, 1]
    return total


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.adaptive_avg_pool2d(m.block(x), 1).flatten(1),
        lambda m, x: m.a(m.a(x).cumsum(1)) * torch.arange(4.0).view(4, 1, 1),
        lambda m, x: m.a(x.transpose(2, 3)) / x.abs().sum(),
        lambda m, x: m.rnn(x.flatten(2).permute(2, 0, 1))[0],
        attention,
        written_into_zeros,
    ],
)
def test_the_graph_computes_what_the_model_does(forward):
    members = {"qkv": nn.Linear(4, 12), "out": nn.Linear(4, 4), "rnn": nn.GRU(4, 3)}
    model = perturb(Custom(forward, a=conv(), block=BasicBlock(4, 4), **members))
    rebuilt, x = as_module(program_of_trace(traced(model))), torch.randn(BATCH, *SHAPE)
    torch.testing.assert_close(rebuilt(x), model(x))


def test_nodes_have_layers_regions_and_weight_shapes():
    first, *_ = graph = traced(nn.Sequential(BasicBlock(4, 4))).graph
    assert [node.kind for node in graph] == "Conv BN ReLU Conv BN Add ReLU".split()  # noqa: SIM905
    assert (first.module, first.weights) == ("0.conv1", {"weight": (4, 4, 3, 3)})
    assert [each.title for each in first.regions()] == ["Conv2d", "BasicBlock"]


def test_an_unknown_operation_is_an_opaque_node_with_its_line():
    trace = traced(Custom(lambda m, x: m.a(x.cumsum(1)), a=conv()))
    unknown, after = trace.graph
    assert isinstance(unknown.layer, Opaque)
    assert "m.a(x.cumsum(1))" in unknown.layer.place
    assert (after.kind, [gap.node for gap in trace.gaps]) == ("Conv", [unknown])


def test_a_branch_on_data_is_a_gap_without_a_node():
    trace = traced(Custom(lambda m, x: m.a(x) if x[0, 0, 0, 0] else x, a=conv()))
    assert [gap.node for gap in trace.gaps] == [None]
