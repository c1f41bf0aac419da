"""AlexNet, VGG and ResNet against their paper and against torchvision."""

import pytest
import torch
import torchvision
from support.oracle import perturb

import archdsl

VGGS = [f"vgg{depth}{bn}" for depth in (11, 13, 16, 19) for bn in ("", "_bn")]
RESNETS = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]


def reference(net, **options):
    return torchvision.models.get_model(net.removesuffix("_torchvision"), **options)


@pytest.mark.parametrize("n", [5, 4])
def test_lrn_is_the_papers_formula(n):
    a = 300 * torch.rand(2, 9, 3, 3, dtype=torch.float64)
    expected = torch.empty_like(a)
    for i in range(9):
        window = a[:, max(0, i - n // 2) : i + (n - 1) // 2 + 1]
        expected[:, i] = a[:, i] / (2 + 1e-4 * (window**2).sum(1)) ** 0.75
    lrn = archdsl.load(text="[9, 3, 3] → LRN" if n == 5 else f"[9, 3, 3] → LRN({n})")
    torch.testing.assert_close(lrn(a), expected)
    torch.testing.assert_close(
        torch.nn.LocalResponseNorm(n, n * 1e-4, 0.75, 2)(a), expected
    )


@pytest.mark.parametrize("net", ["alexnet_torchvision", *VGGS, *RESNETS])
def test_torchvisions_state_dict_gives_its_outputs_and_gradients(net):
    theirs = perturb(reference(net)).eval()
    ours = archdsl.load(net, device="meta").eval()
    ours.load_state_dict(theirs.state_dict(), strict=True, assign=True)
    x = torch.randn(2, 3, 64, 64)
    outputs = [model(x) for model in (ours, theirs)]
    torch.testing.assert_close(
        *outputs, rtol=1e-4, atol=1e-4 * outputs[1].abs().max().item()
    )
    for output in outputs:
        output.square().mean().backward()
    for name, parameter in theirs.named_parameters():
        difference = (ours.get_parameter(name).grad - parameter.grad).abs().max()
        assert difference <= 1e-4 * parameter.grad.abs().max(), name


@pytest.mark.parametrize(
    "net", ["alexnet_torchvision", "vgg11_bn", "resnet18", "resnet50"]
)
def test_initialisation_is_of_torchvisions_kind(net):
    ours = archdsl.load(net)
    for name, expected in reference(net).named_parameters():
        found = ours.get_parameter(name)
        if expected.std() == 0:
            assert torch.equal(found, expected), name
        else:
            assert found.std().item() == pytest.approx(
                expected.std().item(), rel=4 / expected.numel() ** 0.5 + 0.01
            ), name
