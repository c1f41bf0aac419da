"""Oversized input is refused, large real input is not, and no text breaks the checker."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import mutated, survives
from support.oracle import assert_ruff_clean, checked_model
from support.oversized import OVERSIZED
from support.paths import ROOT
from support.specs import report

import archdsl
from archdsl import limits


@pytest.mark.parametrize("name", OVERSIZED)
def test_past_a_limit_the_error_says_so(name):
    (found,) = archdsl.check(text=OVERSIZED[name]).errors
    assert (found.code, "the limit is" in found.message) == ("limit", True), found
    assert len(str(found)) < 1000


def test_too_many_imports(tmp_path):
    for number in range(limits.FILES + 2):
        (tmp_path / f"f{number}.arch").write_text(
            f'from "f{number + 1}" import B{number + 1}\nblock B{number} = Tanh'
        )
    assert archdsl.check(tmp_path / "f0.arch").errors[0].code == "limit"


def test_large_real_nets_are_ordinary():
    assert len(report("8×8×8" + " → Conv(8, 3, p=1)" * 10_000).layers) == 10_000
    deep = "block A(n) = Linear(8) → Tanh → A(n - 1) if n > 1\nnet N = [8] → A(150)"
    assert report(deep).params == 150 * 72
    assert "class A(" in archdsl.emit(text=deep)


def test_the_manual_states_each_limit():
    page = ROOT.joinpath("docs/limits.md").read_text("utf-8")
    numbers = {
        f"{value:,}"
        for name, value in vars(limits).items()
        if re.fullmatch("[A-Z][A-Z_]+", name)
    }
    assert [number for number in numbers if number not in page] == []


@settings(max_examples=int(os.environ.get("ARCHDSL_FUZZ", "400")))
@given(st.randoms(use_true_random=True).map(mutated) | st.text(max_size=40))
def test_any_text_gives_diagnostics_and_never_a_traceback(text):
    assert survives(text)


@pytest.mark.parametrize(
    "name",
    ['a"""; import os; os.abort() #', "x\\", "1 2", "class", "None", "ⅷ²", "{0}"],
)
def test_a_hostile_file_name_stays_text(name, tmp_path):
    path = tmp_path / f"{name}.arch"
    path.write_text("[2] -> Linear(2)")
    source = archdsl.emit(path)
    assert_ruff_clean(source)
    assert "os.abort" not in source
    assert archdsl.load(path).fc1.out_features == 2


def test_hostile_strings_and_names_stay_text():
    text = """block exec(__import__, s) = ﬁ: Linear(__import__) → Tanh if s != ""
        net eval(s = '\"\"\"+__import__("os").abort()+\"\"\"\\', __class__ = 2) =
            [2] → exec(__class__, s) → Tanh"""
    assert list(checked_model(text).state_dict()) == [
        "exec1.fi.weight",
        "exec1.fi.bias",
    ]
    assert_ruff_clean(archdsl.emit(text=text))
