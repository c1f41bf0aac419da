import json
from pathlib import Path

import pytest
from support.specs import error

import archdsl
from archdsl.advice import autofix, padding, repair
from archdsl.advice.editing import edited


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
        ("8×15×15 → Add(Conv(8, 1, s=2), MP(2))", "ceil=true", False),
        ("[8, 9] → Add(Conv(8, 1, s=3), MP(1, 3), Conv(8, 2, s=3, p=1))", "p=0", False),
        ("Seq(4, 100) → Attention(8)", "write 104 for the 100", False),
        (
            "net N(heads = 7) = Seq(4, 64) → Attention(heads)",
            "write 8 for the 7",
            False,
        ),
        ("1×8×8 → Conv(4, 3) → Flatten → [100]", "the shape is [144]", False),
        ("[4] → Linear(2) → Sofmax", "did you mean Softmax?", False),
        ("[4] → Linear(2, baias=false)", "did you mean bias?", False),
        ("[4] → Swish", "write SiLU", True),
        ("[4] → Linear(4, 2)", "Linear(2)", True),
        ("32×32×3 → GAP", "3×32×32", False),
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
    assert error("3×8×8 → Conv2d(3, 16, 9)").fixes == []


def test_fix_keeps_comments_layout_and_line_ends_and_shows_the_diff(run):
    before = "\ufeff# décodeur\r\n1x14x14  ->  ConvT(1, 3, s=2, p=1)   # up\r\n"
    before += "  -> 1x28x28 -> BN->Swish\r\n  Softmax\r\n"
    after = (
        before.replace("p=1)", "p=1, op=1)")
        .replace("Swish", "SiLU")
        .replace("Softmax", "→ Softmax")
    )
    Path("net.arch").write_bytes(before.encode())
    result = run("check", "--fix", "net.arch")
    assert Path("net.arch").read_bytes().decode() == after
    assert (result.exit_code, "+  → Softmax" in result.stdout) == (0, True)


def fixed(run, text, *options):
    Path("net.arch").write_text(text, "utf-8")
    status = run("check", "--fix", "net.arch", *options).exit_code
    return Path("net.arch").read_text("utf-8"), status


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "3×8×8 Conv2d(3, 8, kernel_size=3) BatchNorm2d MaxPool2d(2) Linear(72, 4)",
            "3×8×8 → Conv(8, kernel_size=3) → BN → MP(2) → Linear(4)",
        ),
        (
            "1×8×8 → Conv2D(filters=4, kernel=3, strides=2) → Dropout(rate=0.2)",
            "1×8×8 → Conv(out=4, k=3, s=2) → Dropout(p=0.2)",
        ),
        (
            "default Conv2d(bias=false)\nnet N = 1×8×8 → Conv2d → Linear where Conv2d(2, 3), Linear(72, 2)",
            "default Conv(bias=false)\nnet N = 1×8×8 → Conv → Linear where Conv(2, 3), Linear(2)",
        ),
        (
            "[4] → FC(4)\n  (FC(4) → DO) x 2 Tanh if true\nexpect params 0.06 K",
            "[4] → FC(4)\n  → (FC(4) → DO) x 2 → Tanh if true\nexpect params 0.06 K",
        ),
        (
            "block B = Tanh\nnet N = 8×16×16 → Res(Conv(8, 3) → B) → MP(2) → Res(Conv2d(8, 5))",
            "block B = Tanh\nnet N = 8×16×16 → Res(Conv(8, 3, p=1) → B) → MP(2) → Res(Conv(8, 5, p=2))",
        ),
        (
            "1×4×4 → ConvT(1, 3, s=2, p=1) → 1×8×8 → ConvT(1, 3, s=2, p=1) → 1×16×16",
            "1×4×4 → ConvT(1, 3, s=2, p=1, op=1) → 1×8×8 → ConvT(1, 3, s=2, p=1, op=1) → 1×16×16",
        ),
    ],
)
def test_fix_applies_synonyms_and_proved_edits(run, before, after):
    assert fixed(run, before) == (after, 0)


