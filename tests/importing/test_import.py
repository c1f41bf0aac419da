from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.importing import Custom, chain_of, conv
from support.oracle import perturb
from torch import nn

import archdsl
from archdsl.diagnostics import Source
from archdsl.syntax.formatter import formatted


def in_place(m, x):
    y = m.a(x)
    y += x
    return y.relu_()


def halves_in_place(m, x):
    y = m.a(x)
    left, right = y[:, :2], y[:, 2:]
    return left.relu_() * right


def shuffled(m, x):
    left, right = x.chunk(2, dim=1)
    y = torch.cat((left, m.a(right)), 1)
    return (
        y.view(len(y), 2, 2, 8, 8).transpose(1, 2).contiguous().view(len(y), -1, 8, 8)
    )


def crossed(m, x):
    a = m.a(x)
    b = m.b(a)
    return (b + x) * (b - a)


@pytest.mark.parametrize(
    ("forward", "members", "chain"),
    [
        (
            lambda m, x: m.fc1(F.max_pool2d(F.relu(m.conv1(x)), 2).view(x.size(0), -1)),
            {"conv1": conv(), "fc1": nn.Linear(64, 2)},
            "CNN(4, 3, p=1) → MP(2) → Flatten → Linear(2)",
        ),
        (lambda m, x: x.sum((2, 3)), {"unused": nn.Identity()}, "GSP"),
        (
            halves_in_place,
            {"a": conv()},
            "a: Conv(4, 3, p=1) → Mul(Slice(0, 2) → ReLU, Slice(2))",
        ),
        (in_place, {"a": conv()}, "Res(a: Conv(4, 3, p=1)) → ReLU"),
        (
            lambda m, x: m.a(x.mean((2, 3))) / 4 - 1,
            {"a": nn.Linear(4, 2)},
            "GAP → a: Linear(2) → Affine(0.25) → Affine(1, add=-1)",
        ),
        (
            lambda m, x: x * m.a(x.mean((2, 3), keepdim=True)).sigmoid(),
            {"a": conv()},
            "Mul(Id, AdaptiveAP(1) → a: Conv(4, 3, p=1) → Sigmoid)",
        ),
        (
            shuffled,
            {"a": conv(2, 2)},
            "Concat(Slice(0, 2), Slice(2) → a: Conv(2, 3, p=1)) → Shuffle(2)",
        ),
        (
            lambda m, x: F.pad(x, (0, 1, 2, 2), "reflect"),
            {"a": nn.Identity()},
            'Pad([2, [0, 1]], mode="reflect")',
        ),
        (
            lambda m, x: m.a(m.a(x).tanh()),
            {"a": conv()},
            "a: Conv(4, 3, p=1) → Tanh → Reuse(a)",
        ),
        (
            lambda m, x: m.a(x.flatten(2).transpose(1, 2))[0][:, -1],
            {"a": nn.GRU(4, 3, batch_first=True)},
            "Tokens → a: GRU(3) → Select(-1)",
        ),
        (
            lambda m, x: {"y": m.a(x), "z": x.amax((2, 3))},
            {"a": conv()},
            "Outputs(y=a: Conv(4, 3, p=1), z=GMP)",
        ),
    ],
)
def test_functional_code(forward, members, chain):
    assert (
        chain_of(archdsl.from_module(Custom(forward, **members), input=(4, 8, 8)))
        == f"4×8×8 → {chain}"
    )


def test_a_graph_that_does_not_nest_gets_labels():
    model = Custom(crossed, a=conv(), b=conv())
    loaded = archdsl.load(
        text=archdsl.from_module(model, input=(4, 8, 8)), weights=model.state_dict()
    )
    x = torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(loaded(x), model(x))


def test_two_inputs_through_one_tower():
    tower = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    model = Custom(lambda m, a, b: (m.tower(a) - m.tower(b)).abs(), tower=tower)
    text = archdsl.from_module(model, input={"a": [4], "b": [4]})
    assert (
        "Sub(tower: (Linear(3) → Tanh → Linear(2)), b → Reuse(tower)) → Abs"
        in chain_of(text)
    )


def test_resnet152_is_short_and_keeps_its_names(snapshot):
    model = torchvision.models.resnet152()
    text = archdsl.from_module(model, input=(3, 64, 64))
    assert text == snapshot
    assert len(text.splitlines()) <= 40
    assert (
        archdsl.check(text=text).flat.state_shapes.keys() == model.state_dict().keys()
    )


