"""Tasks other than folders of classes, fine-tuning, and using what was trained."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits
from sklearn.metrics import jaccard_score, mean_absolute_error, r2_score
from support.exported import onnx_session
from support.paths import RUN_OF_FORMAT_1
from support.photos import TINY, photos
from test_training import REPLICA, THREE_LAYERS, history, scores, two_processes, weights

import archdsl
from archdsl.training import data, running
from archdsl.training.augmenting import Augmented
from archdsl.training.examples import Arrays

UNET = ["unet", "--set", "width=8", "--set", "depth=2", "--input", "3x24x24"]
GPT = [
    "gpt2",
    *(
        f"--set={each}"
        for each in ("vocab=12", "width=32", "depth=2", "heads=2", "length=12")
    ),
]
MLP = ["-e", "[3] → FC(64) → FC(64) → Linear(2)"]
PALETTE = [0, 0, 0, 200, 0, 0, 0, 0, 200]


def train(run, net, data, *options, out="run"):
    result = run("train", *net, "--data", data, "--out", out, *options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def predicted(run, *arguments):
    result = run("predict", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def shapes(folder, count=80, values=(0, 1, 2), mode="P", seed=0):
    """A reddish disc and a bluish box on noise, 48 wide and 36 high."""
    random = np.random.default_rng(seed)
    for part in ("images", "masks"):
        Path(folder, part).mkdir(parents=True)
    for number in range(count):
        image = Image.fromarray(random.integers(90, size=(36, 48, 3), dtype=np.uint8))
        mask = Image.new(mode, image.size, values[0])
        for kind, colour, value in zip(
            ("ellipse", "rectangle"), ("salmon", "skyblue"), values[1:]
        ):
            left, top = random.integers(18, size=2).tolist()
            for canvas, fill in ((image, colour), (mask, value)):
                getattr(ImageDraw.Draw(canvas), kind)(
                    (left, top, left + 24, top + 17), fill
                )
        if mode == "P":
            mask.putpalette(PALETTE)
        image.save(f"{folder}/images/{number}.jpg", quality=95)
        mask.save(f"{folder}/masks/{number}.png")
    return folder


def regression(count=600, seed=0):
    """Neither the features nor the targets are near 0 or near 1 in size."""
    a, b, c = np.random.default_rng(seed).uniform(-1, 1, (3, count))
    x, y = (
        np.stack([1e4 * a + 5e4, b / 1000, c], 1),
        np.stack([300 * a * b + 9000, np.sin(3 * c) / 50], 1),
    )
    np.savez(name := f"numbers{seed}.npz", x=x, y=y)
    return name


def grammar():
    """Each token after the second is 5 more than the one before, modulo 12."""
    ids = np.random.default_rng(0).integers(12, size=(1500, 13))
    for at in range(2, 13):
        ids[:, at] = (ids[:, at - 1] + 5) % 12
    np.savez_compressed("grammar.npz", x=ids)
    return "grammar.npz"


def test_a_unet_segments_shapes(run):
    assert "a class for each position, of 3 classes" in train(
        run, UNET, shapes("data"), "--epochs", 30, "--batch", 8
    )
    assert (
        scores(run, "run", "--data", "data")["miou"] == history("run")[-1]["miou"] > 0.9
    )
    answers = predicted(run, "run", f"{shapes('new', 6, seed=1)}/images")
    found = [Image.open(each["mask"]) for each in answers]
    assert (found[0].size, found[0].mode, found[0].getpalette()) == (
        (48, 36),
        "P",
        PALETTE,
    )
    true = [Image.open(f"new/masks/{Path(each['file']).stem}.png") for each in answers]
    assert jaccard_score(np.ravel(true), np.ravel(found), average="macro") > 0.85
    assert "exists; give another --out" in run("predict", "run", "new/images").stderr


@pytest.mark.parametrize(
    ("mode", "values", "classes"),
    [
        ("L", (0, 255), ["0", "255"]),
        ("L", (0, 1, 255), ["0", "1"]),
        ("L", (0, 128, 255), ["0", "128", "255"]),
        ("RGB", ("black", "red", "white"), ["0", "255", "#ff0000"]),
    ],
)
def test_a_masks_values_are_its_classes(run, mode, values, classes):
    train(run, UNET, shapes("data", 6, values, mode), "--epochs", 1, "--augment")
    assert json.loads(Path("run/run.json").read_text())["classes"] == classes
    assert predicted(run, "run", "data/images/0.jpg")


def test_augmenting_moves_a_mask_with_its_image():
    masks = (
        np.kron(
            np.random.default_rng(0).integers(3, size=(8, 4, 4)), np.ones((8, 8), int)
        )
        * 7
    )
    (images,), moved = Augmented(
        Arrays([masks[:, None].astype("f")], masks), has_masks=True
    ).batch(torch.arange(8))
    assert set(moved.unique().tolist()) == {0, 7, 14}
    assert (
        (moved == images.flatten(1).round()).float().mean()
        > 0.8
        > (moved.numpy() == masks.reshape(8, -1)).mean()
    )


def test_an_mlp_fits_numbers_in_their_own_units(run):
    assert "regression, with the targets scaled" in train(
        run, MLP, regression(), "--epochs", 30
    )
    found = scores(run, "run", "--data", new := regression(50, seed=1))
    true, values = (
        np.load(new)["y"],
        [each["value"] for each in predicted(run, "run", new)],
    )
    assert found["r2"] == pytest.approx(r2_score(true, values))
    assert found["mae"] == pytest.approx(mean_absolute_error(true, values), rel=1e-4)
    assert (found["r2"] > 0.9, found["trained_on"]) == (True, 0)


def test_a_small_gpt_learns_a_grammar_and_continues_it(run):
    assert "predicting the next token" in train(run, GPT, grammar(), "--epochs", 4)
    # Only the second of the twelve tokens cannot be known.
    assert scores(run, "run", "--data", "grammar.npz")["perplexity"] == pytest.approx(
        12 ** (1 / 12), rel=0.15
    )
    assert archdsl.generate(archdsl.load("run"), [3, 0], 5).tolist() == [
        3,
        0,
        5,
        10,
        3,
        8,
        1,
    ]


@pytest.mark.parametrize("task", ["masks", "numbers", "tokens"])
def test_each_task_runs_in_two_processes(run, python, task):
    net, make = {
        "masks": (UNET, lambda: shapes("data", 15)),
        "numbers": (MLP, regression),
        "tokens": (GPT, grammar),
    }[task]
    two_processes(
        python,
        REPLICA,
        "train",
        *net,
        "--data",
        given := make(),
        "--out",
        "run",
        "--epochs",
        1,
    )
    first, second = (dict(torch.load(f"replica{rank}.pt")) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    *_, (name, figure) = history("run")[-1].items()
    assert scores(run, "run", "--data", given)[name] == pytest.approx(figure, rel=1e-3)


def test_one_output_is_binary_and_inputs_go_by_name(run):
    a, b = np.random.default_rng(0).normal(size=(2, 400, 2)).astype(">f4")
    np.savez("data.npz", b=b, a=a, y=np.where(a[:, 0] > b[:, 1], "yes", "no"))
    train(
        run,
        ["-e", "Inputs(a=[2], b=[2]) → Concat(a, b) → FC(16) → Linear(1) → Sigmoid"],
        "data.npz",
    )
    assert scores(run, "run", "--data", "data.npz")["accuracy"] > 0.9
    predictor = archdsl.Predictor("run")
    assert predictor.classes == ["no", "yes"]
    torch.testing.assert_close(
        predictor(a, b)[:, 1:], predictor.model(*predictor.prepare(a, b))
    )


def test_tokens_are_tagged_from_a_dataset_of_ones_own(run, monkeypatch):
    Path("tags.py").write_text(
        """import torch
