"""The bundled nets against torchvision, and their keys against change."""

import hashlib
import re
from functools import partial

import pytest
import torch
import torchvision
from support.oracle import (
    assert_same_logits,
    assert_same_weights,
    calibrated,
    inputs_for,
    net_class,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import archdsl
from archdsl.resources import bundled_nets
from archdsl.runtime.examples import results
from archdsl.testing import counted_macs

CLASSIFIERS = torchvision.models.list_models(torchvision.models)
FAMILIES = {
    path.stem: [net for net, home in bundled_nets().items() if home == path]
    for path in bundled_nets().values()
}
# Its scan takes a step of Python for each token.
SMALLER = {"mamba": {"input": "[16]", "depth": 2}}


def ours(name):
    return "alexnet_torchvision" if name == "alexnet" else name


def theirs(name):
    plain = (
        {"aux_logits": False, "init_weights": False}
        if name in ("googlenet", "inception_v3")
        else {}
    )
    return torchvision.models.get_model(name, **plain)


def test_all_80_are_there():
    assert len(CLASSIFIERS) == 80


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_parameter_counts_are_torchvisions(name, monkeypatch):
    # RegNet computes its widths with real tensors before it is built.
    regnet = torchvision.models.regnet
    monkeypatch.setattr(regnet, "RegNet", partial(on_meta, regnet.RegNet))
    reference = theirs(name) if name.startswith("regnet") else on_meta(theirs, name)
    assert archdsl.check(ours(name)).params == sum(
        each.numel() for each in reference.parameters()
    )


def on_meta(make, *arguments, **keywords):
    with torch.device("meta"):
        return make(*arguments, **keywords)


@pytest.mark.parametrize(
    "name",
    [
        "convnext_tiny",
        "densenet121",
        "efficientnet_b0",
        "efficientnet_b5",
        "efficientnet_v2_s",
        "googlenet",
        "inception_v3",
        "mnasnet0_75",
        "mobilenet_v2",
        "mobilenet_v3_large",
        "mobilenet_v3_small",
        "regnet_x_400mf",
        "regnet_y_400mf",
        "resnext50_32x4d",
        "shufflenet_v2_x0_5",
        "squeezenet1_0",
        "squeezenet1_1",
        "vit_b_32",
        "wide_resnet50_2",
    ],
)
def test_outputs_are_torchvisions(name):
    size = {"vit_b_32": 224, "inception_v3": 139}.get(name, 96)
    x = torch.randn(4, 3, size, size)
    reference = calibrated(theirs(name), x)
    model = archdsl.load(name, input=x.shape[1:], weights=reference).eval()
    assert_same_logits([model], reference, x)


@pytest.mark.parametrize(
    "name", ["efficientnet_b1", "efficientnet_v2_s", "convnext_small"]
)
def test_drop_rates_are_torchvisions(name):
    with torch.device("meta"):
        blocks = [
            each
            for each in theirs(name).modules()
            if getattr(each, "use_res_connect", hasattr(each, "layer_scale"))
        ]
    rates = [
        node.layer.p for node in archdsl.check(name).layers if node.kind == "DropPath"
    ]
    assert rates == pytest.approx([block.stochastic_depth.p for block in blocks])


@pytest.mark.parametrize("net", bundled_nets())
def test_every_net_states_what_it_expects_and_raises_nothing(net):
    report = archdsl.check(net)
    assert report.diagnostics == []
    assert {outcome.status for outcome in report.expectations} == {"held"}


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "mixtral"])
def test_the_source_runs_on_its_own_with_the_reported_shapes_and_macs(family):
    net, overrides = FAMILIES[family][0], SMALLER.get(family, {})
    report = archdsl.check(net, **overrides)
    with torch.device("meta"):
        model = net_class(archdsl.emit(net, **overrides))().eval()
    assert_same_weights(model, report)
    outputs = results(model(*inputs_for(report, device="meta")))
    assert [output.shape[1:] for output in outputs] == report.outputs
    assert counted_macs(model, report) == report.macs


def test_a_small_mixtral_runs_on_its_own_with_the_reported_shapes_and_macs():
    """Values choose its experts, so it cannot run on the meta device."""
    small = {
        "vocab": 40,
        "width": 24,
        "depth": 2,
        "hidden": 20,
        "heads": 4,
        "kv_heads": 2,
    }
    report = archdsl.check("mixtral", input="[6]", **small)
    model = net_class(archdsl.emit("mixtral", input="[6]", **small))().eval()
    assert_same_weights(model, report)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = model(*inputs_for(report, batch=1))
    assert [output.shape[1:]] == report.outputs
    assert counter.get_total_flops() == 2 * report.macs


@pytest.mark.parametrize("family", FAMILIES)
def test_state_dict_keys_never_change(family, snapshot):
    """Users' checkpoints depend on these. Never update this snapshot, except to add a net."""
    lines = []
    for net in FAMILIES[family]:
        keys = list(archdsl.check(net).flat.state_shapes)
        patterns = dict.fromkeys(
            re.sub(r"\.\d+\.", ".#.", key).rpartition(".")[0] for key in keys
        )
        digest = hashlib.sha256(" ".join(sorted(keys)).encode()).hexdigest()[:12]
        lines += [
            f"{net}: {len(keys)} keys, {digest}",
            *(f"  {each}" for each in patterns if net == FAMILIES[family][0]),
        ]
    assert "\n".join(lines) == snapshot
