import json
import subprocess
import sys
from pathlib import Path

import pytest

import archdsl

FAULTY = "[4] -> Linear(2) -> [3]"


@pytest.mark.parametrize(
    "arguments",
    [["alexnet"], ["alexnet", "--verbose"], ["resnet50"], ["vgg16_bn"]],
    ids=" ".join,
)
def test_table(run, snapshot, arguments):
    assert run("check", *arguments).stdout == snapshot


@pytest.mark.parametrize("net", ["resnet50", "vgg19_bn", "resnet18_textbook"])
@pytest.mark.parametrize("unfold", [False, True])
def test_the_rows_add_up_to_the_totals(net, unfold):
    from archdsl.analysis.rows import rows

    report = archdsl.check(net)
    listed = list(rows(report.flat, unfold))
    assert sum(row.params or 0 for row in listed) == report.params
    assert sum(row.macs or 0 for row in listed) == report.macs


def test_json(run):
    (net,) = json.loads(run("check", "--json", "AlexNet").stdout)["nets"]
    assert (net["ok"], net["inputs"], net["outputs"]) == (
        True,
        [[3, 227, 227]],
        [[1000]],
    )
    first = {
        "name": "conv1",
        "kind": "Conv",
        "shape": [96, 55, 55],
        "params": 34944,
        "macs": 105415200,
    }
    assert first.items() <= net["layers"][0].items()


def test_overrides(run):
    text = 'net N(c = 2, act = ReLU, mode = "nearest") = 1×4×4 → Conv(c, 1) → act → Up(2, mode=mode)'
    settings = [
        "--set",
        "c=2*3",
        "--set",
        "act=LeakyReLU(0.2)",
        "--set",
        "mode=bilinear",
    ]
    (net,) = json.loads(
        run("check", "--json", "-e", text, "--input", "3x5x5", *settings).stdout
    )["nets"]
    assert net["outputs"] == [[6, 10, 10]]
    assert [layer["arguments"] for layer in net["layers"][1:]] == [
        "slope=0.2",
        'scale=2, mode="bilinear"',
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["check", "-e", FAULTY], 1, "error[claim]"),
        (["build", "-e", FAULTY], 1, "error[claim]"),
        (["check", "missing.arch"], 2, "there is no file missing.arch"),
        (["check"], 2, "there is no .arch file here"),
        (["check", "alexnet", "--set", "classes"], 2, "NAME=VALUE"),
        (["check", "alexnet", "--set", "classes=ten"], 2, "`ten`"),
        (["check", "alexnet", "--input", "3x"], 2, "input cannot be used"),
        (["check", "alexnet", "--input", "224x224x3"], 1, "channels-last"),
        (["build", "resnet"], 2, "resnet18, resnet34"),
        (["build", "lenet5", "-o", "net.arch"], 2, "name of a spec"),
    ],
)
def test_exit_status(run, arguments, status, words):
    result = run(*arguments)
    assert (result.exit_code, words in result.stderr) == (status, True), result.stderr


def test_a_file_that_is_not_utf8_is_named_as_such(run):
    Path("net.arch").write_text("[4] → Tanh", encoding="utf-16")
    result = run("check", "--json", "net.arch")
    assert result.exit_code == 2
    assert "save it as UTF-8" in json.loads(result.stdout)["diagnostics"][0]["message"]


def test_standard_input_and_a_net_within_a_file(run):
    text = "net A = [4] -> Linear(1)\nnet B = [4] -> Linear(2)"
    Path("two.arch").write_text(text)
    for arguments, names in [(["-"], ["A", "B"]), (["two.arch:B"], ["B"])]:
        nets = json.loads(run("check", "--json", *arguments, stdin=text).stdout)["nets"]
        assert [net["name"] for net in nets] == names


