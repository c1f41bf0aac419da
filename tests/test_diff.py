import json
from pathlib import Path

import pytest
import torch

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
