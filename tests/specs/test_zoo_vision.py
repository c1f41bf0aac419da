"""The image classifiers that need equations, against torchvision and timm."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from support.oracle import assert_same_logits, calibrated
from timm.models.nfnet import NormFreeBlock
from torchvision.models import maxvit
from torchvision.models import swin_transformer as swin

import archdsl
from archdsl.resources import bundled_nets
from archdsl.runtime.examples import relative_error

FROM_TIMM = [
    net
    for net, path in bundled_nets().items()
    if path.stem in ("convnext_v2", "nfnet", "resnest")
]


def images(*size, batch=2):
    return torch.randn(batch, 3, *size) + torch.randn(batch, 3, 1, 1)


def both_forms(net, size, reference, **overrides):
    """The net with the reference's weights, as it is loaded and as it is optimized."""
    weights = reference.state_dict()
    model = archdsl.load(net, input=(3, *size), weights=weights, **overrides)
    return model, archdsl.optimize(model, batch=2)


def with_sharp_attention(model):
    """Attention starts almost uniform, which would hide a wrong scale, offset or window."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("bias_table") or "cpb_mlp" in name:
                tensor.normal_(std=0.3 if "cpb_mlp" in name else 1)
            elif "qkv" in name:
                tensor.normal_(std=tensor.size(-1) ** -0.5)
            elif name.endswith("logit_scale"):
                tensor.uniform_(1, 3)
    return model


@pytest.mark.parametrize(
    ("net", "window", "unit", "merge"),
    [
        ("swin_t", 7, swin.SwinTransformerBlock, swin.PatchMerging),
        ("swin_v2_t", 8, swin.SwinTransformerBlockV2, swin.PatchMergingV2),
    ],
    ids=["v1", "v2"],
)
def test_swin_at_any_size(net, window, unit, merge):
    reference = swin.SwinTransformer(
        patch_size=[4, 4],
        embed_dim=32,
        depths=[2, 2, 6, 2],
        num_heads=[1, 2, 4, 8],
        window_size=[window, window],
        block=unit,
        downsample_layer=merge,
    )
    calibrated(with_sharp_attention(reference), images(32, 32))
    for module in reference.modules():
        if isinstance(module, swin.ShiftedWindowAttentionV2):
            # It is not learned, so it must not be perturbed.
            module.define_relative_position_bias_table()
    padded, one_row, one_column, one_window = (75, 131), (20, 150), (150, 20), (12, 12)
    whole_windows = (32 * window, 32 * window)
    models = both_forms(net, padded, reference, width=32)
    for size in (padded, whole_windows, one_row, one_column, one_window):
        assert_same_logits(models, reference, images(*size))


def test_swin_v2_lets_strong_scores_cross_the_seam_as_torchvision_does():
    """Its scale stops at 100, so scores reach ±100, and a penalty of 100 is not a mask."""
    text = """from "swin" import Windows, Cosine
    net N = [32, 4, 4] → ChannelsLast → Windows(Cosine, 2, 1)"""
    reference = swin.ShiftedWindowAttentionV2(32, [2, 2], [1, 1], 1)
    with torch.no_grad():
        reference.logit_scale.fill_(5)
        reference.qkv.weight.copy_(torch.cat([s * torch.eye(32) for s in (1, -1, 1)]))
    model = archdsl.load(text=text)
    model.windows1.attn.load_state_dict(dict(reference.named_parameters()))
    x = torch.randn(2, 1, 4, 4).sign() * torch.randn(32, 1, 1)
    x += 0.3 * torch.randn_like(x)
    assert relative_error(model(x), reference(x.permute(0, 2, 3, 1))) <= 1e-4


def test_maxvit():
    """torchvision's takes only the size that it was made for, but its weights suit others."""
    small, large = (
        maxvit.MaxVit((side, side), 32, 2, [32, 64, 128, 256], [2, 2, 5, 2], 32, 0.2)
        for side in (64, 128)
    )
    calibrated(with_sharp_attention(small), images(64, 64, batch=8))
    large.eval().load_state_dict(small.state_dict())
    models = both_forms("maxvit_t", (64, 64), small, width=32, window=2)
    assert_same_logits(models, small, images(64, 64))
    assert_same_logits(models, large, images(128, 128))


def small_nfnet(net):
    reference = timm.create_model(
        net, channels=(32, 64, 192, 192), stem_chs=16, group_size=16, num_features=384
    )
    for module in reference.modules():
        if isinstance(module, NormFreeBlock):
            torch.nn.init.uniform_(module.skipinit_gain, 1, 2)
    return reference


def strong_convnext(net, **sizes):
    reference = timm.create_model(net, **sizes)
    for name, tensor in reference.named_parameters():
        if ".grn." in name:
            torch.nn.init.normal_(tensor)
        elif tensor.dim() > 1:
            torch.nn.init.kaiming_normal_(tensor)
    return reference


@pytest.mark.parametrize(
    ("net", "make", "overrides"),
    [
        ("convnextv2_atto", strong_convnext, {}),
        (
            "convnextv2_tiny",
            partial(strong_convnext, dims=(8, 16, 32, 64)),
            {"width": 8},
        ),
        ("dm_nfnet_f0", small_nfnet, {"width": 16}),
        ("resnest14d", partial(timm.create_model, zero_init_last=False), {}),
    ],
    ids=["convnextv2_atto", "convnextv2_tiny", "dm_nfnet_f0", "resnest14d"],
)
def test_outputs_are_timms(net, make, overrides):
    reference = calibrated(make(net), images(64, 64, batch=8))
    models = both_forms(net, (64, 64), reference, **overrides)
    for size in [(64, 64), (75, 53)]:
        assert_same_logits(models, reference, images(*size))


@pytest.mark.download
def test_resnest_with_its_published_weights(from_hub, photograph):
    model = archdsl.load("resnest14d", weights=from_hub("timm/resnest14d.gluon_in1k"))
    reference = timm.create_model("resnest14d.gluon_in1k", pretrained=True).eval()
    assert relative_error(model(photograph), reference(photograph)) <= 1e-4


@pytest.mark.parametrize("net", FROM_TIMM)
def test_counts_and_input_sizes_are_timms(net):
    with torch.device("meta"):
        reference = timm.create_model(net)
    report = archdsl.check(net)
    assert report.params == sum(each.numel() for each in reference.parameters())
    assert report.flat.inputs[0].tensor.shape == reference.pretrained_cfg["input_size"]


@pytest.mark.parametrize("net", ["swin_s", "swin_v2_b", "maxvit_t"])
def test_drop_rates_are_torchvisions(net):
    with torch.device("meta"):
        reference = torchvision.models.get_model(net)
    expected = {
        round(each.p, 9)
        for each in reference.modules()
        if isinstance(each, torchvision.ops.StochasticDepth)
    }
    nodes = archdsl.check(net).layers
    assert {round(n.layer.p, 9) for n in nodes if n.kind == "DropPath"} == expected
