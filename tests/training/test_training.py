"""`archdsl train`, and the runs that it leaves."""

import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from support.paths import RUN_OF_FORMAT_1
from support.photos import TINY, crops, photos

import archdsl
from archdsl.training import loop, running

THREE_LAYERS = "1×8×8 → CNN(16, 3, p=1) → CNN(32, 3, p=1) → MP(2) → Linear(10)"
SMALL = "1×8×8 → Conv(4, 3) → BN → ReLU → DO(0.1) → Linear(10)"


def train(run, text, *options, data="digits", out="run"):
    result = run("train", "-e", text, "--data", data, "--out", out, *options)
    assert result.exit_code == 0, result.stderr
    return result


def scores(run, *arguments):
    result = run("eval", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def history(folder):
    return json.loads(Path(folder, "history.json").read_text())


def test_three_layers_learn_the_digits_with_default_options(run):
    train(run, THREE_LAYERS)
    found = scores(run, "run", "--data", "digits")
    assert min(found["accuracy"], found["map"]) >= 0.97
    assert found["samples"] == 359
    assert found["accuracy"] == history("run")[-1]["accuracy"]


def test_lenet_trains_unchanged(run):
    assert (
        run("train", "lenet5", "--data", "digits", "-o", "run", "--epochs", 3).exit_code
        == 0
    )
    assert history("run")[-1]["accuracy"] > 0.85
    assert len({path.stat().st_mode for path in Path("run").glob("*.*")}) == 1


@pytest.mark.parametrize(
    "ending", ["Softmax", "LogSoftmax", "Sigmoid", "last: Softmax → Id"]
)
def test_a_net_is_trained_on_its_logits(run, ending):
    train(run, "[64] → Linear(10)", "--epochs", 1, out="plain")
    train(run, f"[64] → Linear(10) → {ending}", "--epochs", 1)
    torch.testing.assert_close(weights("run"), weights("plain"))


def test_a_run_opens_without_its_sources(run):
    Path("nets").mkdir()
    Path("parts.arch").write_text(
        'from "resnet" import Basic\nblock Body(c) = CNN(c, 3) -> Basic(c)\n'
    )
    Path("nets/parts.arch").write_text(
        'from "../parts" import Body\n'
        "net Other = [2] -> Linear(2)\n"
        "net Mine(classes = 1000, c = 4) = 3x32x32 -> Body(c) -> GAP -> Linear(classes)\n"
    )
    options = ["--set", "c=2*3", "--input", "3x8x8", "--epochs", 1]
    result = run(
        "train", "nets/parts.arch:Mine", "--data", photos("data"), "-o", "run", *options
    )
    assert result.exit_code == 0, result.stderr
    expected = archdsl.check("nets/parts.arch:Mine", classes=3, c=6, input="3x8x8")
    shutil.rmtree("nets")
    Path("parts.arch").unlink()
    Path("run").rename("moved")

    model = archdsl.load("moved")
    torch.testing.assert_close(dict(model.state_dict()), weights("moved"))
    assert not model.training
    assert archdsl.check("moved").to_json() == expected.to_json()
    assert f"{expected.params:,}" in run("check", "moved").stdout
    assert len(list(Path("moved/spec").iterdir())) >= 3


def test_a_run_of_format_1_opens(run):
    stored = RUN_OF_FORMAT_1
    found = scores(run, stored, "--data", "digits", "--out", "pictures")
    assert found["accuracy"] == history(stored)[-1]["accuracy"]


def test_a_later_format_is_named(run):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 3}')
    with pytest.raises(archdsl.UsageError, match="later archdsl"):
        archdsl.load("run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-e", "[64] → Linear(7)"], "gives 7 outputs, but the data has 10 classes"),
        (["-e", "[65] → Linear(10)"], "images cannot be brought"),
        (["lenet5", "--set", "classes=4"], "gives 4 outputs"),
        (["-e", "[64] → Linear(10) → BN", "--batch", 1], "raise --batch"),
        (["lenet5", "--mean", "0.5"], "give both"),
        (["lenet5", "--mean", "1,2", "--std", "1"], "one for each"),
        (["lenet5", "--weights", "none.pt", "--mean", 0, "--std", 1], "no file"),
        (["lenet5", "--data", "nowhere"], "no folder nowhere"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(run, arguments, message):
    result = run("train", "--data", "digits", "--out", "run", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("run").exists()


def test_a_run_is_not_overwritten(run):
    train(run, SMALL, "--epochs", 1)
    before = weights("run")
    again = ["train", "-e", SMALL, "--data", "digits", "--out", "run"]
    assert "is not empty" in run(*again).stderr
    assert "has finished" in run(*again, "--resume").stdout
    assert "--epochs is not what" in run(*again, "--resume", "--epochs", 2).stderr
    assert "net is not what" in run("train", "lenet5", "-o", "run", "--resume").stderr
    torch.testing.assert_close(weights("run"), before)


def test_a_run_stopped_after_its_last_checkpoint_gets_its_weights(run, monkeypatch):
    train(run, SMALL, "--epochs", 1, out="whole")
    with monkeypatch.context() as patch:
        patch.setattr(running, "_publish", Mock(side_effect=KeyboardInterrupt))
        run("train", "-e", SMALL, "--data", "digits", "-o", "run", "--epochs", 1)
    assert "Epoch" not in run("train", "--resume", "--out", "run").stdout
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_resuming_gives_the_weights_of_an_unbroken_run(run, monkeypatch):
    train(run, SMALL, "--epochs", 3, out="whole")
    with monkeypatch.context() as patch:
        patch.setattr(running, "_publish", Mock(side_effect=KeyboardInterrupt))
        assert (
            run(
                "train", "-e", SMALL, "--data", "digits", "-o", "run", "--epochs", 3
            ).exit_code
            == 130
        )
    result = run("train", "--resume", "--out", "run")
    assert "Epoch 1/3" not in result.stdout
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    assert history("run") == history("whole")


def test_a_killed_run_resumes(run):
    arguments = [
        "train",
        "-e",
        SMALL,
        "--data",
        "digits",
        "--out",
        "run",
        "--epochs",
        "12",
    ]
    with subprocess.Popen([sys.executable, "-m", "archdsl", *arguments]) as process:
        while process.poll() is None and not Path("run/history.json").exists():
            time.sleep(0.01)
        process.kill()
    assert "Epoch 12/12" in run(*arguments, "--resume").stdout
    assert [each["epoch"] for each in history("run")] == list(range(1, 13))


def test_the_tuned_form_trains_the_same_weights(run, monkeypatch):
    text = "1×8×8 → CNN(16, 3, p=1)^2 → Linear(10)"
    train(run, text, "--epochs", 1, out="plain")
    monkeypatch.setattr(loop, "_MACS_WORTH_TUNING", 0)
    monkeypatch.setattr(loop, "_TOTAL_MACS_WORTH_TUNING", 0)
    train(run, text, "--epochs", 1)
    assert history("run")[0]["loss"] == pytest.approx(
        history("plain")[0]["loss"], rel=1e-2
    )


def test_a_run_is_a_start_for_other_classes(run):
    train(run, TINY, "--epochs", 1, data=photos("three"), out="first")
    result = run(
        "train",
        "first",
        "--data",
        photos("two", ["red", "blue"]),
        "-o",
        "second",
        "--epochs",
        1,
    )
    assert "Started anew" in result.stdout
    assert archdsl.check("second").outputs == [(2,)]


@pytest.mark.download
def test_a_pretrained_resnet_fine_tunes(run, from_hub):
    options = ["--weights", from_hub("timm/resnet18.a1_in1k"), "--input", "3x64x64"]
    assert (
        run(
            "train", "resnet18", "--data", crops("data"), "-o", "run", *options
        ).exit_code
        == 0
    )
    assert scores(run, "run", "--data", crops("new", seed=1))["accuracy"] > 0.9


REPLICA = """
import os, sys, torch
from archdsl.cli import cli
from archdsl.training import running

build = running.build
nets = []
running.build = lambda *arguments: nets.append(build(*arguments)) or nets[0]
cli(sys.argv[1:], standalone_mode=False)
torch.save(nets[0].state_dict(), f"replica{os.environ['RANK']}.pt")
"""


def two_processes(python, script, *arguments):
    Path("script.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "script.py",
        *arguments,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
    )


SLOW_READER = """
import os, sys, time
from datetime import timedelta
from torch.distributed import distributed_c10d
from archdsl.cli import cli
from archdsl.training import loop, planning, running

def impatient(precision, start=loop.accelerator_for):
    accelerator = start(precision)
    accelerator.wait_for_everyone()
    distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    return accelerator

def slow(*arguments, plan=planning.new):
    time.sleep(6 * (os.environ["RANK"] == "0"))
    return plan(*arguments)

def train(plan, folder, accelerator, tell):
    # The first thing that training does together.
    accelerator.wait_for_everyone()
    print("together", flush=True)
    os._exit(0)

loop.accelerator_for, planning.new, running.train = impatient, slow, train
cli(sys.argv[1:])
"""


def test_reading_may_outlast_the_timeout_of_the_other_processes(run, python):
    options = ["-e", TINY, "--data", photos("data"), "--out", "run"]
    assert two_processes(python, SLOW_READER, "train", *options).count("together") == 2


def test_two_processes_stay_equal_and_count_each_image_once(run, python):
    options = [
        "-e",
        SMALL,
        "--data",
        "digits",
        "--out",
        "run",
        "--epochs",
        2,
        "--precision",
        "float32",
    ]
    printed = two_processes(python, REPLICA, "train", *options)

    for rank in range(2):
        torch.testing.assert_close(
            dict(torch.load(f"replica{rank}.pt")), weights("run"), rtol=0, atol=0
        )
    assert printed.count("on 359 samples") == 1
    assert (
        scores(run, "run", "--data", "digits")["accuracy"]
        == history("run")[-1]["accuracy"]
        > 0.7
    )


def test_bfloat16_keeps_float32_weights(run, python):
    python(
        "-m",
        "archdsl",
        "train",
        "-e",
        SMALL,
        "--data",
        "digits",
        "-o",
        "run",
        "--epochs",
        2,
        "--precision",
        "bfloat16",
    )
    assert history("run")[-1]["accuracy"] > 0.7
    assert weights("run")["conv1.weight"].dtype == torch.float32


@pytest.mark.parametrize(("width", "rate"), [(16, 3e-3), (13_000, 1e-3)])
def test_the_default_rate_is_lower_for_larger_nets(run, width, rate):
    train(run, f"[64] → FC({width}) → Linear(10)", "--epochs", 1)
    assert json.loads(Path("run/run.json").read_text())["settings"]["lr"] == rate


def test_a_net_that_learns_nothing_is_told_so(run):
    assert (
        "no better than"
        in train(run, "[64] → Affine(0) → Linear(10)", "--epochs", 1).stdout
    )


def test_images_that_were_trained_on_are_known_under_any_name(run):
    data = Path(photos("data"))
    train(run, TINY, "--epochs", 1, data=data)
    held_out = scores(run, "run", "--data", data)["samples"]
    images = sorted(data.glob("*/*"))
    assert held_out < len(images) / 2
    for image in images:
        image.rename(image.with_stem(f"renamed {image.stem}"))
    assert scores(run, "run", "--data", data)["samples"] == held_out
    other = run("eval", "run", "--data", data.rename("other"))
    assert f"{len(images) - held_out} were trained on" in other.stderr


def test_a_link_back_into_the_data_is_refused(run):
    data = Path(photos("data")).resolve()
    (data / "red" / "again").symlink_to(data)
    assert (
        "links to a folder that holds it"
        in run("train", "-e", TINY, "--data", data, "-o", "run").stderr
    )
