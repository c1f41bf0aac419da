"""Equations and mixtures in the table, the pictures, the estimates, diff, the advice and the editor."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.memory import measured
from support.specs import error, report

import archdsl
from archdsl.advice.sizes import explore
from archdsl.analysis.difference import Difference
from archdsl.analysis.receptive import receptive_fields
from archdsl.analysis.rows import rows
from archdsl.analysis.table import cells_of
from archdsl.diagnostics import Source
from archdsl.drawing import picture
from archdsl.editor.answers import Answers
from archdsl.memo import Memos
from archdsl.syntax.formatter import formatted

ATTEND = """
block Attend(heads) =
  (softmax(q @ k.T * heat) @ v) → Rearrange("h t d → t (h d)") → out: Linear(cin)
  where (q, k, v) = split(x → qkv: Linear(3 * cin) → Rearrange("t (n d) → n t d", n=3 * heads),  # heads
                          3, axis=0),
        heat = Param([], 1)
net N = Seq(32, 16) → blocks: Attend(2)^3
"""
MIXTURE = """
block Expert(hidden) = up: Linear(hidden) → GELU → down: Linear(cin)
net N = Seq(64, 16) → moe: MoE(Expert(32), experts=4, top_k=2)
"""
GATE = """
net N = 8×16×16 → y: Conv(8, 3, p=1) → (y * sigmoid(mean(y, axis=[1, 2]) → FC(4) → Linear(8)) + waves)
  where waves = sin(arange(16)[none] / 3)
