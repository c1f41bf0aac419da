import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.paths import RUN_OF_FORMAT_1

import archdsl

OLD = "[8] → FC(16) → FC(12) → Linear(4)"


def loaded(old, new):
    checkpoint, model = archdsl.load(text=old).state_dict(), archdsl.load(text=new)
    with pytest.warns(UserWarning, match="Started anew|Dropped"):
        report = archdsl.load_weights(
            model, checkpoint, saved_from=archdsl.check(text=old)
        )
    sources = {
        name.removesuffix(".weight"): key.removesuffix(".weight")
        for name, tensor in model.state_dict().items()
        for key, saved in checkpoint.items()
        if name.endswith("weight") and torch.equal(tensor, saved)
    }
    return sources, report


def test_the_listing(run, snapshot):
    Path("a.arch").write_text(OLD, "utf-8")
    Path("b.arch").write_text(
        "[8] → FC(16) → FC(16) → DO → FC(12) → Linear(5)", "utf-8"
    )
    assert run("diff", "a.arch", "b.arch").stdout == snapshot


def test_a_net_does_not_differ_from_itself(run):
    found = json.loads(run("diff", "resnet50", "resnet50", "--json").stdout)
    assert (found["layers"], found["not_fitting"], found["ambiguous"]) == ([], [], [])
    assert all(old == new for old, new in found["fitting"].items())


def test_batch_norms_are_all_that_vgg16_bn_adds(run):
    found = json.loads(run("diff", "vgg16", "vgg16_bn", "--json").stdout)
    assert [(layer["status"], layer["b"]["kind"]) for layer in found["layers"]] == [
        ("added", "BN")
    ] * 13
    assert (found["fitting"]["features.2.weight"], found["ambiguous"]) == (
        "features.3.weight",
        [],
    )


@pytest.mark.parametrize(
    ("old", "new", "sources"),
    [
        (
            OLD,
            "[8] → FC(16) → FC(16) → FC(12) → Linear(4)",
            {"fc1": "fc1", "fc3": "fc2", "fc4": "fc3"},
        ),
        (OLD, "[8] → FC(16) → Linear(4)", {"fc1": "fc1"}),
        (
            "[8] → FC(8) → FC(8)",
            "[8] → FC(8) → extra: FC(8) → FC(8)",
            {"fc1": "fc1", "fc2": "fc2"},
        ),
        (
            "[8] → FC(8) → FC(8)",
            "[8] → FC(8) → fc1: FC(8) → fc2: FC(8)",
            {"fc1": "fc1", "fc2": "fc2"},
        ),
    ],
)
def test_weights_follow_their_layers(old, new, sources):
    assert loaded(old, new)[0] == sources


def test_the_report_names_what_is_new_and_what_is_dropped():
    _, report = loaded(OLD, "[8] → FC(16) → Linear(4)")
    assert report.restarted == ["fc2.weight", "fc2.bias"]
    assert report.dropped == ["fc2.weight", "fc2.bias", "fc3.weight", "fc3.bias"]


@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 2)])
def test_an_ambiguous_alignment_asks_for_labels(old, new):
    text = "[8] → FC(8)^{} → Linear(2)"
    checkpoint = archdsl.load(text=text.format(old)).state_dict()
    with pytest.raises(archdsl.WeightsError, match="ambiguous.*labels"):
        archdsl.load_weights(
            archdsl.load(text=text.format(new)),
            checkpoint,
            saved_from=archdsl.check(text=text.format(old)),
        )


def test_the_checkpoint_must_be_that_of_the_named_spec():
    with pytest.raises(archdsl.WeightsError, match="said to be saved from"):
        archdsl.load_weights(
            archdsl.load(text=OLD),
            archdsl.load(text=OLD).state_dict(),
            saved_from="lenet5",
        )


def differences(old, new):
    return archdsl.diff(archdsl.check(text=old), archdsl.check(text=new))


TWO = "Inputs(l=[4], r=[4]) → "
MASKED = "Inputs(x=Seq(3, 4), m=Ids(3)) → Attention(2{}) → Add(Id, m → Embed(2, 4))"
TIED = "Ids(3) → e: Embed(5, 2) → Linear(5{})"
TOWERS = TWO + "Sub(l → t: Linear(4), r → {})"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "[4] → Res(FC(4) → Linear(4))",
            "[4] → FC(4) → Res(Linear(4))",
            "takes (fc2, relu1), not (fc2, input)",
        ),
        ("[4] → Sub(Id, Tanh)", "[4] → Sub(Tanh, Id)", "takes (tanh1, input)"),
        (TWO + "Concat(l, r)", TWO + "Concat(r, l)", "takes (r, l), not (l, r)"),
        (MASKED.format(", mask=m"), MASKED.format(""), "not (x, mask=m)"),
        (TWO + "Sub(l, r)", "Inputs(r=[4], l=[4]) → Sub(l, r)", "Inputs: l="),
        (TWO + "Sub(l, r)", "Inputs(l=[4], s=[4]) → Sub(l, s)", "Inputs: l="),
        (
            "[4] → Outputs(a=Id, b=Tanh)",
            "[4] → Outputs(a=Id, c=Tanh)",
            "a and b → a and c",
        ),
        (TWO + "Outputs(a=l, b=r)", TWO + "Outputs(a=r, b=l)", "a comes from r, not l"),
        (TIED.format(""), TIED.format(", tie=e"), "tied to e"),
        (TIED.format(", tie=e"), TIED.format(""), "untied"),
        (TOWERS.format("Linear(4)"), TOWERS.format("Reuse(t)"), "now reuses t"),
        (TOWERS.format("Reuse(t)"), TOWERS.format("Linear(4)"), "no longer reuses t"),
    ],
)
def test_changed_wiring_is_a_difference(old, new, words):
    found, same = differences(old, new), differences(old, old)
    assert words in str(found)
    assert found.to_json()["layers"] or found.to_json()["interface"]
    assert not (same.layers or same.interface)