def make():
    ids = torch.randint(9, (200, 6), generator=torch.Generator().manual_seed(0))
    return [{"ids": x, "labels": (x % 3).where(x > 0, -100)} for x in ids]
"""
    )
    net = ["-e", "Ids(6) → Embed(9, 16) → Linear(3)", "--lr", 0.05, "--epochs", 4]
    train(run, net, "tags.py:make", out="whole")
    assert scores(run, "whole", "--data", "tags.py:make")["miou"] == 1
    with monkeypatch.context() as patch:
        patch.setattr(running, "_publish", Mock(side_effect=KeyboardInterrupt))
        run("train", *net, "--data", "tags.py:make", "--out", "run")
    assert (
        "give --data tags.py:make again"
        in run("train", "--resume", "--out", "run").stderr
    )
    train(run, ["--resume"], "tags.py:make")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


X, IDS = np.ones((9, 3), "f"), np.ones((9, 4), int)


@pytest.mark.parametrize(
    ("text", "arrays", "words"),
    [
        (
            "[3] → Linear(1)",
            {"x": X, "y": np.arange(9)},
            "gives [1] for a sample, and its label in",
        ),
        ("[3] → Linear(3)", {"x": X, "y": np.eye(9, 3)}, "one-hot"),
        ("[3] → Linear(2)", {"x": X, "y": X / 2}, "is [3] numbers"),
        (
            "[4] → Linear(3)",
            {"x": X, "y": X / 2},
            "takes [4] as its input, but a sample is [3]",
        ),
        ("[3] → Linear(3)", {"x": X * np.nan, "y": X}, "sample 0 of"),
        ("[3] → Linear(3)", {"x": X, "y": X[1:]}, "have 9 and 8 rows"),
        ("[3] → Linear(3)", {"data": X}, "but the net needs x"),
        ("[3] → Linear(3)", {"x": X, "y": np.array([{}] * 9)}, "Python objects"),
        ("[3] → Linear(3)", {"x": X}, "has no labels"),
        (
            "Ids(4) → Embed(5, 4) → Attention(1) → Linear(5)",
            {"x": IDS},
            "could read the next token",
        ),
        ("Ids(4) → Embed(5, 4) → Linear(5)", {"x": 5 * IDS}, "ids from 5 to 5"),
    ],
)
def test_unclear_data_is_refused_before_anything_is_written(run, text, arrays, words):
    np.savez("data.npz", **arrays)
    result = run("train", "-e", text, "--data", "data.npz", "--out", "run")
    assert (result.exit_code, words in result.stderr, Path("run").exists()) == (
        2,
        True,
        False,
    ), result.stderr


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda mask: mask.unlink(), "has no mask"),
        (
            lambda mask: Image.new("L", (5, 5)).save(mask),
            "is 5×5, but its image is 36×48",
        ),
        (lambda mask: Image.new("L", (48, 36)).save(mask, "JPEG"), "JPEG blurs"),
    ],
)
def test_a_bad_mask_is_named(run, spoil, words):
    spoil(Path(shapes("data", 4), "masks/2.png"))
    assert words in run("train", *UNET, "--data", "data", "--out", "run").stderr


def test_predict_names_a_held_out_digit_and_each_unreadable_file(run):
    train(run, ["-e", THREE_LAYERS], "digits", "--epochs", 5)
    Path("new/more").mkdir(parents=True)
    held_out = data.find("digits").split(0)[1][:20]
    for number, (image, _) in enumerate(held_out):
        Image.fromarray(image).save(f"new/more/{number:02}.png")
    Path("new/more/07b.png").write_text("not an image")
    result = run("predict", "run", "new", "nowhere.png", "--json")
    answers = json.loads(result.stdout)
    assert (result.exit_code, result.stderr.count("error: cannot read the image")) == (
        2,
        2,
    )
    assert (
        sum(
            x["class"] == label for x, (_, label) in zip(answers, held_out, strict=True)
        )
        >= 18
    )

    predictor, image = archdsl.Predictor("run"), held_out[0].image
    for form in (image, Image.fromarray(image), answers[0]["file"], [image]):
        assert predictor(form).max().item() == pytest.approx(
            answers[0]["probability"], abs=1e-5
        )
    torch.testing.assert_close(
        predictor.optimize()(image),
        predictor.model(predictor.prepare(image)).softmax(1),
    )

    run("build", "run", "--emit", "onnx", "-o", "run.onnx")
    session = onnx_session("run.onnx")
    given = json.loads(session.get_modelmeta().custom_metadata_map["archdsl recipe"])[
        "preprocessing"
    ]
    x = ((image / 255 - given["mean"]) / given["std"]).astype("f")[None, None]
    assert str(session.run(None, {"input": x})[0].argmax()) == answers[0]["class"]


def test_a_run_of_format_1_predicts(run):
    image = np.rint(load_digits().images[0] * 255 / 16).astype(np.uint8)
    assert archdsl.Predictor(RUN_OF_FORMAT_1)(image).argmax() == 0


def test_a_mean_without_a_deviation_is_refused():
    with pytest.raises(archdsl.UsageError, match="both mean and std"):
        archdsl.Predictor(RUN_OF_FORMAT_1, mean=[0.5])


@pytest.mark.download
def test_published_weights_predict_as_their_own_library_does(run, from_hub):
    import timm
    from sklearn.datasets import load_sample_image

    image, published = (
        Image.fromarray(load_sample_image("flower.jpg")),
        from_hub("timm/resnet18.a1_in1k"),
    )
    image.save("flower.png")
    (answer,) = predicted(run, "resnet18", "flower.png", "--weights", published)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    shares, classes = model(transform(image)[None])[0].softmax(0).topk(2)
    names = [
        timm.data.ImageNetInfo().index_to_description(each) for each in classes.tolist()
    ]
    assert [each["class"].split(",")[0] for each in answer["top"][:2]] == [
        name.split(",")[0] for name in names
    ]
    assert [each["probability"] for each in answer["top"][:2]] == pytest.approx(
        shares.tolist(), abs=0.01
    )


def test_the_best_epochs_weights_are_kept(run):
    np.savez(
        "noise.npz",
        x=np.random.default_rng(0).normal(size=(40, 3)),
        y=np.arange(40) % 2,
    )
    assert "has those of epoch" in train(
        run, MLP, "noise.npz", "--epochs", 30, "--lr", 0.03
    )
    best = min(history("run"), key=lambda each: each["validation_loss"])
    assert best["epoch"] < 30
    assert (
        scores(run, "run", "--weights", "run/best.safetensors", "--data", "noise.npz")[
            "accuracy"
        ]
        == best["accuracy"]
    )
    assert not torch.equal(
        weights("run")["fc1.weight"],
        safetensors.torch.load_file("run/best.safetensors")["fc1.weight"],
    )


BACKBONE = """net Base(depth = 2) = 3×8×8 → stage: (Conv(4, 3, p=1) → BN → ReLU)^depth → GAP → fc: Linear(5)
net Mine = 3×8×8 → body: Base → body.stage → GAP → head: Linear(3)
"""


def test_a_frozen_body_keeps_its_weights_and_statistics(run):
    Path("nets.arch").write_text(BACKBONE, "utf-8")
    base = archdsl.load("nets.arch:Base").state_dict()
    torch.save(base, "base.pt")
    options = "--weights", "base.pt", "--mean", 0, "--std", 1, "--epochs", 1, "--freeze"
    printed = train(run, ["nets.arch:Mine"], photos("data"), *options, "body")
    assert (
        "under body. Started anew: head.weight and head.bias. Dropped: fc.weight and fc.bias."
        in printed
    )
    assert all(
        torch.equal(x, base[name[5:]])
        for name, x in weights("run").items()
        if name.startswith("body.")
    )
    wrong = run(
        "train", "nets.arch:Mine", "--data", "data", "-o", "other", *options, "bdy"
    )
    assert "weights are under body and head" in wrong.stderr
    with pytest.raises(archdsl.WeightsError):
        archdsl.load(
            "nets.arch:Mine",
            weights=archdsl.load("nets.arch:Base", depth=3).state_dict(),
        )


@pytest.mark.download
@pytest.mark.parametrize(
    "net",
    [
        {"spec": "bert_base", "classes": 2},
        {
            "text": """from "bert" import bert_base
                net N = Inputs(ids=Ids(8), mask=Ids(8), segments=Ids(8))
                → body: bert_base → Select(0) → head: Linear(2)"""
        },
    ],
)
def test_a_head_on_published_bert(from_hub, net):
    with pytest.warns(
        UserWarning,
        match=r"agrees with config.json. Started anew: \w+.weight and \w+.bias\.",
    ):
        archdsl.load(**net, weights=from_hub("google-bert/bert-base-uncased"))


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (
            torch.ones(2, 1, 28, 28),
            r"takes x as floats of shape \[batch, 1, 32, 32\], but got float32 \[2, 1, 28, 28\]",
        ),
        (torch.ones(2, 1, 32, 32).byte(), "but got uint8"),
        (np.ones((2, 1, 32, 32)), "a ndarray, which is not a tensor"),
    ],
)
def test_a_wrong_input_is_told_what_the_model_takes(x, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        archdsl.load("lenet5")(x)


def test_a_run_of_format_1_resumes(run, monkeypatch):
    train(run, ["-e", TINY], photos("data"), "--epochs", 2, out="whole")
    with monkeypatch.context() as patch:
        patch.setattr(running, "_publish", Mock(side_effect=KeyboardInterrupt))
        run("train", "-e", TINY, "--data", "data", "--epochs", 2, "-o", "run")
    stored = json.loads(Path("run/run.json").read_text())
    older = json.loads((RUN_OF_FORMAT_1 / "run.json").read_text())
    stored = {key: stored[key] for key in older} | {"format": 1}
    stored["settings"] = {key: stored["settings"][key] for key in older["settings"]}
    Path("run/run.json").write_text(json.dumps(stored))
    shutil.copytree("run", "older")
    assert run("train", "--resume", "-o", "older").exit_code == 0
    torch.testing.assert_close(weights("older"), weights("whole"), rtol=0, atol=0)