"""
FRAMES = "[6, 3, 16, 16] → Each(CNN(8, 3, p=1) → CNN(8, 3, p=1) → GAP) → Linear(5)"
NETS = {
    "attention": ATTEND,
    "mixture": MIXTURE,
    "gate": GATE,
    "frames": FRAMES,
    "chain as expert": "Seq(64, 16) → MoE(FC(32) → Linear(16), 4, 2)^2",
    "reused mixture": "Seq(64, 16) → moe: MoE(Linear(16), 4, 1) → Reuse(moe)",
    "constant output": "[64] → Outputs(a=Linear(64), b=exp(s)) where s = Param([64], 0)",
}


def table(text, columns=(0, 1, 2)):
    return [[row[at].strip() for at in columns] for row in cells_of(report(text))[2:-1]]


def test_an_equation_is_one_row_and_its_weights_have_their_own():
    names, kinds, texts, outputs, params = zip(*table(ATTEND, range(5)))
    assert names == ("blocks.0…2", "qkv", "q, k, v", "heat", "", "rearrange2", "out")
    assert (kinds[4], texts[4]) == ("Equation ×3", "softmax(q @ k.T * heat) @ v")
    assert (outputs[2], params[1], params[3]) == ("2×32×8 each", "2,448", "3")


def test_what_an_equation_computes_for_a_layer_comes_before_that_layer():
    shown = [name or text for name, _, text in table(GATE)]
    assert shown[:5] == ["y", "mean(y, axis=[1, 2])", "fc1", "fc2", "waves"]
    assert len(shown) == 6


def test_comments_are_left_out_of_an_equation():
    assert table("[4] → (x  # itself\n * 2)") == [["", "Equation", "x * 2"]]


@pytest.mark.parametrize("unfold", [False, True])
@pytest.mark.parametrize("text", NETS.values(), ids=NETS)
def test_the_rows_add_up(text, unfold):
    net = report(text)
    listed = list(rows(net.flat, unfold))
    assert sum(row.params or 0 for row in listed) == net.params
    assert sum(row.macs or 0 for row in listed) == net.macs


@pytest.mark.parametrize("text", NETS.values(), ids=NETS)
def test_no_view_shows_a_conversion(text):
    net = report(text)
    views = [str(net), json.dumps(net.to_json(batch=2)), str(list(net.graph.edges))]
    views += [picture(net, style).svg() for style in ("blocks", "volumes")]
    views.append(Difference(report("[3] → Tanh"), net).text())
    assert not re.search("read_as|cast|expand|_batch|fold", "".join(views))


def test_each_shows_how_many_items_it_runs_on():
    assert table(FRAMES, [3]) == [["6 of 8×16×16"]] * 2 + [["6 of 8"], ["6×5"]]


def test_a_mixture_folds_its_experts_and_counts_the_active_parameters():
    net = report(MIXTURE)
    names = [name for (name,) in table(MIXTURE, [0])]
    assert names == ["moe", "gate", "experts.0…3", "up", "gelu1", "down"]
    moe = archdsl.load(text=MIXTURE).moe
    used = (moe.gate, *moe.experts[:2])
    active = sum(each.numel() for part in used for each in part.parameters())
    assert net.active_params == net.to_json()["active_params"] == active
    assert f"Active parameters: {active:,} of {net.params:,}" in str(net)
    assert "Active" not in str(report(GATE))


def test_an_equation_is_one_box_and_an_expert_one_panel():
    texts = [each.text for each in picture(report(ATTEND)).texts]
    assert {"softmax(q @ k.T * heat) @ v", "qkv", "Param([])", "×3"} <= set(texts)
    assert not any(text.startswith(("Softmax", "@")) for text in texts)
    texts = [each.text for each in picture(report(MIXTURE)).texts]
    assert (texts.count("Expert(32)"), texts.count("Linear(32)")) == (1, 1)


def test_the_rounds_that_an_equation_gathers_share_a_lane():
    text = """
    block Unit = Res(skip: Linear(4))
    net N(n = 6) = [4] → stack: Unit^n → sum([u.skip for u in rounds(stack)])
    """
    few, many = (picture(report(text, n=n)).frames[0].width for n in (6, 24))
    assert few == many


def test_an_equation_stays_text_in_a_picture():
    assert "x * (x &lt; 1)" in picture(report("[4] → (x * (x < 1))")).svg()


@pytest.mark.parametrize(
    "text",
    [
        "[4] → (x * g) where g = Param([5], 1)",
        "[4] → (x * arange(0))",
        "[4] → Each(LN)",
        "3×8×8 → Each(Res(Conv(8, 3)))",
        "Seq(3, 4) → MoE(Conv(3, 3), 2, 1) → LN",
    ],
)
def test_a_faulty_equation_is_drawn_with_its_fault(text):
    net = archdsl.check(text=text)
    assert net.to_json(batch=2)["params"] is None
    assert all(
        "Error: " in picture(net, style).svg() for style in ("blocks", "volumes")
    )


def test_the_sizes_pass_over_windows():
    window = 'Rearrange("c (a i) w → a (i w) c", i=4) → Linear(4)'
    back = 'Rearrange("a (i w) c → c (a i) w", i=4)'
    text = f"4×16×16 → Conv(4, 2, s=2) → {window} → {back} → MP(1) → MP(2)"
    assert report(text).sizes == [16, 8, 4]


@pytest.mark.parametrize("name", ["attention", "mixture", "gate", "frames"])
def test_memory_is_near_the_measurement(name, tmp_path):
    (path := tmp_path / "net.arch").write_text(NETS[name], "utf-8")
    estimate = archdsl.check(path).memory(batch=8)
    # What PyTorch keeps for the backward pass differs between its versions.
    assert tuple(estimate) == pytest.approx(measured(path, 8), rel=0.3)


def test_views_take_no_memory_and_weights_count_once():
    def activations(text, batch):
        return report(f"Seq(8, 8) → {text}").memory(batch).activations

    one = 8 * 8 * 4
    assert activations('x.T[1:] → Rearrange("a (b c) → c a b", c=2)', 10) == 10 * one
    assert activations('Rearrange("a b → (b a)")', 10) == 20 * one
    assert activations("(x + exp(w)) where w = Param([8, 8], 0)", 10) == 21 * one


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("(y * g + 1) where g = Param([4], 1)", (3, 3)),
        ("(a * b) → Conv(4, 3) where (a, b) = split(y, 2)", (5, 5)),
        ("(y - mean(y, axis=0, keep=true))", (3, 3)),
        ("(y - mean(y, axis=[1, 2]))", "all"),
        ("(y + roll(y, 2, axis=1)) → Conv(4, 1)", "unknown"),
        ("(y + y.T)", "unknown"),
        ("softmax(y, axis=1)", "unknown"),
        ("concat(y, y, axis=1)", "unknown"),
        ("y[:, :2] → GAP", "unknown"),
        ("(y - mean(y, axis=1, keep=true))", "unknown"),
    ],
)
def test_a_receptive_field_is_right_or_unknown(text, field):
    text = f"2×9×9 → y: Conv(4, 3, p=1) → {text}"
    graph = report(text).flat
    assert receptive_fields(graph)[graph.outputs[""]] == field
    if field != "unknown":
        x = torch.randn(1, 2, 9, 9, requires_grad=True)
        archdsl.load(text=text)(x)[0, 0, 4, 4].backward()
        seen = x.grad.abs().sum((0, 1)) > 0
        cells = (int(seen.any(1).sum()), int(seen.any(0).sum()))
        assert cells == ((9, 9) if field == "all" else field)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(2 - x)", "(x - 2)"),
        ("(x / n) where n = 2", "(x / n) where n = 3"),
        ("(x * x + 1)", "(x * tanh(exp(x)) + 1)"),
        ("(a - b) where (a, b) = split(x, 2)", "(a - b) where (b, a) = split(x, 2)"),
        ("MoE(Linear(4) → ReLU, 2, 1)", "MoE(Linear(4) → GELU, 2, 1)"),
    ],
)
def test_diff_shows_a_changed_equation_once(old, new):
    old, new = (report(f"Seq(3, 4) → {each}") for each in (old, new))
    assert [pair.status for pair in Difference(old, new).layers] == ["changed"]
    assert not Difference(new, new).layers


def test_diff_ignores_how_an_equation_is_spelled():
    old, new = (
        report("[4] → (x*2 + x[::-1])"),
        report("[4] → (x[::-1] + x * n) where n = 2"),
    )
    assert not Difference(old, new).layers


def test_diff_finds_a_place_for_params_and_experts():
    weights = "where g = Param([4], 1), {0} = Param([4], 0)"
    old = report(f"[4] → (x * g + b) {weights.format('b')}")
    new = report(f"[4] → (shift + tanh(x) * g) {weights.format('shift')}")
    assert Difference(old, new).fitting == {"g": "g", "b": "shift"}
    wider = Difference(report(MIXTURE), report(MIXTURE.replace("32", "48")))
    assert list(wider.fitting) == ["moe.gate.weight"]


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("Seq(1, 4) → (softmax(x @ x.T) @ x)", []),
        ("[4] → Linear(4, weight=(w → Linear(4))) where w = Param([4, 4], 0)", []),
        ("Seq(3, 4) → MoE(FC(8), 2, 1)", []),
        ("Seq(3, 4) → MoE(Linear(8) → Linear(4), 2, 1)", ["stacked-linear"]),
        ("Seq(5, 4) → softmax(x → Linear(1))", ["single-softmax"]),
        ("3×4×4 → ChannelDropout(1)", ["full-dropout"]),
    ],
)
def test_warnings(text, codes):
    assert [each.code for each in report(text).diagnostics] == codes


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("3×32×32 → (x + (x → Conv(3, 3)))", "use p=1 in Conv(3, 3)"),
        ("3×32×32 → (x + (x → Conv(8, 1)))", "give Conv(8, 1) 3 features"),
    ],
)
def test_advice_on_an_operator(text, advice):
    assert error(text).help == advice


def test_fix_beside_a_param(run):
    text = "[4] → (x * g) → {} where g = Param([4], 1)"
    Path("net.arch").write_text(text.format("Swish"), "utf-8")
    assert run("check", "--fix", "net.arch").exit_code == 0
    assert Path("net.arch").read_text("utf-8") == text.format("SiLU")


def test_sizes_of_a_net_whose_patches_do_not_divide_its_input():
    net = archdsl.check(text='[3, 30] → Rearrange("c (t p) → t (p c)", p=4)')
    assert "any multiple of 4" in explore(net).text()


def test_fmt_breaks_before_operators_and_lines_up_values():
    terms = " + ".join(["t[:, none] * (w - 1)"] * 5)
    text = f"block B = q@k.T+x[ ::2,… ] where (q,k)=split(x,2),\nlong = {terms}\n->Tanh"
    clean = formatted(Source("", text))
    assert clean.splitlines() == [
        "block B = q @ k.T + x[::2, ...] where (q, k) = split(x, 2),",
        "        long = " + " + ".join(["t[:, none] * (w - 1)"] * 3),
        "               + t[:, none] * (w - 1) + t[:, none] * (w - 1)",
        "               → Tanh",
    ]
    assert formatted(Source("", clean)) == clean


@pytest.mark.parametrize(
    ("place", "wanted"),
    [
        ("k.T", "`2×32×8`"),
        ("@ k", "`2×32×32`"),
        ("heat)", "`[]`"),
        ("x → qkv", "`32×16`"),
        ("qkv", "`32×48`"),
        ("split", "split(t, "),
        ("Param", "A learned tensor"),
    ],
)
def test_hover(place, wanted):
    assert wanted in Answers(Source("", ATTEND), Memos()).hover(ATTEND.index(place))


def test_an_equation_has_one_hint():
    text = "Seq(3, 4) → (softmax(x @ x.T / 2) @ x)"
    hints = dict(Answers(Source("", text), Memos()).hints())
    assert hints == {0: "0 parameters", len(text) - 1: "3×4"}


def test_completion_in_a_half_typed_equation():
    text = "block A = y where (q, k) = split(x, 2, axis=0), y = mean(\nblock B = z where z = x"
    found = Answers(Source("", text), Memos()).completions(text.index("\n"))
    kinds = {each.text: each.kind for each in found}
    assert [name for name in kinds if kinds[name] == "variable"] == ["q", "k", "y", "x"]
    assert (kinds["keep="], kinds["einsum"]) == ("argument", "function")


@pytest.mark.parametrize(
    "name", ["attend", "max", "MoE", "Param", "Buffer", "Each", "rounds", "Map"]
)
def test_explain(run, name):
    assert run("explain", name.lower()).stdout.startswith(f"{name}(")
    assert name in run("explain").stdout.split()
