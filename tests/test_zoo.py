"""The bundled nets against torchvision, and their keys against change."""

import hashlib
import re
from functools import partial

import pytest
import torch
import torchvision
from support.oracle import assert_same_weights, inputs_for, net_class, perturb

import archdsl
from archdsl.analysis.locate import bundled_nets
from archdsl.runtime.examples import relative_error, results
from archdsl.testing import counted_macs

CLASSIFIERS = [
    name
    for name in torchvision.models.list_models(torchvision.models)
    if not name.startswith(("swin", "maxvit"))
]
FAMILIES = {
    path.stem: [net for net, home in bundled_nets().items() if home == path]
    for path in bundled_nets().values()
}


def ours(name):
    return "alexnet_torchvision" if name == "alexnet" else name


def theirs(name):
    plain = (
        {"aux_logits": False, "init_weights": False}
        if name in ("googlenet", "inception_v3")
        else {}
    )
    return torchvision.models.get_model(name, **plain)


def calibrated(model, x):
    """With true statistics in its norms, the signal reaches the end of a freshly made net."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(x)
    return perturb(model).eval()


def test_all_73_are_there():
    assert len(CLASSIFIERS) == 73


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
    with torch.no_grad():
        expected = reference(x)
        assert relative_error(model(x), expected) <= 1e-4
    assert relative_error(expected[0], expected[1]) > 1e-2, (
        "the output hardly depends on the input"
    )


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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_source_runs_on_its_own_with_the_reported_shapes_and_macs(family):
    report = archdsl.check(FAMILIES[family][0])
    with torch.device("meta"):
        model = net_class(archdsl.emit(report.name))().eval()
    assert_same_weights(model, report)
    outputs = results(model(*inputs_for(report, device="meta")))
    assert [output.shape[1:] for output in outputs] == report.outputs
    assert counted_macs(model, report) == report.macs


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
