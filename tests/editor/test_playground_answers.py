"""What the playground's page is told. These need no browser."""

import json

import pytest
from support.paths import ROOT

import archdsl
from archdsl.editor.playground import INPUT, Playground

LESSONS = sorted(ROOT.glob("playground/lessons/*.arch"))
NET = "net N(width = 4) = [3] → FC(width) → Linear(2)"


def ask(question, text, *arguments, net="", fields=None):
    draft = {"text": text, "net": net, "fields": fields or {}}
    request = {"question": question, "draft": draft, "arguments": arguments}
    return json.loads(Playground().answer(json.dumps(request)))


def cut(text, span):
    """As JavaScript would."""
    start, end = map(int, span)
    return text.encode("utf-16-le")[2 * start : 2 * end].decode("utf-16-le")


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_is_right_or_has_a_fix_that_makes_it_so(path):
    text = path.read_text("utf-8")
    for problem in ask("fixes", text)["problems"]:
        (((start, end), new),) = problem["fixes"][0]["edits"]
        text = text[:start] + new + text[end:]
    assert ask("check", text)["problems"] == []
    assert "Parameters" in ask("costs", text, "")["text"]


def test_totals_follow_the_fields_that_the_net_has():
    found = ask("check", NET, fields={"width": "2 * 4", INPUT: "5", "gone": "1"})
    assert found["table"]["total"][4] == str(
        archdsl.check(text=NET, width=8, input=5).params
    )
    assert list(found["fields"]) == [INPUT, "width"]


def test_a_field_that_is_refused_can_still_be_put_right():
    found = ask("check", NET, fields={"width": "("})
    assert "width" in found["refusal"] and "width" in found["fields"]


@pytest.mark.parametrize(("net", "chosen"), [("B", "B"), ("gone", "A")])
def test_one_net_of_several_is_shown(net, chosen):
    found = ask("check", "net A = [2] → Linear(1)\nnet B = [2] → Linear(3)", net=net)
    assert (found["nets"], found["net"]) == (["A", "B"], chosen)
    assert found["table"]["total"][3] == {"A": "1", "B": "3"}[chosen]


def test_places_are_counted_as_the_page_counts_them():
    text = f"# 😀😀\n{NET}"
    rows = ask("check", text)["table"]["rows"]
    assert [cut(text, row["range"]) for row in rows[1:]] == ["FC(width)", "Linear(2)"]
    span = (
        ask("picture", text, "blocks", "down")["shown"]
        .split('data-span="')[1]
        .partition('"')[0]
    )
    assert cut(text, span.split()) == "FC(width)"
    assert "Linear" in ask("hover", text, text.index("Linear") + 2)["text"]


@pytest.mark.parametrize(
    "text",
    ["", "# only this", "block B = ReLU", "[3] → (", "net N(w) = [3] → Linear(w)"],
)
def test_without_a_sound_net_each_tab_says_why(text):
    assert ask("check", text)["table"] is None
    for question in (
        ["program"],
        ["costs", ""],
        ["table", "csv"],
        ["picture", "blocks", "down"],
    ):
        assert ask(question[0], text, *question[1:])["refusal"]
