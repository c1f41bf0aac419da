from pathlib import Path

import pytest
from support.specs import error

import archdsl
from archdsl.advice import repair
from archdsl.advice.repair import edited


@pytest.mark.parametrize(
    ("text", "advice", "certain"),
    [
        ("8×8×8 → Res(Conv(16, 3, s=2, p=1))", "shortcut=Conv(16, 1, s=2)", False),
        ("8×8×8 → Add(Id, Conv(16, 1))", "write Conv(16, 1) for Id", False),
        ("Seq(4, 8) → Res(Linear(16))", "shortcut=Linear(16)", False),
        (
            "block U(c, s) = Res(Conv(c, 3, s=s, p=1))\nnet N = 8×8×8 → U(8, 1) → U(16, 2) → U(32, 2)",
            "shortcut=Conv(c, 1, s=s) if s != 1 or cin != c",
            False,
        ),
        ("1×14×14 → ConvT(1, 3, s=2, p=1) → 1×28×28", "op=1", True),
        ("8×8×8 → Res(Conv(8, 5))", "p=2 in Conv(8, 5)", True),
        ("8×8×8 → Res(Conv(8, 2))", "p=same", True),
        (
            "8×8×8 → Res(Conv → Conv) where Conv(8, 3, p=1), Conv(8, 3)",
            "p=1 in the legend's Conv(8",
            True,
        ),
        ("8×15×15 → Add(Conv(8, 1, s=2), MP(2))", "ceil=true", True),
        ("Seq(4, 100) → Attention(8)", "write 104 for the 100", False),
        (
            "net N(heads = 7) = Seq(4, 64) → Attention(heads)",
            "write 8 for the 7",
            False,
        ),
        ("1×8×8 → Conv(4, 3) → Flatten → [100]", "the shape is [144]", False),
        ("[4] → Linear(2) → Sofmax", "did you mean Softmax?", True),
        ("[4] → Linear(2, baias=false)", "did you mean bias?", True),
        ("[4] → Swish", "write SiLU", True),
        ("[4] → Linear(4, 2)", "Linear(2)", True),
        ("32×32×3 → GAP", "3×32×32", True),
    ],
)
def test_each_offered_fix_makes_the_net_pass(text, advice, certain):
    found = error(text)
    assert advice in found.help
    assert found.fixes[0].certain == certain
    for fix in found.fixes:
        assert archdsl.check(text=edited(found.span.source, fix.edits).text).ok


@pytest.mark.parametrize(
    ("spec", "given", "advice"),
    [
        ("unet", "3x250x100", "a multiple of 16: the nearest is 3×256×96"),
        ("alexnet", "3x32x32", "an input of 3×67×67"),
        ("c3d", "3x8x112x112", "an input of 3×16×112×112"),
    ],
)
def test_the_nearest_input_is_offered(spec, given, advice):
    (found,) = archdsl.check(spec, input=given).errors
    assert advice in found.help


def test_a_fix_that_does_not_work_is_not_offered():
    assert error("3×8×8 → Conv2d(3, 16, 3)").fixes == []


def test_fix_keeps_comments_layout_and_line_ends_and_shows_the_diff(run):
    before = "\ufeff# décodeur\r\n1x14x14  ->  ConvT(1, 3, s=2, p=1)   # up\r\n"
    before += "  -> 1x28x28 -> BN-Rellu\r\n  Sofmax\r\n"
    after = (
        before.replace("p=1)", "p=1, op=1)")
        .replace("BN-Rellu", "BN → ReLU")
        .replace("Sofmax", "→ Softmax")
    )
    Path("net.arch").write_bytes(before.encode())
    result = run("check", "--fix", "net.arch")
    assert Path("net.arch").read_bytes().decode() == after
    assert (result.exit_code, "+  → Softmax" in result.stdout) == (0, True)


def test_fix_leaves_a_choice_to_the_user(run):
    text = "8x8x8 -> Res(Conv(16, 1)) -> Conv(6, 1, g=4)"
    Path("net.arch").write_text(text)
    assert run("check", "--fix", "net.arch").exit_code == 1
    assert Path("net.arch").read_text() == text


def test_fixes_are_sought_only_once_the_errors_are_read(monkeypatch):
    searches = []
    monkeypatch.setattr(repair, "add_fixes", lambda *given: searches.append(given))
    report = archdsl.check("unet", input="3x250x250")
    assert (report.ok, report.params, len(searches)) == (False, None, 0)
    assert (report.diagnostics, len(searches)) == (report.errors, 1)
