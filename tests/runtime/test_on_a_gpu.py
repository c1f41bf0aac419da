"""Every job on a GPU gives what it gives on the CPU."""

import copy
import json

import numpy as np
import pytest
import torch
import torchvision
from support.causal_nets import CAUSAL, net_of
from support.equation_nets import NETS, built, fresh_inputs
from support.families import FAMILIES
from support.oracle import perturb

import archdsl
from archdsl.runtime import precision
from archdsl.runtime.examples import (
    SteadyNoise,
    comparable,
    example_inputs,
    relative_error,
    results,
)

pytestmark = pytest.mark.cuda
GPU = "cuda"


def error(found, expected):
    pairs = zip(results(found), results(expected), strict=True)
    return max(relative_error(*pair) for pair in pairs)


def on_gpu(tensors):
    return [x.to(GPU) for x in tensors]


def gradient(model, inputs):
    """That of all weights, as one vector."""
    with SteadyNoise(), precision.full():
        floats = [y for y in results(model(*inputs)) if y.requires_grad]
        loss = sum(y.square().mean() for y in floats)
        found = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return torch.cat([each.flatten() for each in found if each is not None])


def assert_all_forms_agree(on_cpu, model, inputs):
    given = on_gpu(inputs)
    with comparable():
        expected = on_cpu(*inputs)
        assert error(model(*given), expected) < 1e-3
    # Captured at full precision, the graph can be held to the same bound.
    with precision.full():
        fast = archdsl.optimize(model, batch=len(inputs[0]))
    with comparable():
        assert error(fast(*given), expected) < 1e-3
    trainable = archdsl.optimize(model, len(inputs[0]), training=True)
    assert error(gradient(trainable, given), gradient(on_cpu, inputs)) < 0.02
    return fast


def assert_captured(fast, graph):
    has_mixture = any(node.expert for node in graph)
    assert (fast.tuning.engine == "a CUDA graph") != has_mixture, fast.tuning


@pytest.mark.parametrize("net", FAMILIES)
def test_each_family(net):
    on_cpu = archdsl.load(net, **FAMILIES[net]).eval()
    model = archdsl.load(net, device=GPU, weights=on_cpu.state_dict(), **FAMILIES[net])
    graph = archdsl.check(net, **FAMILIES[net]).flat
    inputs = example_inputs(graph, 1, torch.device("cpu"), torch.float32)
    # Other values than `optimize` captures its graph with.
    inputs = [x.roll(1, -1) for x in inputs]
    if net == "vae":
        # A graph draws its own noise.
        assert_captured(archdsl.optimize(model), graph)
    else:
        assert_captured(assert_all_forms_agree(on_cpu, model, inputs), graph)


@pytest.mark.parametrize("name", NETS)
def test_equations(name):
    on_cpu = built(NETS[name])
    model = archdsl.load(text=NETS[name], device=GPU, weights=on_cpu.state_dict())
    fast = assert_all_forms_agree(on_cpu, model, fresh_inputs(NETS[name], 3))
    assert_captured(fast, archdsl.check(text=NETS[name]).flat)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("net", ["resnet18", "vit_b_16", "qwen3", "mamba", "crnn"])
def test_lower_precision(net, dtype):
    model = archdsl.load(net, device=GPU, **FAMILIES[net]).eval()
    graph = archdsl.check(net, **FAMILIES[net]).flat
    inputs = example_inputs(graph, 2, torch.device(GPU), torch.float32)
    fast = archdsl.optimize(model, batch=2, dtype=dtype)
    assert_captured(fast, graph)
    with torch.no_grad():
        assert error(fast(*inputs), model(*inputs)) < 0.05


def test_a_graph_draws_new_noise_at_each_call():
    fast = archdsl.optimize(archdsl.load("vae", device=GPU))
    x = torch.rand(1, 1, 28, 28, device=GPU)
    assert error(fast(x), fast(x)) > 1e-3


@pytest.mark.parametrize("name", CAUSAL)
def test_steps(name):
    model = perturb(archdsl.load(text=net_of([CAUSAL[name]], 11))).eval()
    x = torch.randn(3, 11, 8)
    with comparable():
        expected = model(x)
        step = archdsl.stepwise(model.to(GPU), 11)
        found = [step(each) for each in x.to(GPU).split([3, 1, 1, 4, 2], 1)]
    assert error(torch.cat(found, 1), expected) < 1e-3


