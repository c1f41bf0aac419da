import pytest
from support.specs import error, kinds, report, said, weighted

import archdsl


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1 + 2 * 3", 7),
        ("-2^2 + 9", 5),
        ("2^-1 * 8", 4),
        ("7 // 2 + 7 % 2", 4),
        ("0.1 * 30", 3),
        ("round(2.5) + floor(1.9) + ceil(1.1) + int(1.9) + abs(-1)", 7),
        ("sqrt(16) + log(8, 2)", 7),
        ("sum(n * c for n, c in zip([1, 2], [3, 4, 5]))", 11),
        ("len([i for i in range(2, 9) for j in range(i) if j > 5])", 3),
        ("([1, 2] + [3] * 2)[1:][-1]", 3),
        (
            "[i * c for i, (_, c) in enumerate(reversed([(0, 5), (0, 6)]), start=1)][1]",
            10,
        ),
        ("min(3, 4) + max([1, 2])", 5),
        ("3 if 1 < 2 <= 2 and not (false or 1 == 2) else 4", 3),
        ("3 if true or 1 / 0 > 0 else 4", 3),
        ('3 if "a" != none else 4', 3),
    ],
)
def test_expressions_follow_python(expression, value):
    assert report(f"[1] → Linear({expression})").outputs == [(value,)]


def test_a_name_for_layers_gets_new_weights_at_each_use():
    assert report("let unit = Linear(4)\nnet N = [4] → unit → unit").params == 40


def test_a_function_may_have_defaults_locals_and_call_itself():
    text = "let f(n, by = 2) = 1 if n == 0 else by * f(m) where m = n - 1\nnet N = [1] → Linear(f(3))"
    assert report(text).outputs == [(8,)]


def test_cin_is_what_arrives_at_the_block():
    text = "block Wide(c = 2 * cin) = Linear(c) → Linear(cin)\nnet N = [3] → Wide"
    assert [node.shape for node in report(text).layers] == [(6,), (3,)]


def test_layers_and_blocks_can_be_passed_and_completed():
    text = (
        "block B(unit, act) = unit(4) → act\nnet N = [2] → B(Linear(bias=false), Tanh)"
    )
    assert (kinds(text), report(text).params) == ("Linear Tanh", 8)


def test_the_use_beats_the_legend_and_the_legend_beats_default():
    text = """default Conv(p=2, bias=false)
        net N = 1×9×9 → CNN(1, 3) → Conv(1, 3) → Conv(1, 3, p=0) where Conv(p=1)"""
    result = report(text)
    assert (result.sizes, result.params) == ([9, 11, 9], 27)


def test_a_legend_follows_unrolled_repeats_and_stays_in_its_definition():
    text = """block B = Linear(7)
        net N = [1] → (Linear → B)^2 → Linear where [Linear(c) for c in [2, 3]], Linear(5)"""
    assert [node.shape[0] for node in report(text).layers] == [2, 7, 3, 7, 5]


def test_a_files_own_name_wins_over_a_built_in():
    assert kinds("block Conv = Tanh\nnet N = [4] → Conv") == "Tanh"
    assert (
        "not defined here" in error("block B(relu) = relu\nnet N = [4] → relu").message
    )


def test_a_net_can_be_used_as_a_block():
    text = 'from "resnet" import resnet18\nnet N = 3×64×64 → body: resnet18(classes=4) → Linear(2)'
    assert report(text).params == archdsl.check("resnet18", classes=4).params + 10


def test_imports_look_beside_the_file_first_and_keep_their_own_defaults(tmp_path):
    (tmp_path / "resnet.arch").write_text(
        "default Linear(bias=false)\nblock Basic = Linear(4)"
    )
    (tmp_path / "net.arch").write_text(
        'from "resnet" import Basic\n[4] -> Basic -> Linear(1)'
    )
    result = archdsl.check(tmp_path / "net.arch")
    assert (result.name, result.params) == ("net", 21)


def test_an_import_cycle_is_named(tmp_path):
    (tmp_path / "a.arch").write_text('from "b" import B\nblock A = B\nnet N = [1] -> A')
    (tmp_path / "b.arch").write_text('from "a" import A\nblock B = Tanh')
    assert (
        "a.arch → b.arch → a.arch"
        in archdsl.check(tmp_path / "a.arch").errors[0].message
    )


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1×9×9 → (CNN(2, 1) → BN → DO)^2 → Linear(2)", "conv1 bn1 conv2 bn2 fc1"),
        ("1×9×9 → Conv(2, 1) → conv1: CNN(2, 1) → Conv(2, 1)", "conv2 conv1 conv3"),
        (
            "1×9×9 → a: (CNN(2, 1) → Id → 2×9×9 → (BN → DO)^2 → FC(2) → Linear(2))",
            "a.0 a.2 a.4 a.6 a.8",
        ),
        (
            "[2] → a: (Linear(2) → b: Linear(2) → BN if false → Linear(2))",
            "a.0 a.b a.2",
        ),
        (
            "[2] → a: (Res(LN → Linear(2)) → Linear(2)) → Res(Linear(2))",
            "a.0.ln1 a.0.fc1 a.1 fc1",
        ),
        (
            "block MyUnit = Linear(2)\nnet N = [2] → MyUnit → MyUnit^2",
            "my_unit1.fc1 my_unit2.0.fc1 my_unit2.1.fc1",
        ),
        ("block B = Linear(2)\nnet N = [2] → (B → Tanh)^2", "b1.fc1 b2.fc1"),
        ("block A = fc: Linear(2)\nblock B = A\nnet N = [2] → B → [2]", "fc"),
        ("block B = Linear(2)\nnet N = [2] → B → Tanh if false", "b1.fc1"),
    ],
)
def test_names_in_the_module(text, names):
    assert weighted(text) == names


