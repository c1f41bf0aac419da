"""`archdsl eval`, against scikit-learn."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from sklearn import metrics
from support.paths import RUN_OF_FORMAT_1
from support.photos import TINY, photos

from archdsl.training import charts, data
from archdsl.training.scores import Scores

CLASSES = list("abcdefg")


@pytest.mark.parametrize("tied", [False, True])
def test_scores_match_scikit_learn(tied):
    # The last class has no samples.
    labels = torch.randint(6, (300,))
    logits = (
        torch.randn(12, 7)[torch.randint(12, (300,))] if tied else torch.randn(300, 7)
    )
    found = Scores(logits, labels, CLASSES).to_json()

    chosen, probabilities, every = (
        logits.argmax(1),
        logits.double().softmax(1),
        range(7),
    )
    aps = [
        metrics.average_precision_score(labels == each, probabilities[:, each])
        for each in range(6)
    ]
    assert [each["ap"] for each in found["classes"]] == pytest.approx(
        [*aps, None], abs=1e-6
    )
    assert found["map"] == pytest.approx(sum(aps) / 6, abs=1e-6)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(labels, chosen))
    assert found["top5"] == pytest.approx(
        metrics.top_k_accuracy_score(labels, probabilities, k=5, labels=every)
    )
    counts = [
        [[each["tn"], each["fp"]], [each["fn"], each["tp"]]]
        for each in found["classes"]
    ]
    assert (
        counts
        == metrics.multilabel_confusion_matrix(labels, chosen, labels=every).tolist()
    )
    for key, oracle in [
        ("precision", metrics.precision_score),
        ("recall", metrics.recall_score),
    ]:
        expected = oracle(
            labels, chosen, labels=every, average=None, zero_division=float("nan")
        )
        ours = [
            float("nan") if each[key] is None else each[key]
            for each in found["classes"]
        ]
        assert ours == pytest.approx(expected.tolist(), nan_ok=True)


def test_class_names_stay_text_in_pictures(tmp_path):
    names = ["<script>&", "$x^$", "_hidden", "猫"]
    charts.draw_scores(Scores(torch.eye(4), torch.arange(4), names), tmp_path)
    for picture in ("confusion.svg", "precision-recall.svg"):
        text = "".join(ElementTree.parse(tmp_path / picture).getroot().itertext())
        assert [name for name in names if name not in text] == []


@pytest.fixture
def trained(run):
    options = ["--epochs", 10, "--batch", 4, "--lr", 0.05]
    assert (
        run(
            "train", "-e", TINY, "--data", photos("data"), "-o", "run", *options
        ).exit_code
        == 0
    )
    return lambda *arguments: json.loads(run("eval", *arguments, "--json").stdout)


def test_classes_are_matched_by_name(run, trained):
    found = trained("run", "--data", photos("reds", ["red"]))
    assert (found["accuracy"], found["map"]) == (1, 1)
    assert [(each["name"], each["tp"]) for each in found["classes"]] == [
        ("blue", 0),
        ("green", 0),
        ("red", 10),
    ]
    assert Path("run/eval/confusion.svg").exists()
    assert (
        "no class pink"
        in run("eval", "run", "--data", photos("other", ["pink"])).stderr
    )


def test_the_images_it_was_trained_on_are_not_scored(trained):
    shutil.move("data", "moved")
    assert trained("run", "--data", "moved")["samples"] == 6


def test_weights_inside_a_run_bring_its_classes_and_preprocessing(trained):
    found = trained("-e", TINY, "--weights", "run/model.safetensors", "--data", "data")
    assert found == trained("run", "--data", "data")


def test_a_spec_with_weights(run, trained):
    stored = json.loads(Path("run/run.json").read_text())["preprocessing"]
    options = [f"--{key}={','.join(map(str, stored[key]))}" for key in ("mean", "std")]
    spec = [
        "-e",
        TINY,
        "--weights",
        shutil.copy("run/model.safetensors", "."),
        *options,
    ]
    photos("new", seed=1)
    expected = trained("run", "--data", "new") | {"trained_on": None}
    assert trained(*spec, "--data", "new") == expected
    two = ["--data", photos("two", ["red", "blue"]), "--classes", "sorted"]
    assert "train it on the data first" in run("eval", *spec, *two).stderr


@pytest.mark.parametrize("model", [["run"], ["-e", TINY, "--weights", "run"]])
def test_copies_of_trained_images_are_counted(run, trained, model):
    photos("other/train", seed=1)
    shutil.copytree("data", "other/val")
    assert trained(*model, "--data", "other")["trained_on"] == 24
    for path in Path("other/val").glob("*/*"):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    assert "24 were trained on" in run("eval", *model, "--data", "other").stderr
    assert trained(*model, "--data", "other/train")["trained_on"] == 0


def test_train_says_if_its_validation_part_has_copies(run):
    shutil.copytree(photos("data/train"), "data/val")
    result = run("train", "-e", TINY, "--data", "data", "-o", "run", "--epochs", 1)
    assert "30 are copies" in result.stdout


def test_a_second_seed_holds_out_digits_that_the_first_trained_on(run):
    first = RUN_OF_FORMAT_1
    run("train", first, "--data", "digits", "-o", "run", "--seed", 1, "--epochs", 1)
    digits = data.find("digits")
    held = [{each.digest() for each in digits.split(seed)[1]} for seed in (0, 1)]
    found = json.loads(run("eval", "run", "--data", "digits", "--json").stdout)
    assert found["trained_on"] == len(held[1] - held[0]) > 0
