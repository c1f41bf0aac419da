import pytest
from support.specs import error, kinds, report, said

import archdsl

CLEAN = "3×8×8 → (CNN(4, 3, p=1) → BN)^2 → Linear(2)"


@pytest.mark.parametrize(
    "typed",
    [
        *(
            CLEAN.replace("→", arrow)
            for arrow in ["->", "=>", "⟶", "⇒", r"\to", r"\rightarrow"]
        ),
        *(
            CLEAN.replace("^2", power)
            for power in ["²", "**2", " x 2", "x2", " × 2", "^{2}"]
        ),
        *(CLEAN.replace("×", times) for times in ["x", " x ", "X", r"\times "]),
        *(CLEAN.replace(" ", space) for space in ["\u00a0", "\u3000", "\t", "\r\n"]),
        CLEAN.replace("(", "（")
        .replace(")", "）")
        .replace(",", "，")
        .replace("=", "＝"),
        CLEAN.replace("CNN", "cnn").replace("Linear", "LINEAR"),
        "\ufeff" + CLEAN,
        r"$$3\times8\times8\to(CN{N}(4, 3, p=1)\to{BN}{)}^2\to Linear(2)$$",
        '3×8×8 → 2 × (CNN(4, 3, p=1,) → BN) → Dense(2)  # it\'s {a} "comment"',
        "3×8×8 → [CNN(4, kernel_size=3, padding=1) → BatchNorm]*2 → Linear(out=2, bias=True)",
    ],
)
def test_each_way_of_typing_gives_the_same_net(typed):
    assert report(typed).to_json() == report(CLEAN).to_json()


def test_curly_quotes_are_quotes():
    assert report("[4] → GELU(approx=“tanh”)").layers[0].layer.approx == "tanh"


def test_keywords_and_x_are_ordinary_names_where_no_keyword_can_stand():
    assert (
        kinds("[4] → block: Linear(4) → x: Tanh → Add(block, x)") == "Linear Tanh Add"
    )


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("[4] → Linear(4)\n(Tanh → Linear(2))", "missing-arrow", "→"),
        ("[4] → Linear(4)\n[4]", "missing-arrow", "→"),
        ("[4] → x2: Linear(4)\nx2 → Tanh", "missing-arrow", "→"),
        ("[4] → Linear(4) Tanh", "missing-arrow", "before `Tanh`"),
        ("[4] → Linear(4", "brackets", "never closed"),
        ("[4] → Linear(4))", "brackets", "closes nothing"),
        ("[4] → (Linear(4)]", "brackets", "never closed"),
        ("[4] →", "syntax", "expected a layer or a value"),
        ("[4] → Linear(4), Tanh", "syntax", "not by a comma"),
        ("[4] → Linear(4 bias=false)", "syntax", "`,` or `→`"),
        ("3xHxW → GAP", "shorthand", "3×224×224"),
        ("3×8×8 → 128C3", "shorthand", "Conv(128, 3)"),
        ("[4] → Linear(4,096)", "ambiguous", "4_096"),
        ("[4] → Linear(4)^2^3", "ambiguous", "parentheses"),
        ("let c = 4\n3×8×8 → GAP", "syntax", "net Name ="),
        ("block B = Tanh expect params 0", "syntax", "describes a net"),
        ("", "input", "no net"),
    ],
)
def test_syntax_errors_speak_the_users_language(text, code, words):
    found = error(text)
    assert (found.code, words in said(found)) == (code, True), found


def test_positions_count_characters_of_the_text_as_typed():
    text = "\ufeff# é\r\n[4] \\to CN{N}(4, 1) -> Sofmax"
    found = archdsl.check(text=text).errors[-1].to_json()
    assert (found["line"], found["column"]) == (2, 24)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [("x ⊙ x", "write *"), ("x / √2", "sqrt("), ("x ≥ 0", ">="), ("~x", "`not`")],
)
def test_a_symbol_from_a_paper_is_told_its_spelling(typed, advice):
    (found,) = archdsl.check(text=f"[4] → ({typed})").errors
    assert advice in found.help
