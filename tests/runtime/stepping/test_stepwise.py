"""The stepwise form against the whole forward pass."""

import contextlib
import os
import random

import pytest
import torch
from support.causal_nets import CAUSAL, LEAKING, net_of
from support.random_equations import seeded

import archdsl
from archdsl.analysis.causality import Leak, Timeline
from archdsl.runtime.examples import example_inputs, relative_error, results

LENGTH = 11


def perturbed(text):
    torch.manual_seed(0)
    model = archdsl.load(text=text).eval()
    with torch.no_grad():
        for each in model.parameters():
            each += 0.1 * torch.randn_like(each)
    return model


def assert_steps_agree(text, pieces):
    model, x = perturbed(text), torch.randn(3, LENGTH, 8)
    step = archdsl.stepwise(model, LENGTH)
    found = torch.cat([step(each) for each in x.split(pieces, 1)], 1)
    assert relative_error(found, model(x)) < 1e-4, text


@pytest.mark.parametrize("name", CAUSAL)
def test_each_kind_of_layer(name):
    for pieces in ([3, 1, 1, 4, 2], [LENGTH]):
        assert_steps_agree(net_of([CAUSAL[name]], LENGTH), pieces)


def test_random_causal_nets():
    draw = random.Random(0)
    for _ in range(int(os.environ.get("ARCHDSL_RANDOM_NETS", "40"))):
        blocks = draw.choices(list(CAUSAL.values()), k=4)
        first = draw.randint(3, LENGTH - 1)
        assert_steps_agree(net_of(blocks, LENGTH, draw), [first, LENGTH - first])


def test_a_random_equation_is_refused_or_steps_as_it_runs():
    stepped = 0
    for seed in [*range(600), 1563, 2295, 2657, 7283]:
        text = seeded(seed).spec()
        report = archdsl.check(text=text)
        sources = [x for x in report.flat.inputs if x.tensor.rank] if report.ok else []
        for source in (x for x in sources if x.tensor.spatial[0] > 1):
            with contextlib.suppress(Leak):
                stepped += steps_agree(text, report.flat, source)
    assert stepped > 100


def steps_agree(text, graph, source):
    """False if results may depend on the length, or some value has other positions than the input."""
    timeline, model = Timeline(graph, [source]), perturbed(text)
    is_shifted = any(each.lead for each in timeline.streams.values())
    if graph.reads_sizes or timeline.latest or is_shifted:
        return False
    inputs = example_inputs(graph, 2, torch.device("cpu"), torch.float32)
    given = {x.name: each for x, each in zip(graph.inputs, inputs)}
    length, x = source.tensor.spatial[0], given.pop(source.name)
    step = archdsl.stepwise(model, length, given)
    pieces = x.split([1, length - 1], timeline.rows[source] + 1)
    runs = [results(step(each)) for each in pieces]
    for y, whole, *parts in zip(graph.outputs.values(), results(model(*inputs)), *runs):
        found = (
            torch.cat(parts, timeline.rows[y] + 1) if y in timeline.rows else parts[1]
        )
        torch.testing.assert_close(found, whole, rtol=1e-3, atol=1e-4, equal_nan=True)
    return True


@pytest.mark.parametrize("name", LEAKING)
def test_a_leak_is_refused_by_name(name):
    block, culprit = LEAKING[name]
    text = net_of([CAUSAL["attention"], block, CAUSAL["mlp"]], LENGTH)
    (error,) = archdsl.check(text=text).errors
    assert error.code == "expect" and error.span.text.startswith(culprit)
    model, x = perturbed(text.removesuffix("expect causal")), torch.randn(1, LENGTH, 8)
    with pytest.raises(archdsl.UsageError, match="a position may see later ones"):
        archdsl.stepwise(model, LENGTH)
    # PyTorch agrees that there is a leak.
    later = torch.cat([x[:, :5], x[:, 5:] + torch.randn(8)], 1)
    assert not torch.equal(model(x)[:, :5], model(later)[:, :5])


@pytest.mark.parametrize(
    "ending", ["Select(-1)", "LSTM(5, last=true)", "h: Id → h[-1]", "h: Id → h[-1:]"]
)
def test_a_net_that_answers_for_its_last_position(ending):
    model = perturbed(f"Seq(9, 8) → GRU(8) → {ending} → Linear(3)")
    step, x = archdsl.stepwise(model, 9), torch.randn(2, 9, 8)
    for start, stop in [(0, 4), (4, 5), (5, 9)]:
        torch.testing.assert_close(step(x[:, start:stop]), model(x[:, :stop]))


