"""A run's folder through kills, full disks and divergence, and runs without the newer keys."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from support.paths import RUN_OF_FORMAT_1
from support.photos import TINY, photos

from archdsl.analysis.runs import Run
from archdsl.training import running
from archdsl.training.images import pixels

resource = pytest.importorskip("resource")

FILES = {
    *(
        "run.json",
        "spec",
        "model.safetensors",
        "best.safetensors",
        "history.json",
        "seen.txt",
        "seen-pixels.txt",
    ),
    *("learning.svg", "confusion.svg", "precision-recall.svg"),
}


def train(run, *options, text=TINY, out="run"):
    return run(
        "train", "-e", text, "--data", "data", "-o", out, "--epochs", 2, *options
    )


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


@contextmanager
def room_for(size):
    """No file can grow past this, which a writer meets as it does a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("text", "size", "file"),
    [
        (TINY, 1000, "the decoded images"),
        ("3×1×1 → Linear(3)", 300, "run/run.json"),
        ("3×8×8 → FC(64) → Linear(3)", 100_000, "run/checkpoint.pt"),
        ("3×1×1 → Linear(3)", 15_000, "run/learning.svg"),
    ],
)
def test_a_full_disk_is_one_line_and_the_run_goes_on_later(run, text, size, file):
    photos("data")
    with room_for(size):
        result = train(run, text=text)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: cannot write {file}")
    assert result.stderr.count("\n") == 1
    assert train(run, "--resume", text=text).exit_code == 0
    assert names("run") == FILES


def test_weights_that_do_not_fit_on_the_disk_are_one_line(run, monkeypatch):
    photos("data")
    monkeypatch.setattr(running, "_save", Mock())
    with room_for(20_000):
        result = train(run, text="3×8×8 → FC(64) → Linear(3)")
    assert (
        result.stderr == "error: cannot write run/model.safetensors: File too large\n"
    )


@pytest.mark.parametrize(
    "file", ["run.json", "checkpoint.pt", "model.safetensors", "confusion.svg"]
)
def test_resuming_clears_what_a_killed_save_left(run, monkeypatch, file):
    photos("data")
    replace = Path.replace

    def stop_before(scratch, target):
        if target.name == file:
            # A kill runs no clean-up, so it would leave exactly this.
            shutil.copytree("run", "killed")
            raise KeyboardInterrupt
        return replace(scratch, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop_before)
        train(run)
    assert names("killed") - FILES - {"checkpoint.pt"}
    assert train(run, "--resume", out="killed").exit_code == 0
    assert names("killed") == FILES
    assert names(".") == {"data", "run", "killed"}


def test_an_empty_folder_is_filled_not_replaced(run):
    photos("data")
    Path("disk/lost+found").mkdir(parents=True)
    before = Path("disk").stat().st_ino
    assert train(run, out="disk").exit_code == 0
    assert Path("disk").stat().st_ino == before


def test_someones_own_spec_folder_is_not_taken_for_debris(run):
    photos("data")
    Path("run/spec").mkdir(parents=True)
    Path("run/.archdsl-1").mkdir()
    assert "is not empty" in train(run, "--resume").stderr
    assert Path("run/spec").exists()


@pytest.mark.parametrize("batch", [2, 32])
def test_a_loss_that_turns_nan_stops_the_run_and_is_not_saved(run, batch):
    photos("data")
    text = "3×8×8 → Linear(64)^9 → Linear(3)"
    result = train(run, "--lr", 1e6, "--batch", batch, text=text)
    assert result.exit_code == 2
    assert "loss became nan in epoch 1; try an --lr below" in result.stderr
    assert not {"model.safetensors", "checkpoint.pt"} & names("run")


def stopped(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(running, "_publish", Mock(side_effect=KeyboardInterrupt))
        assert train(run).exit_code == 130


def make_older(folder):
    path = Path(folder, "run.json")
    stored = json.loads(path.read_text())
    del (
        stored["held_out"],
        stored["preprocessing"]["white"],
        stored["preprocessing"]["resize"],
    )
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("older", [False, True])
def test_a_run_keeps_the_split_that_it_started_with(run, monkeypatch, older):
    photos("data/train")
    stopped(run, monkeypatch)
    photos("data/dev", seed=1)
    if older:
        make_older("run")
    assert "24 samples, and 6 for validation" in train(run, "--resume").stdout


def test_a_run_whose_validation_part_is_gone_is_not_resumed(run, monkeypatch):
    photos("data/train"), photos("data/val", seed=1)
    stopped(run, monkeypatch)
    shutil.rmtree("data/val")
    assert "validation part is not what" in train(run, "--resume").stderr


def test_an_older_run_reads_the_top_of_16_bits(tmp_path):
    older = Run.read(RUN_OF_FORMAT_1).preprocessing
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "a.png")
    assert set(pixels(tmp_path / "a.png", older.image, older).flat) == {15}
