"""A checkpoint's preprocessing and labels, against timm and transformers."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import timm.data
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from support.photos import photos

from archdsl import UsageError
from archdsl.analysis.runs import Decoding
from archdsl.training.images import pixels
from archdsl.training.provenance import Provenance

COLOURS = "3×8×8 → GAP → fc: Linear(3)"
ORDER = ["red", "green", "blue"]
PLAIN = ["--mean", 0, "--std", 1]
MOMENTS = {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.1]}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    whole = Image.fromarray(load_sample_image("china.jpg"))
    for width, height in [(640, 427), (301, 427), (203, 150), (99, 99), (331, 207)]:
        whole.crop((0, 0, width, height)).save(folder / f"{width}.png")
    return list(folder.iterdir())


def assert_prepared_like(transform, weights, pictures):
    provenance = Provenance(str(weights))
    found = provenance.normalisation()
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (found.mean, found.std))
    for path in pictures:
        expected = torch.as_tensor(transform(Image.open(path))).float()
        shape = tuple(expected.shape)
        ours = torch.tensor(
            pixels(path, shape, Decoding(resize=provenance.resize(shape)))
        )
        torch.testing.assert_close(
            (ours / 255 - mean) / std, expected, atol=1e-4, rtol=1e-5
        )


def as_transform(processor):
    return lambda image: processor(image)["pixel_values"][0]


@pytest.mark.parametrize(
    "config",
    [
        {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": [3, 65, 65], "crop_pct": 0.9, "interpolation": "bilinear"},
        {"input_size": [3, 64, 64], "crop_pct": 0.8, "crop_mode": "squash"},
        {"input_size": [3, 48, 80]},
    ],
)
def test_images_are_prepared_as_timm_does(tmp_path, pictures, config):
    config = config | MOMENTS
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, config))
    assert_prepared_like(transform, tmp_path, pictures)
    (tmp_path / "model.safetensors").touch()
    assert_prepared_like(transform, tmp_path / "model.safetensors", pictures)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ViT", {"size": 64}),
        ("ViT", {"size": {"height": 32, "width": 48}, "do_normalize": False}),
        ("ViT", {"size": 32, "do_rescale": False, "resample": 0}),
        ("ViT", {"size": 32, "rescale_factor": 1 / 127.5}),
        ("DeiT", {}),
        ("Beit", {}),
        ("ConvNext", {"size": 224, "crop_pct": 0.9}),
        ("ConvNext", {}),
        ("Bit", {"size": {"shortest_edge": 73}, "crop_size": 64}),
        ("CLIP", {"size": 64, "crop_size": 64}),
        ("MobileNetV1", {}),
        ("MobileNetV2", {}),
    ],
)
def test_images_are_prepared_as_transformers_does(tmp_path, pictures, family, config):
    config = config | {f"image_{key}": each for key, each in MOMENTS.items()}
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**config)
    processor.save_pretrained(tmp_path / "full")
    assert_prepared_like(as_transform(processor), tmp_path / "full", pictures)
    # Older files leave out what is the default.
    config["feature_extractor_type"] = f"{family}FeatureExtractor"
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert_prepared_like(as_transform(processor), tmp_path, pictures)


@pytest.mark.download
def test_a_timm_model_on_the_hub_scores_imagenet_classes(run, from_hub, pictures):
    weights = from_hub("timm/resnet18.a1_in1k")
    config = timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
    for larger in (False, True):
        resolved = timm.data.resolve_data_config({}, config, use_test_size=larger)
        assert_prepared_like(timm.data.create_transform(**resolved), weights, pictures)
    Path("data/Daisy").mkdir(parents=True)
    Image.fromarray(load_sample_image("flower.jpg")).save("data/Daisy/0.png")
    found = scores(run, "resnet18", "--weights", weights, "--data", "data")
    assert (found["top5"], found["classes"][985]["name"]) == (1, "Daisy")


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (
            "config",
            {"pretrained_cfg": {"crop_mode": "border"}},
            "'border' is not known",
        ),
        (
            "preprocessor_config",
            {"image_processor_type": "LevitImageProcessor"},
            "Levit",
        ),
        ("preprocessor_config", {"size": {"longest_edge": 9}}, "is not known"),
        ("config", "text", "cannot read"),
    ],
)
def test_steps_that_cannot_be_followed_are_refused(tmp_path, name, config, message):
    (tmp_path / f"{name}.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        Provenance(str(tmp_path)).resize((3, 8, 8))


def model(**config):
    """Weights that give red, green and blue in that order, which is not the sorted one."""
    Path("model").mkdir()
    tensors = {"fc.weight": 9 * torch.eye(3), "fc.bias": torch.zeros(3)}
    safetensors.torch.save_file(tensors, "model/model.safetensors")
    if config:
        own = {"mean": [0.5], "std": [0.5], "crop_pct": 0.5}
        Path("model/config.json").write_text(
            json.dumps(config | {"pretrained_cfg": own})
        )
    return ["-e", COLOURS, "--weights", "model", "--data", photos("data")]


def scores(run, *arguments):
    result = run("eval", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "config",
    [
        {"label_names": ORDER},
        {"id2label": {"2": "Blue", "0": "crimson, red", "1": "GREEN"}},
    ],
)
def test_a_checkpoints_labels_give_the_order(run, config):
    arguments = model(**config)
    assert scores(run, *arguments)["accuracy"] == 1
    assert run("train", *arguments, "-o", "run", "--epochs", 1).exit_code == 0
    stored = json.loads(Path("run/run.json").read_text())
    assert stored["classes"] == ORDER
    assert stored["preprocessing"]["resize"]["size"] == [16, 16]
    assert scores(run, "run", "--data", "data")["accuracy"] == 1


def test_eval_crops_as_the_checkpoint_says(run):
    arguments = model(label_names=ORDER)[:-1]
    framed = Image.new("RGB", (32, 32), "blue")
    framed.paste("red", (7, 7, 25, 25))
    Path("framed/red").mkdir(parents=True)
    framed.save("framed/red/0.png")
    assert scores(run, *arguments, "framed")["accuracy"] == 1


def test_a_label_that_two_outputs_have_is_refused(run):
    result = run("eval", *model(label_names=["red", "red", "blue"]))
    assert "red could be output 0 or 1" in result.stderr


def test_nothing_is_assumed_of_a_bare_checkpoint(run):
    arguments = model()
    named = ["--classes", "red,green,blue"]
    assert "give --mean" in run("train", *arguments, "-o", "run").stderr
    assert "give --mean" in run("eval", *arguments, *named).stderr
    assert "list them with --classes" in run("eval", *arguments, *PLAIN).stderr
    Path("names.txt").write_text(
        "\ufeffred\r\ngreen\r\nblue\r\n\r\n", "utf-8", newline=""
    )
    for option, accuracy in [(named[1], 1), ("names.txt", 1), ("sorted", 1 / 3)]:
        found = scores(run, *arguments, *PLAIN, "--classes", option)
        assert (found["accuracy"], found["trained_on"]) == (accuracy, None)
    train = ["train", *arguments, *PLAIN, "-o", "run", "--epochs", 1]
    assert "must name each" in run(*train, "--classes", "red,blue").stderr
    assert run(*train, *named).exit_code == 0
    assert scores(run, "run", "--data", "data")["accuracy"] == 1


def test_a_copy_of_a_runs_weights_is_not_bare(run):
    run("train", *model(label_names=ORDER), "-o", "run", "--epochs", 1)
    shutil.copy("run/model.safetensors", "best.safetensors")
    new = ["--data", photos("new", seed=1)]
    found = scores(run, "-e", COLOURS, "--weights", "best.safetensors", *new)
    assert found == scores(run, "run", *new) | {"trained_on": None}
    assert Path.cwd().name.encode() not in Path("best.safetensors").read_bytes()


def test_weights_may_be_links_as_in_the_hubs_cache(run):
    arguments = model(label_names=ORDER)
    link = Path("model/model.safetensors")
    link.symlink_to(link.rename("blob").resolve())
    result = run("train", *arguments, "--weights", link, "-o", "run", "--epochs", 1)
    assert "(red, green and blue)" in result.stdout
    assert (
        "has finished"
        in run("train", "--resume", "-o", "run", "--weights", "blob").stdout
    )
