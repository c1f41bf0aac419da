"""What is kept from earlier checks never changes an answer."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import archdsl
from archdsl import limits, memo
from archdsl.advice.review import review_one
from archdsl.analysis.locate import locate
from archdsl.analysis.overrides import Overrides


@pytest.mark.parametrize("net", ["efficientnet_b0", "densenet121", "unet", "fpn"])
def test_a_check_is_the_same_after_checks_at_other_sizes(net):
    sizes = [(3, side, side) for side in (224, 8, 250, 256)]
    in_turn = [archdsl.check(net, input=size).to_json() for size in sizes]
    for size, found in zip(sizes, in_turn):
        afresh = review_one(locate(net), Overrides(input=size), memo.Memos())
        assert afresh.to_json() == found


def test_an_earlier_check_does_not_get_a_spec_under_the_limit_on_steps(monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 3_000)
    text = """block B(n) = Linear(sum([1 for _ in range(n)]))
        net N = [4] → B(500) → B(501) → B(502)"""
    assert [archdsl.check(text=text).ok for _ in range(3)] == [False] * 3


def test_old_specs_are_let_go(monkeypatch):
    monkeypatch.setattr(memo, "_MOST_CHARACTERS", 1_000)

    def checked(width):
        return archdsl.check(text=f"block B = FC({width})\nnet N = [4] → B")

    first = weakref.ref(checked(1).target.source)
    for width in range(2, 50):
        checked(width)
    gc.collect()
    assert first() is None


def test_an_ordinary_check_changes_no_setting_of_the_interpreter(monkeypatch):
    monkeypatch.delattr(sys, "setrecursionlimit")
    monkeypatch.delattr(gc, "disable")
    assert "class UNet" in archdsl.emit("unet")


def test_threads_get_the_same_answers_for_a_spec_deeper_than_the_stack():
    deep = (
        "block B(n) = Tanh → B(n - 1) if n > 0\nnet N(c = 1) = [4] → B(150) → Linear(c)"
    )
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda c: archdsl.check(text=deep, c=c).params, range(1, 41))
        assert list(found) == [5 * c for c in range(1, 41)]
