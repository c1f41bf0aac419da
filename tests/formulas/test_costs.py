import json
import math

import pytest

import archdsl
from archdsl.formulas import counting
from archdsl.resources import bundled_nets

ONE_OF_EACH_FAMILY = sorted(
    {path: name for name, path in bundled_nets().items()}.values()
)


def figures(costs, **values):
    """Evaluates the text that users get."""
    names = vars(math) | values
    outputs = [tuple(eval(size, names) for size in shape) for shape in costs.outputs]
    return eval(costs.params, names), eval(costs.macs, names), outputs


def checked(*spec, **options):
    report = archdsl.check(*spec, **options)
    return report.params, report.macs, report.outputs


def test_gpt2_in_its_width_and_depth(run):
    text = run("costs", "gpt2", "--in", "width,depth").stdout
    assert text.startswith(
        "Parameters  12·depth·width² + 13·depth·width + 51,283·width\n"
    )
    assert json.loads(
        run("costs", "gpt2", "--in", "depth", "--set", "width=24", "--json").stdout
    ) == {
        "params": "7224*depth + 1230792",
        "macs": "57409536*depth + 1235116032",
        "outputs": [["1024", "50257"]],
    }
    latex = run("costs", "gpt2", "--input", "Ids(T)", "--format", "latex").stdout
    assert (
        r"\textrm{MACs} &= 18{,}432 \cdot T^{2} + 123{,}532{,}032 \cdot T \\" in latex
    )


def test_a_size_keeps_its_floor():
    costs = archdsl.costs(
        archdsl.check(text="3×227×227 → Conv(96, 11, s=4)"), input="[3, H, W]"
    )
    assert costs.outputs == [["96", "(H - 11) // 4 + 1", "(W - 11) // 4 + 1"]]
    assert costs.macs == "34848*((H - 11) // 4 + 1)*((W - 11) // 4 + 1)"


@pytest.mark.parametrize(
    "net", ["alexnet", "googlenet", "resnet18", "shufflenet_v2_x1_0", "vgg11"]
)
def test_bundled_nets_in_the_size_of_the_image(net):
    costs = archdsl.costs(net, input="3×H×W")
    for height, width in [(231, 500), (1000, 263)]:
        assert figures(costs, H=height, W=width) == checked(
            net, input=(3, height, width)
        )


@pytest.mark.parametrize("net", ONE_OF_EACH_FAMILY)
def test_every_family_has_formulas(net):
    costs, report = archdsl.costs(net), archdsl.check(net)
    values = report.circuit.arguments
    assert figures(costs, **values) == checked(net)
    assert bool(costs.variables) == any(type(x) is int for x in values.values())


@pytest.mark.parametrize(
    "body",
    [
        "Conv(c, 3, p=1)^n",
        "Concat(Id, Conv(c, 3, p=1))^n → Linear(c)",
        "[Conv(c * (i + 1), 1) for i in range(n)]",
        "Wider^n → [Concat(Id, Conv(i + c, 1)) for i in range(n)]",
        "[Conv(c * 2^i, 1) for i in range(n)]",
        "[Res(Conv(cin_of(i), 1) → Conv(3, 1)) for i in range(2, n + 3)]",
        "[Conv(c, 3, s=2 if i == 0 else 1, p=1) for i in range(n)]",
        "[Conv(3, 3, p=1, d=1, bias=true) if i % 2 == 0 else Conv(3, 3, p=half) for i in range(n)]",
        "Conv(c, 1) → Res(Conv(8, 1), shortcut=Conv(8, 1) if c != 8) → MP(n, ceil=true)",
        "Conv(max(8, round(c * 0.35)), 1) → a: Conv(2 * c, 1) → Conv(2 * c, 3, g=2 * c) → GAP → Linear(n)",
        "Tokens → Linear(2 * c) → b: Attention(2) → Reuse(b) → MoE(FC(c) → Linear(4), n + 1, n)",
        "Tokens → LSTM(c, bidirectional=true) → t: Id → (t @ t.T) → Linear(n)",
    ],
)
def test_formulas_hold_far_from_where_they_were_compared(body):
    text = f"""let cin_of(i) = 3 * i + 1
        block Wider = Conv(2 * cin + 1, 1)
        net N(n = 3, c = 4) = 3×16×16 → {body}"""
    costs = archdsl.costs(archdsl.check(text=text), "n", "c")
    for n, c in [(1, 1), (2, 8), (15, 77)]:
        assert figures(costs, n=n, c=c) == checked(text=text, n=n, c=c)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "net N(n = 3) = [4] → [FC(8 if i < 900 else 9) for i in range(n)]",
            "because `[FC(8 if",
        ),
        ("net N(n = 3) = 1×64×64 → (Conv(2, 1) → MP(2))^n", "MP(2)"),
        ("net N(n = 3) = [4] → Linear(n) → [3]", "`[3]` fails at other values"),
    ],
)
def test_the_place_that_prevents_a_formula_is_named(text, words, run):
    result = run("costs", "-e", text, "--in", "n")
    assert result.exit_code == 1
    assert "there is no formula in n" in result.stderr
    assert words in result.stderr


def test_parameters_without_a_formula_are_held_and_named():
    costs = archdsl.costs("unet")
    assert (costs.held, "width" in costs.variables) == ({"depth": 4}, True)
    assert "This is for depth=4" in costs.text()


def test_a_wrong_formula_is_never_shown(monkeypatch):
    layer = counting.Tally._layer
    monkeypatch.setattr(counting.Tally, "_layer", lambda *given: layer(*given) + 1)
    with pytest.raises(archdsl.SpecError, match="costs otherwise"):
        archdsl.costs("lenet5", "classes")


def test_an_unknown_variable_is_refused():
    with pytest.raises(
        archdsl.UsageError, match="no numeric parameter 'H'; there is classes"
    ):
        archdsl.costs("lenet5", "H")


def test_neither_torch_nor_sympy_is_imported_without_need(python):
    script = """if True:
        import sys, archdsl
        archdsl.compare("lenet5")
        assert "sympy" not in sys.modules
        archdsl.costs("lenet5")
        assert "torch" not in sys.modules"""
    python("-c", script)
