"""Random equations against NumPy on one sample at a time, and the corners that they seldom reach."""

import pytest
import torch
from support.oracle import assert_ruff_clean
from support.random_equations import EXAMPLES, assert_agrees, seeded
from support.specs import error, report, said

import archdsl

_GROUPS = 4


@pytest.mark.parametrize("group", range(_GROUPS))
def test_the_checker_and_the_module_agree_with_numpy(group):
    verdicts = set()
    for seed in range(group, EXAMPLES, _GROUPS):
        equation = seeded(seed)
        try:
            assert_agrees(equation)
        except Exception as failure:
            raise AssertionError(f"seed {seed}:\n{equation.spec()}") from failure
        verdicts.add(equation.is_valid)
    assert verdicts == {True, False}


TABLE = "[4] → (x + {}) where table = Param([10, 4], 0), i = arange(6)"


@pytest.mark.parametrize(
    ("fits", "does_not"),
    [
        ("table[i + 4]", "table[i + 5]"),
        ("table[-i - 5]", "table[-i - 6]"),
        ("table[i][:2] + table[[0, 9]]", "table[i][:2] + table[[0, 10]]"),
        ("table[i[:, none] - i[none] + 4]", "table[i[:, none] - i[none] + 5]"),
        ("table[i - i + 9]", "table[i * 0 + 10]"),
        ("table[(i * 2)[:5]]", "table[(i * 2)[::-1]]"),
        ("table[clamp(i * 9, 0, 9)]", "table[min(i * 9, 10)]"),
        ("gather(table, i[:, none] + 4, axis=0)", "gather(table, i[none], axis=1)"),
        ("one_hot(i // 2, 4) * table[0]", "one_hot(i - 1, 4) * table[0]"),
        ("(i → Embed(6, 4)) * table[0]", "(i → Embed(5, 4)) * table[0]"),
    ],
)
def test_constant_places_are_refused_only_if_they_are_out_of_range(fits, does_not):
    assert archdsl.load(text=TABLE.format(fits))(torch.zeros(1, 4)).shape[-1] == 4
    assert error(TABLE.format(does_not)).code == "index"


@pytest.mark.parametrize("place", [3, -4])
def test_gather_does_not_wrap_a_place_that_is_out_of_range(place):
    model = archdsl.load(text="net N = Inputs(t=[3], i=Ids(1)) → gather(t, i)")
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(torch.zeros(1, 3), torch.tensor([[place]]))


@pytest.mark.parametrize(
    "equation",
    [
        "(a + b)",
        "max(a, b)",
        "(a if a > 0 else b)",
        "(a @ b)",
        'einsum("t d, t e → d e", a, b)',
        "stack(a, b, axis=0)",
        "gather(a, int(b), axis=0)",
        "a[int(a), int(b)]",
        "attend(a, b, b)",
        "attend(b, a, b)",
        "scan(a, b)",
    ],
)
def test_a_mismatch_shows_both_shapes_and_what_to_do(equation):
    found = error(f"net N = Inputs(a=Seq(2, 3), b=Seq(5, 7)) → {equation}")
    assert "2×3" in found.message
    assert "5×7" in found.message
    assert found.help


def test_names_that_lack_their_brackets_are_shown_them():
    assert "(q, k, v) =" in said(error("[6] → (q + k + v) where q, k, v = split(x, 3)"))
    assert (
        report("let up = Linear(3)\nnet N = [6] → Linear^n where up, n = 2").params
        == 33
    )


@pytest.mark.parametrize(
    "name", ["class", "None", "self", "torch", "sizes", "cls", "ﬁ", "__import__"]
)
def test_any_word_may_name_an_axis(name):
    text = f"""[6] → y: Rearrange("({name} b) → b {name}", {name}=2)
        → einsum("b {name} → {name} b", y)"""
    x = torch.randn(2, 6)
    assert torch.equal(archdsl.load(text=text)(x), x.view(2, 2, 3))
    assert_ruff_clean(archdsl.emit(text=text))


@pytest.mark.parametrize("space", ["\x0b", "\x0c", "\x1c", "\x85", "\u2028"])
def test_a_line_break_in_a_pattern_does_not_end_its_comment(space):
    text = f'Seq(2, 3) → (x → Rearrange("a{space}b → (b{space}a)"))[1:]'
    assert space not in archdsl.emit(text=text)


@pytest.mark.parametrize("piece", ["'", "\\", "{0}", "#", "\0", "a.b", "exit("])
def test_a_pattern_holds_only_names_sizes_and_brackets(piece):
    for call in ('Rearrange("a {0} → a {0}")', 'einsum("a {0} → a", x)'):
        assert error(f"Seq(2, 3) → {call.format(piece)}").code == "value"