@pytest.mark.parametrize(
    "name",
    [
        "alexnet",
        "convnext_tiny",
        "densenet121",
        "efficientnet_b0",
        "googlenet",
        "mnasnet0_5",
        "mobilenet_v3_small",
        "regnet_y_400mf",
        "shufflenet_v2_x0_5",
        "squeezenet1_1",
        "vit_b_32",
    ],
)
def test_torchvision_round_trips(name):
    model = perturb(
        torchvision.models.get_model(
            name, **({"init_weights": False} if name == "googlenet" else {})
        )
    )
    text = archdsl.from_module(
        model, input=(3, 224, 224) if name.startswith("vit") else (3, 64, 64)
    )
    running = [
        each for path, each in model.named_parameters() if not path.startswith("aux")
    ]
    assert archdsl.check(text=text).params == sum(each.numel() for each in running)
    assert (
        "# Left out, because they do not run in inference: aux1 and aux2." in text
    ) == (name == "googlenet")
    assert len(text.splitlines()) <= 60
    assert formatted(Source("", text)) == text
    assert archdsl.load_weights(archdsl.load(text=text), model).error < 1e-4


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(conv(), nn.BatchNorm2d(4))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    archdsl.from_module(model, input=(4, 8, 8))
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x: m.a(x).sort(1)[0], "no function for `sort`"),
        (lambda m, x: m.a(x) if x.sum() > 0 else x, "depends on data"),
        (lambda m, x: m.a(x) if x[0, 0, 0, 0] else x, "depends on data"),
        (lambda m, x: F.dropout3d(m.a(x), 0.1, m.training), "of another rank"),
        (lambda m, x: m.a(x)[x > 0].sum() * x, "indexing by a mask"),
    ],
)
def test_a_refusal_names_the_operation_and_its_line(forward, words):
    with pytest.raises(archdsl.ImportRefused, match=words) as raised:
        archdsl.from_module(Custom(forward, a=conv()), input=(4, 8, 8))
    assert f"test_import.py:{forward.__code__.co_firstlineno}: " in str(raised.value)


def test_a_refusal_lists_every_missing_operation():
    def forward(m, x):
        y = m.a(x).sort(1)[0]
        return torch.fft.fft(y.atan()).abs()

    with pytest.raises(archdsl.ImportRefused) as raised:
        archdsl.from_module(Custom(forward, a=conv()), input=(4, 8, 8))
    assert all(name in str(raised.value) for name in ["`sort`", "`atan`", "fft`"])


def test_the_proof_catches_what_the_trace_misreads():
    model = Custom(lambda m, x: m.a(x) / len(x), a=conv())
    with pytest.raises(archdsl.ImportRefused, match="computes something else"):
        archdsl.from_module(model, input=(4, 8, 8))


@pytest.mark.parametrize(
    ("forward", "members", "message"),
    [
        (
            lambda m, x: m.fc(x.flatten(1)),
            {"fc": nn.Linear(400, 2)},
            "the shape here is 256, not 400",
        ),
        (
            lambda m, x: m.fc(x.view(-1, 128)),
            {"fc": nn.Linear(128, 2)},
            "the shape here is 256, not 128",
        ),
        (lambda m, x: m.a(x), {"a": conv(3)}, "the shape here is 4×8×8, not 3×_×_"),
        (
            lambda m, x: m.a(x) + x,
            {"a": conv(4, 6)},
            "the branches of Res give 6×8×8 and 4×8×8",
        ),
        (
            lambda m, x: m.a(x),
            {"a": nn.Conv2d(4, 4, 9)},
            "the 9×9 kernel of Conv is larger than its 8×8 input",
        ),
    ],
)
def test_a_broken_model_imports_and_check_explains_it(forward, members, message):
    text = archdsl.from_module(Custom(forward, **members), input=(4, 8, 8))
    assert [each.message for each in archdsl.check(text=text).errors] == [message]


def test_the_command(run):
    Path("model.py").write_text(
        "from torch import nn\nprint('hello')\ndef Net():\n    return nn.Linear(4, 2)\n"
    )
    assert run("import", "model.py:Net", "--input", "4").stdout.endswith(
        "\nnet Net = [4] → Linear(2)\n  expect params 10\n"
    )
    broken = run("import", "model.py:Net", "--input", "5", "-o", "net.arch")
    assert (broken.exit_code, "the shape here is 5, not 4" in broken.stderr) == (
        1,
        True,
    )
    assert (
        "exists"
        in run("import", "model.py:Net", "--input", "4", "-o", "net.arch").stderr
    )
    assert run("import", "model.py:Other", "--input", "4").exit_code == 2
    assert "runs the model's Python" in " ".join(run("import", "--help").stdout.split())


def test_a_net_whose_untrained_values_would_overflow():
    units = [torchvision.models.resnet.BasicBlock(4, 4) for _ in range(12)]
    model = nn.Sequential(*units)
    for unit in units:
        nn.init.constant_(unit.conv1.weight, 100)
    assert not model.eval()(torch.ones(1, 4, 8, 8) * 1e10).isfinite().all()
    assert "BasicBlock^12" in archdsl.from_module(model, (4, 8, 8))
    assert model[5].bn1.running_var.eq(1).all()


def test_overflow_without_a_norm_is_named_as_such():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    nn.init.constant_(model[1].weight, 1e30)
    with pytest.raises(archdsl.ImportRefused, match="overflow at 1"):
        archdsl.from_module(model, [4])


def test_a_sequential_of_equal_blocks_loads_its_checkpoint_by_name():
    blocks = (torchvision.models.resnet.BasicBlock(4, 4) for _ in range(3))
    model, x = nn.Sequential(*blocks).eval(), torch.randn(1, 4, 8, 8)
    text = archdsl.from_module(model, (4, 8, 8))
    loaded = archdsl.load(text=text, weights=model.state_dict())
    torch.testing.assert_close(loaded(x), model(x))


def test_a_refused_embedding_is_not_renormalised():
    model = nn.Embedding(5, 8, max_norm=0.1)
    before = model.weight.clone()
    with pytest.raises(archdsl.ImportRefused, match="max_norm"):
        archdsl.from_module(model, "Ids(3)")
    assert torch.equal(model.weight, before)
