import json

import pydantic
import pytest
import torch

import archdsl
from archdsl.layers import registry
from archdsl.layers.arguments import Count
from archdsl.testing import check_layer

PLUGIN = """
import archdsl

@archdsl.register
class Halve(archdsl.Layer):
    dim: int = 1

    def output(self, x):
        return x.resized(x.features // 2)

    def module(self, x):
        return archdsl.Module("torch.nn.GLU", self.dim)
"""
TEXT = "net N(dim = 1) = [8] -> Halve(dim=dim) -> Linear(2)"


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "NAMES", set(registry.NAMES))
    monkeypatch.setattr(registry, "_BY_LOWER_NAME", dict(registry._BY_LOWER_NAME))


def test_an_entry_point_is_found_without_importing_torch(tmp_path, python):
    (tmp_path / "halving.py").write_text(PLUGIN)
    metadata = tmp_path / "halving-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: halving\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[archdsl.layers]\nhalving = halving\n")
    script = f"import archdsl, sys; print(archdsl.check(text={TEXT!r}).params, 'torch' in sys.modules)"
    assert python("-c", script).split() == ["10", "False"]


def test_a_spec_cannot_import_a_module(tmp_path, python):
    (tmp_path / "halving.py").write_text(PLUGIN)
    text = 'from "halving" import Halve\n[8] -> Halve'
    (problem,) = json.loads(
        python("-m", "archdsl", "check", "--json", "-e", text, status=1)
    )["diagnostics"]
    assert problem["code"] == "import"


def test_a_missing_plugin_is_wrong_usage(run):
    result = run("check", "lenet5", "--plugin", "nowhere")
    assert (result.exit_code, "nowhere cannot be imported" in result.stderr) == (
        2,
        True,
    )


@pytest.mark.usefixtures("own_registry")
def test_plain_fields_work_in_generated_source():
    exec(PLUGIN, {"__name__": "halving"})  # noqa: S102
    check_layer("Halve", [8], [4, 3])
    assert archdsl.load(text=TEXT).fc1.in_features == 4


@pytest.mark.usefixtures("own_registry")
def test_a_wrong_size_rule_is_caught():
    exec(PLUGIN.replace("// 2", "// 4"), {"__name__": "halving"})  # noqa: S102
    with pytest.raises(
        AssertionError, match=r"declares \[\(2,\)\], but its module has \[\(4,\)\]"
    ):
        check_layer("Halve", [8])


TWO_INPUTS = """
import archdsl

@archdsl.register
class Bilinear(archdsl.Layer):
    named_inputs = ("input2",)
    out: int

    def output(self, x, input2):
        return x.resized(self.out)

    def weights(self, x, input2):
        return {"weight": (self.out, x.features, input2.features), "bias": (self.out,)}

    def module(self, x, input2):
        return archdsl.Module("nn.Bilinear", x.features, input2.features, self.out)
"""


@pytest.mark.usefixtures("own_registry")
def test_a_layer_with_two_inputs_works_like_any_other():
    exec(TWO_INPUTS, {"__name__": "bilinear"})  # noqa: S102
    text = "Inputs(a=[3], b=[5]) → fused: Bilinear(out=2, input2=b)"
    report, model = archdsl.check(text=text), archdsl.load(text=text).eval()
    a, b = torch.randn(4, 3), torch.randn(4, 5)
    expected = torch.bilinear(a, b, model.fused.weight, model.fused.bias)
    assert (report.params, report.memory(1).weights) == (32, 128)
    assert "Bilinear" in archdsl.draw(report)
    for module in (model, archdsl.optimize(model, batch=4)):
        torch.testing.assert_close(module(a, b), expected)
    (problem,) = archdsl.check(text="[3] → Bilinear(out=2)").errors
    assert problem.message == "Bilinear needs the input `input2`"


@pytest.mark.usefixtures("own_registry")
def test_a_built_in_cannot_be_replaced():
    with pytest.raises(archdsl.UsageError, match="Conv is taken"):
        exec(PLUGIN.replace("Halve", "Conv"), {"__name__": "halving"})  # noqa: S102


def test_a_plugin_may_take_the_name_of_a_layer_outside_the_core(own_registry):
    @archdsl.register
    class GLU(archdsl.Layer):
        def module(self, x):
            return archdsl.Module("torch.nn.Tanh")

    assert archdsl.check(text="[8] → GLU").outputs == [(8,)]


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("2, rate=0.5", None),
        ("rate=0.5", "`out`"),
        ("0", "`out` of Picky must be a whole number of 1 or more, not 0"),
        ("2, rate=2.0", "`rate` of Picky must be less than 1"),
        ("2, rate=0.25", "`rate` of Picky must be no quarter"),
        ("7", "Picky: seven is unlucky"),
    ],
)
def test_pydantic_validates_the_fields_of_a_plugin(arguments, words):
    @archdsl.register
    class Picky(archdsl.Layer):
        positional = ("out",)

        out: Count
        rate: float = pydantic.Field(0.1, lt=1)

        @pydantic.field_validator("rate")
        @classmethod
        def no_quarter(cls, rate):
            if rate == 0.25:
                raise ValueError("no quarter")
            return rate

        @pydantic.model_validator(mode="after")
        def no_seven(self):
            if self.out == 7:
                raise ValueError("seven is unlucky")
            return self

        def module(self, x):
            return archdsl.Module("torch.nn.Dropout", self.rate)

    report = archdsl.check(text=f"[4] → Picky({arguments})")
    if words:
        assert words in report.errors[0].message
    else:
        assert report.layers[0].layer.arguments() == arguments