def test_without_a_spec_everything_under_specs_is_built(run):
    Path("specs/more").mkdir(parents=True)
    Path("specs/one.arch").write_text("[4] -> Linear(1)")
    Path("specs/more/two.arch").write_text(
        "net A = [4] -> Linear(1)\nnet B = [4] -> Linear(2)"
    )
    Path("elsewhere.arch").write_text(FAULTY)
    assert run("check").exit_code == run("build").exit_code == 0
    assert sorted(path.name for path in Path("generated").iterdir()) == [
        "a.py",
        "b.py",
        "one.py",
    ]


@pytest.mark.parametrize(("emit", "name"), [("torch", "net.py"), ("onnx", "net.onnx")])
def test_build_replaces_only_its_own_unedited_file(run, emit, name):
    def build(width, *options):
        spec = f"[4] → Linear({width})"
        return run("build", "-e", spec, "--emit", emit, "-o", name, *options)

    build(2)
    first = Path(name).read_bytes()
    assert (build(3).exit_code, Path(name).read_bytes() == first) == (0, False)
    for theirs in (first.replace(b"i", b"j", 1), first + b"\n# mine", b"mine"):
        Path(name).write_bytes(theirs)
        refused = build(3)
        assert (refused.exit_code, "--force" in refused.stderr) == (2, True)
        assert Path(name).read_bytes() == theirs
    assert (build(3, "--force").exit_code, Path(name).read_bytes() == theirs) == (
        0,
        False,
    )


def test_build_knows_its_file_with_other_line_ends(run):
    source = run("build", "lenet5").stdout
    Path("net.py").write_bytes(source.replace("\n", "\r\n").encode())
    assert run("build", "alexnet", "-o", "net.py").exit_code == 0


def test_building_all_writes_nothing_if_one_file_was_edited(run):
    Path("nets.arch").write_text("net A = [4] -> Tanh\nnet B = [4] -> Tanh")
    Path("generated").mkdir()
    Path("generated/b.py").write_text("mine")
    assert run("build").exit_code == 2
    assert [path.read_text() for path in Path("generated").iterdir()] == ["mine"]


@pytest.mark.parametrize("output", ["net.txt", "link.py", "imported.py"])
def test_build_never_replaces_a_spec(run, output):
    Path("parts.arch").write_text("block B = Tanh")
    Path("net.txt").write_text('from "parts" import B\nnet N = [4] -> B')
    Path("link.py").symlink_to("net.txt")
    Path("imported.py").symlink_to("parts.arch")
    before = Path(output).read_text()
    assert run("build", "net.txt", "-o", output, "--force").exit_code == 2
    assert Path(output).read_text() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", [["build", "lenet5"], ["check", "lenet5"], ["--help"]]
)
def test_a_full_disk_behind_the_output_is_one_line(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "archdsl", *arguments],
            stdout=full,
            stderr=subprocess.PIPE,
            check=False,
            text=True,
        )
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write the output: No space left on device\n",
    )


def test_a_failed_build_leaves_the_old_file(run):
    Path("net.py").write_text("old")
    assert run("build", "-e", FAULTY, "-o", "net.py").exit_code == 1
    assert Path("net.py").read_text() == "old"


def test_built_source_runs_on_its_own(run, python):
    run("build", "lenet5", "--emit", "torch", "-o", "net.py")
    assert Path("net.py").read_text("utf-8") == run("build", "lenet5").stdout
    assert python("net.py").strip() == "torch.Size([1, 10])"


def test_output_survives_a_console_without_arrows(python):
    assert "227->55->27->13->6" in python(
        "-m", "archdsl", "check", "alexnet", PYTHONIOENCODING="ascii"
    )


def test_control_characters_in_a_spec_never_reach_the_terminal(run):
    result = run("check", "-e", '[4] → GELU(approx="\x1b]0;title\x07") # \x1b[2J')
    assert result.exit_code == 1
    assert not set(result.output) & {"\x1b", "\x07"}


def test_list(run):
    rows = [line.split() for line in run("list").stdout.splitlines()]
    assert [
        "alexnet",
        "alexnet.arch",
        "3×227×227",
        "62,378,344",
        "1,135,256,096",
        "classes",
    ] in rows
