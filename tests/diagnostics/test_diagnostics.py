"""Every code, how faults are told apart, and the warnings."""

import re
from pathlib import Path

import pytest
from support.paths import ROOT
from support.specs import error, report, said

import archdsl
from archdsl.diagnostics import codes

CODES = codes.all_codes()


def test_every_code_in_the_source_has_an_entry():
    source = "".join(
        path.read_text("utf-8") for path in Path(archdsl.__file__).parent.rglob("*.py")
    )
    raised = re.findall(r'\b(?:Fault|Misfit|Diagnostic|_warning)\(\s*"([^"]+)"', source)
    assert set(raised) == CODES.keys()


@pytest.mark.parametrize("name", CODES)
def test_code(name, run, snapshot):
    code = CODES[name]
    if code.command == "check":
        (found,) = archdsl.check(text=code.wrong).diagnostics
    else:
        assert run(*code.command.split(), "-e", code.right).exit_code == 0
        with pytest.raises(archdsl.SpecError) as raised:
            archdsl.costs(archdsl.check(text=code.wrong), "n")
        (found,) = raised.value.diagnostics
    assert (found.code, found.severity == "warning") == (name, code.warning)
    assert archdsl.check(text=code.right).diagnostics == []
    assert run("explain", name).stdout == snapshot


def test_the_manual_lists_the_codes():
    assert ROOT.joinpath("docs/errors.md").read_text("utf-8") == codes.manual_page()


def test_explain_gives_a_layers_arguments_and_size_rule(run):
    text = run("explain", "cnn").stdout
    assert "Conv(out, k; s=1, p=0" in text
    assert "(n + 2p - d(k - 1) - 1) // s + 1" in text
    assert "did you mean Conv" in run("explain", "Convv").stderr


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("6×8×8 → Conv(8, 3, g=4) → Conv(8, 9)", "not-divisible too-small"),
        ("6×8×8 → Conv(8, 9) → Conv(6, 1, g=4) → 6×1×1", "too-small not-divisible"),
        ("[4] → Sofmax → Linear(2.5) → Rellu", "unknown-name value unknown-name"),
        ("3×8×8 → Conv(8, 3) → 8×8×8 → MP(2) → 8×4×4 → Flatten → [128]", "claim"),
        ("3×8×8 → Conv(8, 3) → 8×8×8 → MP(2) → 8×4×4 → Flatten → [100]", "claim claim"),
        ("block B = Res(Linear(2 * cin))\nnet N = [4] → B^9 → [4]", "shape-mismatch"),
        (
            "8×8×8 → CNN^2 → GAP where CNN(6, 1, g=4), CNN(8, 1, g=5)",
            "not-divisible not-divisible",
        ),
        ("224×224×3 → Conv(8, k=300) → Linear(true)", "input value"),
        (
            "[4] → a: Linear(2.5) → Tanh → Add(Id, a) → Reuse(a)\nexpect params 1",
            "value",
        ),
    ],
)
def test_independent_faults_are_each_reported_once_and_echoes_never(text, found):
    assert " ".join(each.code for each in archdsl.check(text=text).errors) == found


def test_a_fault_names_its_instance_its_sizes_and_the_other_place():
    text = """block Unit(c, s = 1) = Res(Conv(c, 3, s=s, p=1))
        net N = 8×32×32 → MP(2) → layer1: Unit(8)^2 → layer2: (Unit(16, 2) → Unit(16))"""
    found = error(text)
    assert found.notes == ["in layer2.0, reached by 32→16→8"]
    assert [(span.text, label) for span, label in found.related] == [
        ("Conv(c, 3, s=s, p=1)", "changes 8×16×16 to 16×8×8")
    ]


def test_a_fault_in_an_imported_block_points_into_its_file():
    found = error('from "parts" import ConvBN\n6×8×8 → stem: ConvBN(8, g=4)')
    assert (Path(found.span.source.name).name, found.notes) == (
        "parts.arch",
        ["in stem"],
    )


@pytest.mark.parametrize(
    "text",
    [
        "[784] → FC(256) → DO → FC(64) → Linear(10) → Softmax",
        "[784] → FC(64) → Linear(2) → FC(64) → Linear(784) → Sigmoid",
        "[768] → Res(Linear(8, bias=false) → Linear(768, bias=false))",
        "3×32×32 → CNN(16, 3) → MP(2) → BN → CNN(10, 1) → GAP → LogSoftmax",
        "3×32×32 → Conv(16, 3) → ReLU → BN → Res(CNN(16, 1) → Conv(16, 1)) → ReLU",
        "3×32×32 → CNN(16, 3) → Res(BN → ReLU → Conv(16, 1))",
        "[8] → FC(8) → Outputs(features=Id, scores=Linear(1) → Sigmoid)",
        "block B(c, _s) = Linear(c)\nnet N = [8] → B(8, 1) → B(8, 1)",
    ],
)
def test_ordinary_nets_raise_no_warning(text):
    assert report(text).diagnostics == []


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[8] → FC(10)", "relu-on-logits"),
        ("[8] → Linear(10) → ReLU", "relu-on-logits"),
        ("[8] → FC(10) → DO → LogSoftmax", "relu-on-logits"),
        ("3×8×8 → CNN(1, 1) → Sigmoid", "relu-on-logits"),
        ("3×8×8 → Conv(1, 1) → Softmax", "single-softmax"),
        ("[8] → (FC(8) → Tanh)^3 → Linear(1)", "hidden-relu"),
        ("net N(classes = 10) = [8] → Linear(10)", "unused-parameter"),
    ],
)
def test_a_warning_is_raised_once_and_one_comment_silences_it(text, code):
    (found,) = report(text).diagnostics
    assert (found.code, f"# allow: {code}" in said(found)) == (code, True)
    assert (
        report(f"{text}  # allow: {code}").diagnostics
        == report(f"# allow: {code}\n{text}").diagnostics
        == []
    )
    assert len(report(f"{text}  # allow: full-dropout").diagnostics) == 1


def test_a_comment_at_the_end_of_a_line_covers_only_that_line():
    (found,) = report("[8] → DO(1)  # allow: full-dropout\n→ DO(1.0)").diagnostics
    assert found.span.line == 2