@pytest.mark.parametrize("net", ["gpt2", "gemma3", "mamba", "mixtral"])
def test_generating(net):
    model = archdsl.load(net, dtype=torch.float64, **FAMILIES[net]).eval()
    ids = torch.randint(1000, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    expected = archdsl.generate(model, ids, 12, mask=mask)
    model.to(GPU)
    for prompt in (ids, ids.to(GPU), ids.tolist()):
        found = archdsl.generate(model, prompt, 12, mask=mask)
        assert torch.equal(found.cpu(), expected)
    drawn = archdsl.generate(model, ids, 12, temperature=1, top_p=0.9, top_k=50)
    assert not torch.equal(drawn.cpu(), expected)


@pytest.fixture
def resnet():
    return perturb(torchvision.models.resnet18()).eval().to(GPU)


def test_a_module_on_the_gpu_is_imported_and_gives_its_weights(resnet):
    spec = archdsl.from_module(resnet, (3, 64, 64))
    renamed = torch.nn.Sequential(torch.nn.Identity(), resnet)
    x = torch.randn(2, 3, 64, 64, device=GPU)
    for device, source in [(GPU, resnet), (GPU, renamed), ("cpu", renamed)]:
        model = archdsl.load(text=spec, device=device, weights=source)
        with comparable():
            assert error(model(x.to(device)), resnet(x)) < 1e-3


def test_a_module_of_the_users_is_captured(resnet):
    fast = archdsl.optimize(resnet, batch=2, input=(3, 64, 64))
    assert fast.tuning.engine == "a CUDA graph"
    for batch in (2, 3):
        x = torch.randn(batch, 3, 64, 64, device=GPU)
        assert error(fast(x), resnet(x)) < 0.01
        assert error(copy.deepcopy(fast)(x), resnet(x)) < 0.01


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "float16"])
def test_a_run_from_the_gpu_is_used_on_the_cpu(mode, python):
    def archdsl_(*arguments, **environment):
        return python("-m", "archdsl", *arguments, **environment)

    options = "--data", "digits", "--epochs", 3, "--precision", mode, "-o", "run"
    assert f" on {GPU}" in archdsl_("train", "lenet5", *options)
    here, on_cpu = (
        json.loads(archdsl_("eval", "run", "--data", "digits", "--json", **each))
        for each in ({}, {"CUDA_VISIBLE_DEVICES": ""})
    )
    assert on_cpu["accuracy"] > 0.9
    assert here["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.01)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("[4] → FC(16) → Linear(1)", lambda x: x.sum(1)),
        ("1×8×8 → CNN(8, 3, p=1) → BN → Conv(2, 1)", lambda x: (x[:, 0] > 0) * 1),
        ("Ids(8) → Embed(9, 16) → Res(Attention(2, causal=true)) → Linear(9)", None),
    ],
    ids=["numbers", "masks", "next token"],
)
def test_other_tasks_learn_and_predict(text, labels, python, tmp_path):
    random = np.random.default_rng(0)
    if labels:
        x = random.normal(size=(400, *archdsl.check(text=text).inputs[0])).astype("f")
    else:
        x = (random.integers(9, size=(400, 1)) + np.arange(8)) % 9
    np.savez(tmp_path / "data.npz", x=x, **({"y": labels(x)} if labels else {}))
    options = "--data", "data.npz", "--epochs", 10, "--lr", 0.02, "-o", "run"
    python("-m", "archdsl", "train", "-e", text, *options)
    scores = json.loads(python("-m", "archdsl", "eval", "run", *options[:2], "--json"))
    assert scores.get("r2", scores.get("accuracy")) > 0.9
    here, on_cpu = (archdsl.Predictor(tmp_path / "run", device=d) for d in (GPU, "cpu"))
    for predictor in (here, here.optimize(4)):
        assert error(predictor(x[:4]), on_cpu(x[:4])) < 0.01


def test_bench_uses_the_gpu(python):
    assert "CUDA graph" in python("-m", "archdsl", "bench", "resnet18")