def branch(shape, order, depth):
    """`shape` draws the same branch each time, and `order` writes its sums and products in any order."""
    layers = []
    for _ in range(shape.randint(1, 2)):
        if depth and shape.random() < 0.6:
            parts = [
                branch(shape, order, depth - 1) for _ in range(shape.randint(2, 3))
            ]
            order.shuffle(parts)
            layers.append(f"{shape.choice(['Add', 'Mul'])}({', '.join(parts)})")
        else:
            layers.append(shape.choice(["Linear(4)", "Linear(4)", "FC(4)", "Tanh"]))
    return " → ".join(layers)


def shuffled_net(seed, order, edit=""):
    shape = random.Random(seed)
    outputs = []
    for name in "abc":
        sides = [f"{side} → {branch(shape, order, 2)}" for side in "lr"]
        order.shuffle(sides)
        outputs.append(f"{name}=Add({', '.join(sides)}){edit}")
    order.shuffle(outputs)
    return f"{TWO}Outputs({', '.join(outputs)})"


@pytest.mark.parametrize("edit", ["", " → DO"])
@pytest.mark.parametrize("seed", range(6))
def test_an_order_that_does_not_matter_changes_nothing(seed, edit):
    order = random.Random(seed)
    old, new = shuffled_net(seed, order), shuffled_net(seed, order, edit)
    found = differences(old, new)
    assert [pair.status for pair in found.layers] == ["added"] * 3 * bool(edit)
    assert not found.interface
    before, after = archdsl.load(text=old), archdsl.load(text=new).eval()
    archdsl.load_weights(after, before.state_dict(), saved_from=archdsl.check(text=old))
    inputs = torch.randn(2, 3, 4)
    torch.testing.assert_close(after(*inputs), before(*inputs))


def test_a_layer_stays_with_its_output_when_the_other_is_renamed():
    found = differences(
        "[4] → Outputs(mu=Linear(2), logvar=Linear(2))",
        "[4] → Outputs(sigma=Linear(2), mu=Linear(2))",
    )
    assert found.fitting["fc1.weight"] == "fc2.weight"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            TWO + "Concat(l, r) → Linear(2)",
            TWO + "Concat(r, l) → Linear(2)",
            "old order",
        ),
        (
            "[4] → Concat(FC(4), Linear(4)) → BN",
            "[4] → Concat(Linear(4), FC(4)) → BN",
            "old order",
        ),
        (
            TWO + "Add(l → FC(4), r → Linear(4))",
            TWO + "Add(r → FC(4), l → Linear(4))",
            "ambiguous",
        ),
    ],
)
def test_weights_that_could_be_crossed_are_refused(old, new, words):
    checkpoint, model = archdsl.load(text=old).state_dict(), archdsl.load(text=new)
    with pytest.raises(archdsl.WeightsError, match=words):
        archdsl.load_weights(model, checkpoint, saved_from=archdsl.check(text=old))


def test_a_tied_weight_that_is_kept_is_neither_new_nor_dropped():
    with_head, without = TIED.format(", tie=e"), "Ids(3) → e: Embed(5, 2)"
    assert loaded(without, with_head)[1].restarted == ["fc1.bias"]
    assert loaded(with_head, without)[1].dropped == ["fc1.bias"]


def test_a_runs_weights_follow_reordered_branches_by_themselves(tmp_path):
    text = "net Digits(classes = 10) = 1×8×8 → Add({}) → Linear(classes)"
    old, new = text.format("FC(4), Linear(4)"), text.format("Linear(4), FC(4)")
    run = shutil.copytree(RUN_OF_FORMAT_1, tmp_path / "run")
    (run / "spec/net.arch").write_text(old, "utf-8")
    trained, x = archdsl.load(text=old), torch.randn(2, 1, 8, 8)
    safetensors.torch.save_model(trained, run / "model.safetensors")
    torch.testing.assert_close(archdsl.load(text=new, weights=run)(x), trained(x))
