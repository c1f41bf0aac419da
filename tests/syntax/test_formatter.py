import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import mutated

from archdsl.diagnostics import Fault, Source
from archdsl.resources import SPECS
from archdsl.syntax import parse, tree, typed
from archdsl.syntax.formatter import WIDTH, formatted


def fmt(text, ascii=False):
    return formatted(Source("net.arch", text), ascii)


def meaning(value):
    """A tree without its places."""
    if isinstance(value, tree.Word):
        return value.text
    if isinstance(value, tree.SyntaxNode | tree.File):
        return type(value), [
            meaning(each)
            for name, each in vars(value).items()
            if name not in ("span", "source")
        ]
    return (
        [meaning(each) for each in value] if isinstance(value, tuple | list) else value
    )


def comments(text):
    return [text[start:end].rstrip() for start, end in typed.comments(text)]


@pytest.mark.parametrize(
    ("typed_text", "clean"),
    [
        (
            "3x8x8->CNN( 8 ,3,p = 1 )²=>(DO) x 2",
            "3×8×8 → CNN(8, 3, p=1)^2 → (DO) × 2\n",
        ),
        (
            "block B(c,s=-1)=a:Add(*[Linear(c[1 : ][0]*2) for c in xs])",
            "block B(c, s = -1) = a: Add(*[Linear(c[1:][0] * 2) for c in xs])\n",
        ),
        (
            "net A=[4]->\n\n\n      Tanh #  why\n#own\nexpect size 4 -> 2",
            "net A = [4]\n\n  → Tanh  #  why\n  #own\n  expect size 4→2\n",
        ),
        (
            "net A = [4] → Add(Tanh,\nId) where a = 1,\nb = 2",
            "net A = [4] → Add(Tanh,\n                  Id) where a = 1,\n        b = 2\n",
        ),
    ],
)
def test_style(typed_text, clean):
    assert fmt(typed_text) == clean


def test_ascii_and_back():
    text = "3×size×8 → Conv(8, 3×3) → 8×6×6\n"
    assert fmt(text, ascii=True) == "3 x size x 8 -> Conv(8, 3x3) -> 8x6x6\n"
    assert fmt(fmt(text, ascii=True)) == text


def test_long_chains_wrap_at_arrows():
    first, *lines = fmt("net N = [8]" + " → FC(4096)" * 40).splitlines()
    assert (first, max(map(len, lines)) <= WIDTH) == ("net N =", True)
    assert all(line.startswith("  → ") for line in lines[1:])


@settings(max_examples=400)
@given(st.randoms(use_true_random=True), st.booleans())
def test_it_is_idempotent_and_keeps_the_meaning_and_the_comments(random, ascii):
    gaps = [" "] * 30 + ["\n", "  ", " # note → it\n", "\n\n# alone\n"]
    text = re.sub(" ", lambda _: random.choice(gaps), mutated(random))
    try:
        before = parse(Source("net.arch", text))
    except Fault:
        return
    once = fmt(text, ascii)
    assert meaning(parse(Source("net.arch", once))) == meaning(before)
    assert comments(once) == comments(text)
    assert fmt(once, ascii) == once


def test_the_bundled_specs_are_formatted(run):
    assert run("fmt", "--check", SPECS).exit_code == 0


def test_the_command(run):
    Path("good.arch").write_bytes(b"[4]->Tanh\r\n")
    Path("bad.arch").write_text("[4]->(Tanh")
    assert run("fmt", "--check", "good.arch").exit_code == 1
    assert run("fmt", "good.arch", "bad.arch").exit_code == 1
    assert (Path("good.arch").read_bytes().decode(), Path("bad.arch").read_text()) == (
        "[4] → Tanh\r\n",
        "[4]->(Tanh",
    )
    assert run("fmt", "--check", "good.arch").exit_code == 0
    assert run("fmt", "--ascii", "-", stdin="[4]=>Tanh").stdout == "[4] -> Tanh\n"


def test_a_long_body_starts_its_own_line_after_parameters_that_wrap():
    parameters = ", ".join(f"parameter{n} = 1" for n in range(8))
    body = " → ".join(["Linear(8)"] * 8)
    text = formatted(Source("", f"block B({parameters}) = {body}"))
    assert text.endswith(f") =\n  {body}\n")
