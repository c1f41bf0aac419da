"""The bundled nets that no library has, against references written from their papers."""

import pytest
import torch
from support.diffusion import DDPM, DiT
from support.oracle import perturb
from support.papers import GCN, PointNet, WaveNet

import archdsl
from archdsl.runtime.examples import named_results, relative_error

FULL_SIZE = {
    "ddpm_cifar10": lambda: DDPM(32, 128, [1, 2, 2, 2]),
    "ddpm_lsun": lambda: DDPM(256, 128, [1, 1, 2, 2, 4, 4]),
    "dit_xl_2": lambda: DiT(2, 1152, 28, 16),
    "dit_s_2": lambda: DiT(2, 384, 12, 6),
    "wavenet": WaveNet,
    "pointnet": PointNet,
    "gcn": GCN,
}
STEPS = torch.tensor([[0], [17], [999]])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def loaded(net, reference, **sizes):
    """The net with the reference's weights, which stand in the same order as its own."""
    model = archdsl.load(net, **sizes).eval()
    weights = perturb(reference).eval().state_dict().values()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return model


@pytest.fixture(params=["plain", "optimised"])
def form(request):
    return archdsl.optimize if request.param == "optimised" else lambda model: model


def assert_same_outputs(model, reference, *inputs):
    """For a batch, and for its first sample alone."""
    expected = named_results(reference(*inputs))
    for tensor in expected.values():
        assert relative_error(tensor[0], tensor[1]) > 1e-3, "the input hardly matters"
    # The two forms of GELU differ by less than `optimize` may.
    tolerance = 1e-4 if hasattr(model, "tuning") else 1e-5
    for batch in (len(inputs[0]), 1):
        found = named_results(model(*(each[:batch] for each in inputs)))
        assert found.keys() == expected.keys()
        for name, tensor in expected.items():
            assert relative_error(found[name], tensor[:batch]) <= tolerance


@pytest.mark.parametrize("net", FULL_SIZE)
def test_parameter_counts(net):
    with torch.device("meta"):
        reference = FULL_SIZE[net]()
    assert archdsl.check(net).params == sum(p.numel() for p in reference.parameters())


def test_ddpm(form):
    reference = DDPM(32, 32, [1, 2, 2, 2])
    model = form(
        loaded("ddpm_cifar10", reference, width=32, input="Inputs(image=3×8×8)")
    )
    for size in [(8, 8), (32, 24)]:
        assert_same_outputs(model, reference, torch.randn(3, 3, *size), STEPS)


def test_the_deeper_ddpm():
    reference = DDPM(256, 32, [1, 1, 2, 2, 4, 4])
    model = loaded("ddpm_lsun", reference, width=32)
    assert_same_outputs(model, reference, torch.randn(3, 3, 64, 32), STEPS)


def test_dit_from_a_checkpoint_with_its_authors_names(form):
    reference = perturb(DiT(2, 24, 2, 3, classes=10))
    checkpoint = reference.state_dict() | {"pos_embed": torch.zeros(1, 256, 24)}
    sizes = {"width": 24, "depth": 2, "heads": 3, "classes": 10}
    model = form(archdsl.load("dit_xl_2", weights=checkpoint, **sizes))
    labels = torch.tensor([[3], [10], [0]])
    for size in [(32, 32), (6, 10)]:
        assert_same_outputs(model, reference, torch.randn(3, 4, *size), STEPS, labels)


@pytest.mark.parametrize("net", ["ddpm_cifar10", "dit_xl_2"])
def test_a_diffusion_net_starts_by_predicting_no_noise(net):
    whole = torch.ones(2, 1, dtype=torch.long)
    if net == "dit_xl_2":
        model = archdsl.load(net, width=32, depth=1)
        assert not model(torch.randn(2, 4, 8, 8), whole, whole).any()
    else:
        assert not archdsl.load(net, width=32)(torch.randn(2, 3, 8, 8), whole).any()


def test_wavenet(form):
    sizes = {"classes": 12, "width": 8, "hidden": 10}
    reference = WaveNet(**sizes)
    model = form(loaded("wavenet", reference, input="Ids(600)", **sizes))
    for length in (600, 3):
        assert_same_outputs(model, reference, torch.randint(12, (3, length)))


def test_pointnet(form):
    sizes = {"classes": 5, "width": 8, "features": 32}
    reference = PointNet(**sizes)
    model = form(loaded("pointnet", reference, input="Seq(50, 3)", **sizes))
    for points in (50, 3):
        assert_same_outputs(model, reference, 10 * torch.randn(3, points, 3))


def test_pointnets_transform_starts_as_the_identity():
    transform = archdsl.load("pointnet", width=8)(torch.randn(2, 9, 3))["transform"]
    assert torch.equal(transform, torch.eye(8).expand(2, 8, 8))


def test_gcn_on_graphs_of_any_size(form):
    sizes = {"features": 6, "hidden": 5, "classes": 4}
    reference = GCN(**sizes)
    graph = "Inputs(nodes=Seq(20, 6), edges=Seq(20, 20))"
    model = form(loaded("gcn", reference, input=graph, **sizes))
    for nodes in (3, 20):
        edges = (torch.rand(3, nodes, nodes) < 0.3).triu(1).float()
        assert_same_outputs(
            model, reference, torch.randn(3, nodes, 6), edges + edges.mT
        )
