"""What is built for release holds all that archdsl needs, and needs only what it declares."""

import ast
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hatchling import build
from support.paths import ROOT

import archdsl


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel built from the sdist, unpacked."""
    folder = tmp_path_factory.mktemp("release")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        with tarfile.open(folder / build.build_sdist(str(folder))) as sdist:
            sdist.extractall(folder / "source", filter="data")
        patch.chdir(next((folder / "source").iterdir()))
        with zipfile.ZipFile(folder / build.build_wheel(str(folder))) as wheel:
            wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_works_outside_the_checkout_without_extras(installed, python):
    script = """if True:
        import sys
        extras = "numba openvino onnx pygls vl_convert accelerate torchvision PIL sklearn matplotlib"
        sys.modules.update(dict.fromkeys(extras.split()))
        import archdsl, torch
        from archdsl.runtime.weights.maps import bundled_maps
        fast = archdsl.optimize(archdsl.load("lenet5"))
        print(archdsl.__file__, fast(torch.zeros(1, 1, 32, 32)).numel(), "hf_gpt2" in bundled_maps())
        print(archdsl.draw("lenet5").count("<svg"), "<table" in archdsl.check("lenet5")._repr_html_())"""
    assert python("-c", script, PYTHONPATH=str(installed)).split() == [
        str(installed / "archdsl" / "__init__.py"),
        "10",
        "True",
        "1",
        "True",
    ]


@pytest.mark.parametrize(
    ("command", "package", "extra"),
    [
        ("build lenet5 --emit onnx -o net.onnx", "onnxscript", "onnx"),
        ("draw lenet5 -o net.png", "vl_convert", "draw"),
        ("lsp", "pygls", "lsp"),
        ("train lenet5 --data digits -o run", "accelerate", "train"),
        ("eval run --data digits", "torchmetrics", "train"),
    ],
)
def test_a_command_names_the_extra_that_it_needs(
    run, monkeypatch, command, package, extra
):
    monkeypatch.setitem(sys.modules, package, None)
    result = run(*command.split())
    assert (result.exit_code, f"`{extra}` extra" in result.stderr) == (2, True)


def test_no_two_classes_have_one_name():
    names = Counter(
        node.name
        for path in Path(archdsl.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