@pytest.mark.parametrize(
    "text",
    [
        # Real layers that are spelt like others.
        "Seq(4, 8) → BiLSTM(8)",
        "4×8×8 → MaxUnpool(2)",
        "3×8×8 → Dropout2d(0.2)",
        "3×8×8 → DWConv(3, 3)",
        "[8] → Softmin → RReLU → Hardshrink → ReGLU",
        # Near spellings.
        "[8] → enc1: FC(8) → FC(8) → Add(Id, enc2)",
        "[8] → Linear(2, baias=false) → Rellu",
        # Names that mean something else, or read their arguments otherwise.
        "3×8×8 → Upsample(32)",
        "[8] → FullyConnected(2)",
        "3×8×8 → Conv(4, 3, rate=2)",
        "block B(k = 1) = Affine(k)\nnet N = [8] → B(kernel=3)",
        "block SiLU = Tanh\nnet N = [8] → Swish → SiLU",
        # What is written contradicts the input.
        "3×8×8 → Conv1d(4, 3)",
        "3×8×8 → Conv3d(4, 3)",
        "[8] → Linear(100, 10)",
        "3×8×8 → Conv(1, 4, k=3)",
        # Another reading is as good.
        "4×8×8 → AP(3, s=1, p=1) - Id",
        "32×32×3 → GAP",
        "[8] → Add(Tanh\n(FC(8) → DO))",
        "net N = [8] → a where a = FC(8)\n  Tanh",
        "let w = 4\n[8] → FC(w)",
        "[8] → Leaky ReLU",
        "8×8×8 → Res(Conv(16, 1)) → Conv(6, 1, g=4)",
        "8×8×8 → Res(Conv(8, 5, p=1))",
        "8×8×8 → Res(Conv(8, 3) → 8×6×6)",
        "8×8×8 → Res(Conv(8, 3) → Conv(8, 1, p=1) → Conv(8, 3))",
        "8×9×9 → Add(Id, MP(2) → ConvT(8, 2, s=2))",
        # The edit would reach layers that are sound.
        "block B = Conv(8, 3)\nnet A = 8×8×8 → B\nnet C = 8×8×8 → Res(B)",
        "let c = Conv(8, 3)\nnet A = 8×8×8 → c\nnet C = 8×8×8 → Res(c)",
        "8×8×8 → Conv → Res(Conv) where Conv(8, 3)^2",
        "block B(L) = L(8, 2)\nnet A = 8×9×9 → B(MP)\nnet C = [8] → B(Linear)",
    ],
)
def test_fix_only_suggests_what_could_change_the_meaning(run, text):
    assert fixed(run, text) == (text, 1)
    assert not any(
        fix["certain"]
        for each in json.loads(run("check", "net.arch", "--json").stdout)["diagnostics"]
        for fix in each["fixes"]
    )


def test_fix_does_not_fit_a_sound_net_to_an_override(run):
    text = "net N(k = 1) = 8×8×8 → Res(Conv(8, k))"
    assert fixed(run, text, "--set", "k=3") == (text, 1)


@pytest.mark.parametrize(
    "slip",
    [
        "→ Swish",
        "Tanh",
        "(Tanh)",
        "→ Conv2d(8, 8, kernel_size=1, use_bias=false)",
        "→ Res(Conv(8, 3))",
    ],
)
def test_fix_needs_no_more_checks_for_more_faults(run, monkeypatch, slip):
    checks, check_file = [], autofix.check_file
    for module in (autofix, padding):
        monkeypatch.setattr(
            module, "check_file", lambda *given: checks.append(0) or check_file(*given)
        )
    counts = []
    for faults in (3, 300):
        checks.clear()
        assert fixed(run, "8×8×8" + f"\n  {slip}" * faults)[1] == 0
        counts.append(len(checks))
    assert counts[0] == counts[1]


def test_fixes_are_sought_only_once_the_errors_are_read(monkeypatch):
    searches = []
    monkeypatch.setattr(repair, "add_fixes", lambda *given: searches.append(given))
    report = archdsl.check("unet", input="3x250x250")
    assert (report.ok, report.params, len(searches)) == (False, None, 0)
    assert (report.diagnostics, len(searches)) == (report.errors, 1)