def test_a_net_of_one_fixed_length_runs_on_its_start():
    model = perturbed("""net N = Seq(9, 8) → (x + places) → Attention(2, causal=true)
      where places = Param([9, 8], normal(1))""")
    step, x = archdsl.stepwise(model, 6), torch.randn(2, 9, 8)
    found = torch.cat([step(x[:, :2]), step(x[:, 2:6])], 1)
    torch.testing.assert_close(found, model(x)[:, :6])
    with pytest.raises(archdsl.UsageError, match=r"does not take Seq\(10, 8\)"):
        archdsl.stepwise(model, 10)


def test_frames_of_a_video_and_a_condition():
    model = perturbed("""net N = Inputs(video=Map(2, 7, 4, 4), label=[3])
      → Conv(3, 3, p=causal) → Add(Id, label, broadcast=true) → MP([1, 2, 2])""")
    video, label = torch.randn(2, 2, 7, 4, 4), torch.randn(2, 3)
    step = archdsl.stepwise(model, 7, {"label": label})
    found = torch.cat(list(map(step, video.split([1, 6], 2))), 2)
    torch.testing.assert_close(found, model(video, label))


@pytest.mark.parametrize(
    "body",
    [
        "(x / x.shape[0]) → Linear(8)",
        "x[:5]",
        """Attention(2, causal=true, rope=100, rope_scaling="longrope", rope_length=8,
                     rope_short=[1, 1], rope_long=[4, 4])""",
    ],
)
def test_results_that_change_with_the_length_are_refused(body):
    step = archdsl.stepwise(perturbed(f"net N = Seq(9, 8) → {body}"), 9)
    with pytest.raises(archdsl.UsageError, match="other results for its first 8"):
        step(torch.randn(1, 8, 8))


def test_the_model_is_left_as_it_was():
    model = archdsl.load(text="Seq(4, 8) → Linear(8) → DO → BN")
    x = torch.randn(2, 4, 8)
    found = archdsl.stepwise(model, 4)(x)
    assert model.training and not any("forward" in vars(m) for m in model.modules())
    torch.testing.assert_close(found, model.eval()(x))


def test_a_wrong_piece_changes_nothing():
    model, x = perturbed("Seq(4, 8) → GRU(8)"), torch.randn(2, 4, 8)
    step = archdsl.stepwise(model, 4)
    step(x[:, :2])
    for piece, said in [
        (x[:1, 2:], r"shape \[1, 2, 8\], not \[2, 2, 8\]"),
        (x[:, :0], r"not \[2, positions, 8\]"),
        (x, "made for 4 positions"),
    ]:
        with pytest.raises(archdsl.UsageError, match=said):
            step(piece)
    torch.testing.assert_close(step(x[:, 2:]), model(x)[:, 2:])


def test_a_form_is_not_used_after_a_step_has_failed():
    step = archdsl.stepwise(perturbed("Ids(4) → Embed(5, 8) → GRU(8)"), 4)
    with pytest.raises(IndexError):
        step(torch.tensor([[9]]))
    with pytest.raises(archdsl.UsageError, match="failed halfway"):
        step(torch.tensor([[1]]))


def test_a_sequence_of_one_position():
    model, x = perturbed(net_of([CAUSAL["written attention"]], 5)), torch.randn(2, 1, 8)
    torch.testing.assert_close(archdsl.stepwise(model, 1)(x), model(x))


def test_expect_causal_names_its_inputs():
    text = """net N = Inputs(source=Seq(5, 8), target=Seq(4, 8)) → memory: Attention(2)
      → target → Attention(2, causal=true) → Attention(2, context=memory)
      expect causal"""
    assert archdsl.check(text=f"{text}(target)").ok
    assert (
        "memory (Attention) is not masked" in archdsl.check(text=text).errors[0].message
    )
    assert "not an input" in archdsl.check(text=f"{text}(goal)").errors[0].message
    assert archdsl.fmt(f"{text} ( target )").endswith("\n  expect causal(target)\n")