@pytest.mark.parametrize(
    ("claim", "holds"),
    [
        ("params 1_010", True),
        ("params 1,010", True),
        ("params 1K", True),
        ("params 1.01K", True),
        ("params 1.00K", False),
        ("params 1011", False),
        ("macs 0.001M", True),
        ("macs 2K", False),
    ],
)
def test_expect_is_exact_or_rounded_to_the_digits_written(claim, holds):
    assert archdsl.check(text=f"[100] → Linear(10) expect {claim}").ok == holds


@pytest.mark.parametrize(
    "override", [{"classes": 10}, {"input": (3, 256, 256)}, {"input": "3x256x256"}]
)
def test_expect_is_skipped_under_an_override(override):
    result = archdsl.check("alexnet", **override)
    assert result.ok
    assert [outcome.status for outcome in result.expectations] == ["skipped"] * 2
    assert "skipped" in str(result)


def test_the_size_trace_follows_first_branches_while_there_is_a_map():
    text = "1×16×16 → MP(2) → Add(MP(4) → Up(2), MP(2)) → GAP → Reshape(1×1×1)"
    assert report(text).sizes == [16, 8, 2, 4]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("[4] → (Tanh, Linear(2))", "ambiguous", "side by side"),
        ("[4] → ReLU^2", "ambiguous", "Mul(Id, Id)"),
        ("[4] → (Linear(4) → Tanh) * 2", "layer-arithmetic", "A^n"),
        ("[4] → Linear(4)^-1", "type", "0 or more"),
        ("[4] → Linear(2.5)", "value", "round"),
        ("[4] → Linear(true)", "value", "whole number"),
        ("[4] → Linear(2, bias=1)", "value", "true or false"),
        ("[4] → Linear(2) if 1", "type", "true or false"),
        ("[4] → Linear(2 if true)", "type", "needs an `else`"),
        ("[4] → Linear(1 / 0)", "arithmetic", "divides by zero"),
        ("[4] → Linear([1][1])", "index", "outside"),
        ("[4] → Linear(2)(3)", "call", "already has"),
        ("[4] → Linear(2, baias=false)", "call", "bias"),
        ("3×8×8 → Conv(3, 64)", "input-size", "Conv(64, 3)"),
        ("3×8×8 → BN(3)", "input-size", "infers"),
        ("3×8×8 → CNN3", "unknown-name", "CNN^3"),
        ("3×8×8 → Pool", "unknown-name", "MP(k)"),
        ("[4] → Sofmax if false", "unknown-name", "Softmax"),
        ("1×3×224×224 → GAP", "input", "write 3×224×224"),
        ("28×28 → GAP", "input", "write 1×28×28"),
        ("Linear(2)", "input", "start with its input"),
        ("[4] → Add(Tanh if true, Id)", "ambiguous", "else Id"),
        ("[4] → Add([Linear(4) for i in range(2)], Id)", "ambiguous", "write *"),
        ("[4] → Res(Linear(4), Tanh)", "ambiguous", "shortcut=Tanh"),
        ("[4] → (a: Linear(4) → Tanh)^2", "label", "block"),
        ("[4] → forward: Linear(4)", "label", "nn.Module reserves"),
        ("[4] → class: Linear(4)", "label", "Python reserves"),
        ("[4] → a: Linear(4) → a: Linear(4)", "duplicate", "twice"),
        ("[4] → a: Linear(4) → Linear(4) → a", "unused", "Add(Id, label)"),
        ("[4] → Linear(4) where c = 3", "unused", "never used"),
        ("[4] → Linear^2 where Linear(4), Linear(bias=false)", "legend", "no size"),
        ("net N(c) = [4] → Linear(c)", "call", "needs a default"),
        ("block B(c) = Linear(c)\nnet N = [4] → B", "call", "needs `c`"),
        ("let a = a + 1\nnet N = [4] → Linear(a)", "recursion", "itself"),
        ('from "resnet" import Basik\n[4] → Tanh', "import", "Basic"),
        ("[4] → Linear(2) → [_, _]", "claim", "2, not _×_"),
    ],
)
def test_refusals(text, code, words):
    found = error(text)
    assert (found.code, words in said(found)) == (code, True), found
