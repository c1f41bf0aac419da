"""Generated source: how it reads, and that its parameters still work."""

import ast
import inspect
import re
import subprocess
import sys
from itertools import product

import pytest
import torch
from support.oracle import (
    assert_agrees,
    assert_ruff_clean,
    checked_model,
    classes_in,
    net_class,
)
from support.paths import ROOT
from support.specs import report

import archdsl
from archdsl.helpers.attention import MultiHeadAttention
from archdsl.lower import generate
from archdsl.resources import bundled_nets

FAMILIES = list({path: net for net, path in reversed(bundled_nets().items())}.values())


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
    built_in = " ".join(re.findall(r"Built for (.*?), because", source, re.DOTALL))
    assert not re.search(r"=[\d\[]", built_in), "a number of the net was built in"
    if net.startswith(("resnet", "vgg")):
        assert len(source.splitlines()) <= 150


def test_the_source_of_each_family_passes_mypy(tmp_path):
    # To mypy, the result of calling a module is Any, and it finds no type for LSTM.forward in torch 2.11.
    options = '# mypy: disable-error-code="no-any-return, has-type"\n'
    for net in FAMILIES:
        (tmp_path / f"{net}.py").write_text(options + archdsl.emit(net), "utf-8")
    # With the project's strict settings, it shares the project's cache of torch's types.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"no issues found in {len(FAMILIES)} source files" in done.stdout, (
        done.stdout
    )


@pytest.mark.parametrize("net", FAMILIES)
def test_each_family_builds_every_class_in_its_source(net):
    classes = classes_in(archdsl.emit(net))
    with torch.device("meta"):
        modules = list(classes[-1]().modules())
    unused = [cls for cls in classes if not any(isinstance(m, cls) for m in modules)]
    assert unused == []


@pytest.mark.parametrize("net", FAMILIES)
def test_the_formatter_changes_only_the_layout(net):
    generated = generate(archdsl.check(net))
    program, source = map(ast.parse, (generated.program, generated.source))
    assert ast.dump(program) == ast.dump(source)


def test_load_starts_no_process(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert archdsl.load(text="[4] → Linear(77)").fc1.out_features == 77


@pytest.mark.parametrize(
    ("net", "present", "absent"),
    [
        ("gpt2", "is_causal", ["rope", "rotate", "kv_", "context", "mask", "dropout"]),
        ("bert_base", "attn_mask", ["rope", "kv_", "context", "causal"]),
        ("smollm2_135m", "class SmolLM2_135M(", ["context", "mask"]),
        ("efficientnet_b0", "cin=3, width=1.0", ["fused", "Fused", "(1 * "]),
    ],
)
def test_only_what_the_net_uses_is_emitted(net, present, absent):
    source = archdsl.emit(net)
    assert present in source
    assert [word for word in absent if word in source] == []


OPTIONS = {"kv_heads": 1, "causal": True, "rope": 100, "bias": False, "dropout": 0.5}


@pytest.mark.parametrize("inputs", [(), ("mask",), ("context",), ("context", "mask")])
def test_attention_without_its_unused_options_computes_the_same(inputs):
    tensors = {"context": torch.randn(2, 3, 6), "mask": torch.tensor([[1, 0, 1]] * 2)}
    x, sides = torch.randn(2, 3, 8), {name: tensors[name] for name in inputs}
    declared = {"context": ", context=Seq(3, 6)", "mask": ", mask=Ids(3)"}
    for chosen in product([False, True], repeat=len(OPTIONS)):
        options = {k: v for (k, v), on in zip(OPTIONS.items(), chosen) if on}
        if "context" in inputs and options.keys() & {"causal", "rope"}:
            continue
        given = [f"{k}={v}".lower() for k, v in options.items()]
        given += [f"{name}={name}" for name in inputs]
        head = "".join(declared[name] for name in inputs)
        text = f"Inputs(x=Seq(3, 8){head}) → Attention({', '.join(['2', *given])})"
        model = archdsl.load(text=text)
        whole = MultiHeadAttention(
            8, 2, context_dim=6 if "context" in inputs else None, **options
        )
        whole.load_state_dict(model.attn1.state_dict())
        torch.manual_seed(0)
        expected = whole(x, **sides)
        torch.manual_seed(0)
        torch.testing.assert_close(model(x, **sides), expected)


def test_a_block_stays_if_an_argument_of_the_net_can_switch_it_on():
    blocks = "block Big = Linear(9) → Linear(4)\nblock Unit(big) = Big if big → Tanh\n"
    assert "Big" not in archdsl.emit(text=f"{blocks}net N = [4] → Unit(false) → ReLU")
    text = f"{blocks}net N(big = false) = [4] → Unit(big) → ReLU"
    assert_agrees(net_class(archdsl.emit(text=text))(big=True), report(text, big=True))


def test_a_repeat_of_plain_layers(snapshot):
    text = "net N(depth = 3, c = 8) = 3×8×8 → (Conv(c, 3, p=1) → BN → ReLU)^depth → GAP"
    assert archdsl.emit(text=text) == snapshot
    model = checked_model(text, depth=2)
    assert [name for name, _ in model.named_children()] == [
        "conv1",
        "bn1",
        "conv2",
        "bn2",
    ]


def test_a_loop_in_forward_hides_no_tensor():
    checked_model(
        "net N(n = 2) = [4] → i: Linear(4) → fc: Tanh → Add(Linear(4), i, fc)^n → Add(Id, i, fc)"
    )


def test_a_reused_item_gets_no_comment_of_its_first_run():
    text = "2×9×9 → a: Conv(2, 3) → Reuse(a) → Tanh"
    assert (
        "x = self.a(x)  # 2×7×7\n        return torch.tanh(self.a(x))  # 2×5×5"
        in archdsl.emit(text=text)
    )


def test_the_classes_of_one_block_are_named_for_how_they_differ():
    text = "block C(k) = Conv(2, k, p=half)\nnet N = 3×9×9 → C(3) → C([1, 7])"
    names = [cls.__name__ for cls in classes_in(archdsl.emit(text=text))]
    assert names == ["C", "CPerAxis", "N"]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (
            "net N(n = 2) = 1×4×4 → FC(8)^n",
            "n=2, because `FC(8)^n` changes the kind of tensor between rounds.",
        ),
        (
            "block B(m) = FC(8)^m → Tanh\nnet N(n = 2) = 1×4×4 → B(n) → Tanh",
            "n=2, because `FC(8)^m` changes the kind of tensor between rounds.",
        ),
        (
            "net N(on = true) = [4] → Linear(3) if on → Linear(2)",
            "on=true, because `Linear(2)` is named after the number of layers before it.",
        ),
        (
            "net N(on = false) = [4] → Conv(3, 3) if on → Tanh",
            "on=false, because `Conv` is an error for other values.",
        ),
        (
            "block B = Linear(2) → Tanh\nnet N(side = 4) = 1×side×side → B → Tanh",
            "side=4, because `Linear(2)` needs a size that the constructor cannot compute.",
        ),
        (
            'net N(how = "tanh") = [4] → GELU(approx=how)',
            'how="tanh", because only numbers, flags, activations and lists of them can be arguments.',
        ),
    ],
)
def test_the_docstring_says_why_a_parameter_is_built_in(text, note):
    docstring = net_class(archdsl.emit(text=text)).__doc__
    assert f"Built for {note}" in " ".join(docstring.split())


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
