"""Several inputs and outputs, tensors passed to blocks, backbones, and shared weights."""

import copy

import pytest
import torch
from support.oracle import checked_model
from support.specs import error, said, weighted

import archdsl

BODY = "block Body = a: Linear(3) → b: (Tanh → c: Linear(4) → Linear(5)) → head: Linear(6)\n"


def test_inputs_are_named_arguments_and_outputs_a_dict():
    model = checked_model(
        "Inputs(a=[2], b=[2]) → Outputs(sum=Add(a, b), difference=Sub(Id, b))"
    )
    outputs = model(b=torch.ones(1, 2), a=torch.full((1, 2), 3.0))
    assert {name: y[0, 0].item() for name, y in outputs.items()} == {
        "sum": 4,
        "difference": 2,
    }


def test_one_of_several_inputs_can_be_overridden():
    text = "Inputs(a=[2], b=Ids(3)) → Concat(a, b → Embed(9, 4) → GAP)"
    assert archdsl.check(text=text, input={"b": [7]}).inputs == [(2,), (7,)]


@pytest.mark.parametrize(
    ("chain", "built"),
    [
        ("body: Body → body.a", "body.a"),
        ("body: Body → Concat(body.a, body.b.c)", "body.a body.b.c"),
        ("body: Body → Concat(body.b, body.a)", "body.a body.b.c body.b.2"),
        ("body: Body → Concat(Id, body.a)", "body.a body.b.c body.b.2 body.head"),
        ("body: (a: Linear(3) → Linear(4)) → body.a → Linear(2)", "body.a fc1"),
    ],
)
def test_a_backbone_is_built_as_far_as_it_is_used(chain, built):
    text = f"{BODY}net N = [2] → {chain}"
    assert weighted(text) == built
    checked_model(text)


@pytest.mark.parametrize(
    "text",
    [
        "block B(a, b) = Concat(a → Linear(2), Id, b)\nnet N = [2] → p: FC(3) → q: FC(4) → B(p, q) → B(q, q)",
        "block Only(t) = t → Linear(2)\nnet N = [2] → p: Linear(3) → Add(Only(p), Linear(2))",
        "block All(ts) = Concat(*ts)\nnet N = [2] → p: Linear(3) → q: Tanh → All([p, q])",
        "block Run(part) = part → Tanh\nnet N = [2] → p: Linear(3) → Linear(3) → Run(Add(Id, p))",
        "block L(m) = Res(Attention(2, mask=m))\nnet N(n = 3) = Inputs(x=Seq(3, 4), m=Ids(3)) → h: L(m)^n",
        "[2] → p: Linear(3) → tail: (Tanh → Add(Linear(3), p) → q: Abs → Linear(3)) → Mul(Id, q)",
    ],
)
def test_labelled_tensors_reach_into_blocks_and_groups(text):
    assert sum(parameter.numel() for parameter in checked_model(text).parameters()) > 0


def test_reuse_runs_the_same_weights():
    model = checked_model(
        "Inputs(a=[2, 5], b=[2, 9]) → Sub(tower: (CNN(3, 2) → GAP), b → Reuse(tower))"
    )
    x = torch.randn(2, 2, 5)
    assert not model(x, x).any()
    assert list(model.state_dict()) == ["tower.0.weight", "tower.0.bias"]


@pytest.mark.parametrize(
    ("text", "embed", "head"),
    [
        ("Ids(3) → e: Embed(500, 8) → Linear(500, tie=e)", "e", "fc1"),
        (
            "block In = e: Embed(500, 8)\nnet N = Ids(3) → a: In → b: (LN → Linear(500, tie=a.e))",
            "a.e",
            "b.1",
        ),
    ],
)
def test_a_tied_weight_is_one_parameter_that_starts_small(text, embed, head):
    model = copy.deepcopy(checked_model(text)).to(torch.float64)
    weight = model.get_submodule(embed).weight
    assert model.get_submodule(head).weight is weight
    assert weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[2] → a: Linear(3) → Reuse(a)", "built for a vector of 2"),
        (
            "Inputs(a=[2, 5], b=[2, 9]) → Sub(t: (Conv(2, 1) → Linear(2)), b → Reuse(t))",
            "cannot be reused",
        ),
        ("Ids(3) → e: Embed(5, 8) → Linear(6, tie=e)", "6×8, but the tied one is 5×8"),
        ("[2] → e: Linear(2) → Linear(2, tie=e)", "only the weight of an Embed"),
        ("Inputs(a=[2], b=[2]) → Linear(2)", "nothing uses the input `b`"),
        ("[2] → Outputs(a=Id) → Tanh", "can only end a net"),
        (f"{BODY}net N = [2] → body: Body → body.z", "its labels are a, b and head"),
        (
            "[2] → a: (c: Linear(2) → Tanh) → b: (c: Linear(2) → Tanh) → Add(Id, c)",
            "group.c",
        ),
        ("Seq(4, 4) → Conv(2, 1)", "ChannelsFirst"),
        ("3×8×8 → Attention(1)", "Tokens"),
        ("3×8×8 → LSTM(4)", "Tokens"),
        ("Ids(4) → Linear(4)", "Embed"),
    ],
)
def test_refusals(text, words):
    assert words in said(error(text))


def test_a_net_too_large_for_the_device_is_refused_before_anything_is_allocated():
    text = "[2^20] → Linear(2^20)^4"
    with pytest.raises(
        archdsl.DeviceError,
        match=r"need 16\.0 TiB as torch.float32, but cpu has .* GiB",
    ):
        archdsl.load(text=text)
    assert archdsl.load(text=text, device="meta").fc4.weight.is_meta
