"""How `archdsl import` gets from a name to a model, and what it says when it cannot."""

import sys
from pathlib import Path

import pytest
import torch

import archdsl
from archdsl.importing import finding

NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width, classes, options=None):
        super().__init__()
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        return self.fc(x)

def small():
    return Net(4, 2)

def mean(values):
    return sum(values) / len(values)

"""
WITH_CONSTANT = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=20):
        super().__init__()
        self.register_buffer("rates", torch.arange(20.0).sin(), persistent=False)
        self.up, self.down = nn.Linear(20, width), nn.Linear(width, width)

    def forward(self, x):
        return self.down(self.up(x * self.rates))
"""


@pytest.fixture
def importing(run, monkeypatch):
    """Writes files and imports from them, leaving none of them in this process."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def importing(files, *arguments):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        given = arguments if arguments[1:] else (*arguments, "--input", "4")
        result = run("import", *given)
        assert "site-packages" not in result.stderr and "<frozen" not in result.stderr
        return result

    before = set(sys.modules)
    yield importing
    for name in set(sys.modules) - before:
        known = vars(sys.modules[name])
        if str(Path.cwd()) in f"{known.get('__file__')}{known.get('__spec__')}":
            del sys.modules[name]


def test_arguments_are_literals(importing):
    name = "m.py:Net(4, classes=3, options={'a:b': [-1.0, None]})"
    assert "net Net = [4] → " in (text := importing({"m.py": NET}, name).stdout)
    assert archdsl.check(text=text).params == 15


def test_an_argument_may_call_a_name_of_the_file(importing):
    name = "m.py:Net(4, classes=round_up(mean([1, 4])))"
    files = {"m.py": NET + "from math import ceil as round_up\n"}
    assert archdsl.check(text=importing(files, name).stdout).params == 15


def test_time_first(importing):
    files = {"m.py": "from torch import nn\nnet = nn.TransformerEncoderLayer(8, 2, 16)"}
    assert "--time-first" in importing(files, "m.py:net", "--input", "[5, 8]").stderr
    result = importing(files, "m.py:net", "--input", "[5, 8]", "--time-first")
    assert archdsl.check(text=result.stdout).params == 600


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("m.py:Net(4)", "needs classes. Give Python literals, as in 'm.py:Net(4, cl"),
        ("m.py:Net(4, 2, size=1)", "Net takes width, classes and options"),
        ("m.py:Net(4, open('x', 'w'))", "m.py has no open"),
        ("m.py:Net(4, 1 + 1)", "1 + 1 is not a Python literal"),
        ("m.py:Net(**{'width': 1})", "is not a Python literal"),
        ("m.py:Net(4,", "cannot read the arguments"),
        ("m.py:Net(4, 'a')", "m.py:7: self.fc = nn.Linear(width, classes)"),
        ("m.py:Nett", "m.py has no Nett; its models are Net and small"),
        ("m.py", "as in m.py:NAME; its models are Net and small"),
        ("m.py:mean([1])", "not a float"),
        ("other.py:Net", "there is no file other.py"),
        ("torchvision.models:resnet19", "its models are resnet18"),
        ("nowhere:Net", "No module named 'nowhere'"),
        ("timm:resnet81", "did you mean resnet18"),
        ("net.onnx", "an ONNX model"),
        ("net.keras", "a Keras model"),
        ("net.pth", "a checkpoint"),
        ("book.ipynb:Net", "a notebook"),
        ("saved", "a TensorFlow model"),
    ],
)
def test_a_name_that_gives_no_model_is_explained(importing, name, said):
    files = {"m.py": NET, "book.ipynb": "{}", "saved/saved_model.pb": ""}
    result = importing(files, name)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("from torch.nn import Nothing", "m.py:18: from torch.nn import Nothing"),
        ("def (", "m.py:18: def ("),
        ("import flax.linen", "It uses Flax"),
        ("small = type('Model', (), {'__module__': 'keras.src'})", "a model of Keras"),
    ],
)
def test_a_file_that_gives_no_model_is_explained(importing, lines, said):
    assert said in importing({"m.py": NET + lines}, "m.py:small").stderr


STEP = "small()(torch.ones(1, 4)).sum().backward()"


@pytest.mark.parametrize(
    ("lines", "deed", "line"),
    [
        ("import argparse\nargparse.ArgumentParser().parse_args()", "command line", 19),
        ("import sys\ndef get():\n  return sys.argv[1]\nget()", "command line", 21),
        ("import sys\ntry: len(sys.argv)\nexcept: sys.exit()", "command line", 19),
        (f"open('data')\ndef fit():\n  {STEP}\nfor _ in 'ab': fit()", "trains", 21),
        (f"if small:\n  {STEP}", "trains", 19),
        ("torch.optim.SGD(small().parameters()).step()", "trains", 18),
        ("raise SystemExit(0)", "exits", 18),
    ],
)
def test_a_script_is_stopped_at_its_line(importing, lines, deed, line):
    result = importing({"m.py": f"{NET}{lines}\nopen('went on', 'w')"}, "m.py:small")
    for words in (deed, f"m.py:{line}: ", 'if __name__ == "__main__":'):
        assert words in result.stderr
    assert (result.exit_code, Path("went on").exists()) == (2, False)


def test_a_script_with_a_main_part_imports_and_sees_no_arguments(importing):
    lines = f"""import argparse, json, sys
