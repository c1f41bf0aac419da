import copy
import doctest
import gc
import importlib
import inspect
import pickle
import sys
import traceback

import networkx as nx
import pytest
import torch
from torch import nn

import archdsl
from archdsl.wiring import naming

SMALL = """block Unit(c) = Res(CNN(c, 3, p=1) → BN, shortcut=Conv(c, 1) if cin != c)
    net Small(classes = 3) = 2×8×8 → body: Unit(4)^2 → LRN → MP(2) → Linear(classes)"""


@pytest.fixture
def model():
    return archdsl.load(text=SMALL).eval()


@pytest.fixture
def x():
    return torch.randn(2, 2, 8, 8)


def test_check_and_emit_never_import_torch(python):
    script = """if True:
        import sys, archdsl
        from archdsl.cli import cli
        report = archdsl.check("resnet50")
        report.graph, str(report), archdsl.emit("alexnet"), archdsl.check(text="[4] → Res(Linear(2))")
        cli(["check", "alexnet"], standalone_mode=False)
        cli(["build", "alexnet"], standalone_mode=False)
        print("torch" in sys.modules or "pydantic" in sys.modules)"""
    assert python("-c", script).splitlines()[-1] == "False"


def test_the_graph_holds_every_layer_with_its_figures():
    report = archdsl.check("resnet18")
    graph = report.graph
    assert nx.is_directed_acyclic_graph(graph)
    assert list(graph) == [node.name for node in report.layers]
    assert sum(params for _, params in graph.nodes(data="params")) == report.params
    assert sum(macs for _, macs in graph.nodes(data="macs")) == report.macs
    assert set(graph.predecessors("layer2.0.res1")) == {
        "layer2.0.bn2",
        "layer2.0.downsample.1",
    }


@pytest.mark.parametrize("function", [archdsl.emit, archdsl.load])
def test_a_faulty_spec_raises_with_its_diagnostics(function):
    with pytest.raises(archdsl.SpecError, match="Sofmax") as raised:
        function(text="[4] → Sofmax")
    assert (
        pickle.loads(pickle.dumps(raised.value)).diagnostics[0].code == "unknown-name"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"spec": "resnet5"}, "did you mean resnet50"),
        ({"spec": "resnet"}, "resnet18, resnet34"),
        ({"spec": "resnet50", "clases": 3}, "did you mean classes"),
        ({"spec": "resnet50", "classes": object()}, "takes a finite number"),
        ({"spec": "[4] → Linear(2)"}, "text="),
        ({}, "either a spec"),
    ],
)
def test_wrong_requests_say_what_is_possible(arguments, words):
    with pytest.raises(archdsl.UsageError, match=words):
        archdsl.check(**arguments)


def test_deepcopy_gives_an_independent_model(model, x):
    twin = copy.deepcopy(model)
    assert type(twin) is type(model)
    assert torch.equal(twin(x), model(x))
    nn.init.zeros_(twin.fc1.weight)
    assert model.fc1.weight.any()


def test_a_pickle_opens_in_another_process(model, x, tmp_path, python):
    torch.save((model, model.body, x, model(x)), tmp_path / "saved.pt")
    script = """if True:
        import torch
        model, body, x, y = torch.load("saved.pt", weights_only=False)
        print(torch.allclose(model(x), y, atol=1e-6), body is model.body)"""
    assert python("-c", script).split() == ["True", "True"]


def test_hooks_on_blocks_and_layers_see_unchanged_tensors(model, x):
    seen = {}
    model.body[1].register_forward_hook(lambda _, __, y: seen.update(block=y))
    model.body[0].conv1.register_forward_hook(lambda _, __, y: seen.update(conv=y))
    model.body[1].conv1.register_full_backward_hook(
        lambda _, __, grads: seen.update(grad=grads[0])
    )
    model(x).sum().backward()
    assert seen["block"].shape == seen["grad"].shape == (2, 4, 8, 8)
    assert seen["conv"].min() < 0


def test_compile_export_and_fx_accept_the_model(model, x):
    expected = model(x)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected
    )
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)


def test_the_model_runs_the_emitted_source_and_shows_it(model):
    assert inspect.getsource(type(model)) in archdsl.emit(text=SMALL)
    with pytest.raises(RuntimeError) as raised:
        model(torch.randn(1, 5, 8, 8))
    assert "self.conv1(x)" in "".join(traceback.format_tb(raised.tb))


def test_generated_code_is_released_with_its_last_model():
    model = archdsl.load(text="[4] → Linear(123)")
    name = type(model).__module__
    assert name in sys.modules
    del model
    gc.collect()
    assert name not in sys.modules


def test_dtype_and_meta_device():
    model = archdsl.load(text=SMALL, dtype=torch.bfloat16)
    assert model(torch.randn(2, 2, 8, 8, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert torch.get_default_dtype() == torch.float32
    assert all(
        each.is_meta for each in archdsl.load("vgg19", device="meta").parameters()
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_cuda_is_a_clear_error():
    with pytest.raises(archdsl.DeviceError, match="no CUDA device is available"):
        archdsl.load("lenet5", device="cuda")


@pytest.mark.cuda
def test_weights_are_created_on_the_gpu():
    state = torch.get_rng_state()
    model = archdsl.load("resnet18", device="cuda")
    assert all(each.is_cuda for each in model.state_dict().values())
    assert torch.equal(state, torch.get_rng_state()), "the CPU drew random weights"


def test_reserved_labels_cover_this_version_of_pytorch(python):
    # In this process, transformers may have added to `nn.Module`.
    names = python("-c", "import torch; print(*dir(torch.nn.Sequential()))").split()
    public = {name for name in names if not name.startswith("_")}
    assert public <= naming.MODULE_ATTRIBUTES | naming.SEQUENTIAL_ATTRIBUTES


@pytest.mark.parametrize(
    ("answer", "command"),
    [
        (lambda: archdsl.sizes("lenet5"), "sizes lenet5"),
        (
            lambda: archdsl.fit("unet", "width", params=5e6),
            "fit unet --vary width --params 5M",
        ),
        (lambda: archdsl.diff("vgg11", archdsl.check("vgg13")), "diff vgg11 vgg13"),
        (lambda: archdsl.draw("lenet5", "volumes"), "draw lenet5 --style volumes"),
    ],
)
def test_each_function_answers_as_its_command_does(run, answer, command):
    assert str(answer()).strip() == run(*command.split()).stdout.strip()


def test_fmt_refuses_what_does_not_parse():
    with pytest.raises(archdsl.SpecError, match="never closed"):
        archdsl.fmt("[4] -> Linear(2")


@pytest.mark.parametrize("module", ["archdsl", "archdsl.api", "archdsl.testing"])
def test_the_examples_in_docstrings(module):
    assert doctest.testmod(importlib.import_module(module))[0] == 0
