"""Generated source: how it reads, and that its parameters still work."""

import ast
import inspect

import pytest
from support.oracle import assert_agrees, assert_ruff_clean, checked_model, net_class
from support.specs import report

import archdsl
from archdsl.analysis.locate import bundled_nets


@pytest.mark.parametrize("net", ["alexnet", "resnet50", "vgg16_bn"])
def test_source(net, snapshot):
    assert archdsl.emit(net) == snapshot


@pytest.mark.parametrize("net", bundled_nets())
def test_every_bundled_net_is_clean_and_needs_only_torch(net):
    source = archdsl.emit(net)
    assert_ruff_clean(source)
    nodes = [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    modules = {
        (getattr(node, "module", None) or node.names[0].name).split(".")[0]
        for node in nodes
    }
    assert modules <= {"torch", "math", "collections", "functools", "typing"}
    assert "Built for" not in source, "a parameter of the net was not kept"
    if net.startswith(("resnet", "vgg")):
        assert len(source.splitlines()) <= 150


def test_depth_does_not_lengthen_the_source():
    assert len(archdsl.emit("resnet152").splitlines()) == len(
        archdsl.emit("resnet50").splitlines()
    )
    assert len(archdsl.emit(text="3×4×4 → FC(8)^5000 → Linear(2)").splitlines()) < 40


@pytest.mark.parametrize(
    ("text", "others"),
    [
        (
            "net N(depth = 2, width = 8) = [4] → FC(width)^depth → Linear(2)",
            {"depth": 0, "width": 3},
        ),
        (
            "net N(widths = [8, 6]) = [4] → [FC(c) for c in widths] → Linear(2)",
            {"widths": (3, 5, 7)},
        ),
        (
            "net N(bn = false) = 1×8×8 → (Conv(2, 3) → BN if bn)^2 → Linear(2)",
            {"bn": True},
        ),
        (
            "net N(size = 12, k = 3) = 1×size×size → Conv(2, k, s=2) → Linear(2)",
            {"size": 9, "k": 2},
        ),
        (
            "net N(on = false) = [4] → a: [((LN → FC(2)) if on → Id)^3 for i in range(5)]",
            {"on": True},
        ),
        ("net N(skip = true) = [4] → Res(Linear(4), when=skip)", {"skip": False}),
        (
            "block Grow(k) = Concat(Id, CNN(k, 1))\nnet N(n = 2, k = 3) = 2×4×4 → Grow(k)^n → Conv(2, 1)",
            {"n": 4, "k": 5},
        ),
        (
            (
                "let even(v) = 2 * ceil(v / 2)\n"
                "net N(scale = 1.0) = [4] → Linear(c) → Linear(c) where c = even(5 * scale)"
            ),
            {"scale": 0.5},
        ),
        (
            (
                "block Deep(n) = Linear(2^n) → Res(Deep(n - 1) → Linear(2^n)) if n > 0\n"
                "net N(n = 1) = [4] → Deep(n)"
            ),
            {"n": 3},
        ),
    ],
)
def test_parameters_stay_constructor_arguments(text, others):
    source = archdsl.emit(text=text)
    assert_ruff_clean(source)
    checked_model(text)
    assert_agrees(net_class(source)(**others), report(text, **others))


@pytest.mark.parametrize(
    "body",
    [
        "(a: (BN → [Conv(c, 1) for c in widths]) if deep) → b: (Concat(Conv(2, 1), Id) → BN)",
        "a: Concat(b: [Concat(Id, Conv(c, 1)) → Concat(Id, Conv(c, 1)) for c in widths], Id) → BN",
    ],
)
def test_a_width_that_a_loop_tracks_is_not_read_where_it_is_unset(body):
    text = f"net N(deep = true, widths = [2, 4]) = 3×4×4 → {body}"
    model = checked_model(text)
    if "deep" in inspect.signature(type(model)).parameters:
        assert_agrees(type(model)(deep=False), archdsl.check(text=text, deep=False))


def test_a_parameter_that_cannot_be_kept_is_fixed_and_named():
    text = "net N(depth = 2, c = 3) = 1×4×4 → FC(8)^depth → Linear(c)"
    model = checked_model(text, depth=3)
    assert list(inspect.signature(type(model)).parameters) == ["c"]
    assert "Built for depth=3" in type(model).__doc__


def test_uses_that_differ_only_in_values_share_one_class():
    text = """block Unit(c, k, act = ReLU) = Conv(c, k) → act
        net N = 1×9×9 → Unit(2, 3) → Unit(4, [1, 3], act=Id) → Unit(2, 1, act=LeakyReLU(0.2))"""
    checked_model(text)
    assert archdsl.emit(text=text).count("\nclass ") == 2


def test_names_that_python_or_the_source_uses_do_not_clash():
    text = """block Tensor(self, nn, lambda, x = 1, range = 2) =
          F: Linear(self + nn) → Res(Linear(lambda)^range) → Affine(x)
        block kaiming(l) = torch: Linear(l, init=xavier) → y: Tanh → Add(torch, y)
        net nn(training = 2, F = 1) = [4] → Tensor(training, F, 3) → kaiming(2) → Affine(training)"""
    checked_model(text)
    assert_ruff_clean(archdsl.emit(text=text))
