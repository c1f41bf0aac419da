"""Symbolic expressions: their algebra, and that the Python written for them has their value."""

import ast
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from archdsl.lower.translator import Translator
from archdsl.symbols import Unknown, Unwritable, ValueNeeded, Variable, choose, same

w, h, scale = Variable("w"), Variable("h"), Variable("scale", float)


def written(value):
    return ast.unparse(Translator(refer=None)(value))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (w * h - h * w, "0"),
        ((w + 1) * h - h * (1 + w), "0"),
        (w * w * h - w * h * h, "w * w * h - w * h * h"),
        ((h + 2 - 3) // 1 + 1, "h"),
        (2 * w * (3 * h) // 6, "w * h"),
        ((2 * w + 1) // 2, "(2 * w + 1) // 2"),
        (((9 - w) // w + 1) * (9 // w), "(9 // w) ** 2"),
        (3 - w, "3 - w"),
        (-w - 1, "-w - 1"),
        (1 * scale, "scale"),
        (w + 1 > w, "True"),
        (choose(w != 1, w * h, h), "w * h"),
        (choose(w != 2, w * h, h), "w * h if w != 2 else h"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_simplest_form(value, text):
    assert written(value) == text


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
TREES = st.recursive(
    st.sampled_from(["w", "h"]) | st.integers(-3, 4),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=12,
)


def evaluated(tree, names):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    function, *operands = tree
    return function(*(evaluated(each, names) for each in operands))


@given(TREES, st.integers(-9, 9), st.integers(-9, 9))
def test_simplifying_keeps_the_value(tree, width, height):
    numbers = {"w": width, "h": height}
    try:
        expected = evaluated(tree, numbers)
    except ZeroDivisionError:
        return
    assert eval(written(evaluated(tree, {"w": w, "h": h})), numbers) == expected


def test_deciding_on_a_variable_says_which_is_needed():
    with pytest.raises(ValueNeeded) as raised:
        bool(2 * w > 3)
    assert raised.value.variables == {w}


def test_a_huge_expression_becomes_unknown_but_keeps_its_variables():
    value = w
    for _ in range(200):
        value = value // h + value % h
    assert value.size <= 400
    with pytest.raises(Unwritable) as raised:
        written(value)
    assert raised.value.variables == {w, h}


def test_an_unknown_equals_only_itself():
    first, second = Unknown(), Unknown()
    assert same(first - first, 0)
    assert not same(first - second, 0)