parser = argparse.ArgumentParser()
assert json.dumps(sys.argv) == '["m.py"]'
if __name__ == "__main__":
    parser.parse_args()
    {STEP}"""
    assert importing({"m.py": NET + lines}, "m.py:small").exit_code == 0


@pytest.mark.parametrize("top", ["nets", "json", "my-nets.v2"])
@pytest.mark.parametrize("has_init", [True, False])
def test_relative_imports(importing, top, has_init):
    files = {
        f"{top}/parts.py": NET,
        f"{top}/deep/middle.py": "from ..parts import Net",
        f"{top}/deep/m.py": "from .middle import Net",
    }
    if has_init:
        files |= {
            f"{top}/__init__.py": "",
            f"{top}/deep/__init__.py": "from . import m",
        }
    result = importing(files, f"{top}/deep/m.py:Net(4, 2)")
    assert "expect params 10" in result.stdout, result.stderr


def test_several_inputs(importing):
    source = NET.replace("x):", "a, b):").replace("self.fc(x)", "self.fc(a) * b")
    given = "Inputs(a=[4], b=[2])"
    text = importing({"m.py": source}, "m.py:small", "--input", given).stdout
    assert archdsl.check(text=text).inputs == [(4,), (2,)]


def test_only_a_timm_model_brings_its_input(run):
    assert finding.find("timm:test_resnet").input == (3, 160, 160)
    result = run(
        "import", "timm:vit_tiny_patch16_224(depth=1, img_size=32, in_chans=1)"
    )
    assert archdsl.check(text=result.stdout).inputs == [(1, 32, 32)]
    assert "--input" in run("import", "torch.nn:ReLU").stderr


def test_a_broken_model_is_explained_in_its_own_terms_first(importing):
    result = importing({"m.py": NET}, "m.py:Net(5, 2)")
    said = result.stderr
    assert 0 <= said.find("m.py:10: return self.fc(x)") < said.find("error[claim]")
    assert result.exit_code == 1


def test_side_files_are_written_or_else_missed(importing):
    arguments = {"m.py": WITH_CONSTANT}, "m.py:Net", "--input", "20"
    alone = importing(*arguments)
    assert ".constants.safetensors" in alone.stderr
    assert alone.stdout.startswith("# This spec needs a .constants.safetensors")
    assert "a.constants.safetensors" in importing(*arguments, "-o", "a.arch").stderr
    assert torch.equal(archdsl.load("a.arch").rates, torch.arange(20.0).sin())


def test_on_the_meta_device_constants_keep_their_values(importing):
    arguments = "m.py:Net(3000)", "--input", "20", "--meta", "-o", "a.arch"
    assert "meta device" in importing({"m.py": WITH_CONSTANT}, *arguments).stderr
    assert torch.equal(archdsl.load("a.arch").rates, torch.arange(20.0).sin())
    assert finding.find("m.py:Net", 20, meta=True).model.up.weight.is_meta
    assert not torch.nn.Linear(1, 1).weight.is_meta


def test_on_the_meta_device_tied_weights_stay_tied(importing):
    lines = "net = small()\nnet.a = net.b = nn.Parameter(torch.ones(2))\nnet.c = net.a"
    Path("m.py").write_text(NET + lines)
    model = finding.find("m.py:net", 4, meta=True).model
    assert model.a is model.b is model.c and model.a.is_meta
